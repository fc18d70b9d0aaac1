"""One cell of a paper's table, and the scale at which it is measured. Free of torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rvbench.core.privacy import without_paths
from rvbench.core.radius import format_eps

STRONGEST = "cascade"  # joins the paper's attacks in every worst case
ATTACKED = ("robust", "transfer", "detection")  # the kinds of cell that have a worst case
ALL_CLEAN = "all_clean"  # the kind of a clean cell that has more images than any attack
ONLY_FOR_CRAFTING = ("mean_logits",)  # the points found on these views are scored on the model as it is

_ADDED = ("attack_settings", "view", "source")  # stored keys began without these


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """What one cell shows."""

    kind: str  # clean, member, one of ATTACKED, or the name of an observation
    dataset: str
    defense: str
    eps: float  # in Linf
    attack: str = ""
    detector: str = ""
    settings: tuple[tuple[str, Any], ...] = ()  # of the detector if there is one, otherwise of the defense
    figure: str = ""  # which of a record's numbers
    member: int = 0
    parts: tuple[str, ...] = ()  # submodules
    attack_settings: tuple[tuple[str, Any], ...] = ()  # over those of the paper's protocol
    view: str = ""  # a changed model to attack; see reproduction/controls.py
    source: str = ""  # another defense, on which the examples are made

    @property
    def job(self) -> "CellSpec":
        """The work whose record holds this cell."""
        whole = replace(self, figure="", member=0, parts=())
        if self.kind == "clean":
            return replace(whole, kind="robust", attack=STRONGEST)
        return replace(whole, kind="transfer", attack="fgsm") if self.kind == "member" else whole

    @property
    def strongest(self) -> "CellSpec":
        scored = "" if self.view in ONLY_FOR_CRAFTING else self.view
        return replace(self, attack=STRONGEST, attack_settings=(), view=scored, source="")

    def keyed_fields(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name not in _ADDED}


@dataclass(frozen=True)
class Scale:
    """The size at which a paper is run. Results of different scales never share a table."""

    profile: str
    n: int
    settings: Mapping[str, str] = field(default_factory=dict)  # from --set; they make the whole run a variant

    @property
    def stands_in(self) -> bool:
        """Whether the built-in images replace the papers' datasets."""
        return self.profile == "quick"

    def label(self, counts: Sequence[int]) -> str:
        """With the numbers of images that apply in place of `n`."""
        variant = ", ".join(f"{name}={without_paths(value)}" for name, value in sorted(self.settings.items()))
        fewest, most = min(counts, default=0), max(counts, default=0)
        images = f", n = {fewest}" * bool(counts) + f" to {most}" * (most > fewest)
        return f"profile {self.profile}{images}" + (f", VARIANT with {variant}" if variant else "")

    def __str__(self) -> str:
        return self.label([self.n])


@dataclass(frozen=True)
class TableCell:
    row: str
    column: str
    spec: CellSpec
    planned: bool = True  # false where the profile leaves it out

    @property
    def method(self) -> str:
        return self.row.partition(", seed ")[0]


def by_threat(cells: Sequence[TableCell]) -> list[list[TableCell]]:
    """Groups of cells that differ only in their attack, and so share one worst case."""
    groups: dict[tuple[str, CellSpec], list[TableCell]] = {}
    for cell in cells:
        groups.setdefault((cell.row, cell.spec.strongest), []).append(cell)
    return list(groups.values())


def worst_case_label(group: Sequence[TableCell]) -> str:
    spec = group[0].spec
    return f"{'transfer, ' if spec.kind == 'transfer' else ''}{spec.dataset} at {format_eps(spec.eps)}"


def spaced_rows(count: int, among: int) -> list[int]:
    """The images that a costly attack gets. They are evenly spaced, since a source may list them class by class."""
    return [row * among // count for row in range(count)]
