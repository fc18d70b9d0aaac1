"""A paper's experiment as its TOML file describes it. Free of torch."""

import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.radius import format_eps, parse_eps
from rvbench.defaults import DEFAULT_DATASET

FOLDER = Path(__file__).parent
PUBLISHED = Path(__file__).with_name("published.toml")

STRONGEST = "cascade"  # joins the paper's attacks in every worst case
ATTACKED = ("robust", "transfer", "detection")  # the kinds of cell that have a worst case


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

    @property
    def job(self) -> "CellSpec":
        """The work whose record holds this cell."""
        whole = replace(self, figure="", member=0, parts=())
        if self.kind == "clean":
            return replace(whole, kind="robust", attack=STRONGEST)
        return replace(whole, kind="transfer", attack="fgsm") if self.kind == "member" else whole

    @property
    def strongest(self) -> "CellSpec":
        return replace(self, attack=STRONGEST)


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

    def __str__(self) -> str:
        variant = ", ".join(f"{name}={value}" for name, value in sorted(self.settings.items()))
        return f"profile {self.profile}, n = {self.n}" + (f", VARIANT with {variant}" if variant else "")


@dataclass(frozen=True)
class TableCell:
    row: str
    column: str
    spec: CellSpec


def by_threat(cells: Sequence[TableCell]) -> list[list[TableCell]]:
    """Groups of cells that differ only in their attack, and so share one worst case."""
    groups: dict[tuple[str, CellSpec], list[TableCell]] = {}
    for cell in cells:
        groups.setdefault((cell.row, cell.spec.strongest), []).append(cell)
    return list(groups.values())


def worst_case_label(group: Sequence[TableCell]) -> str:
    spec = group[0].spec
    return f"{'transfer, ' if spec.kind == 'transfer' else ''}{spec.dataset} at {format_eps(spec.eps)}"


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """A table or a figure. Each row and column gives some fields of a CellSpec, over those of `shared`."""

    name: str
    title: str
    turn: int  # lower turns run first, across papers
    shared: Mapping[str, Any]
    rows: Sequence[Mapping[str, Any]] = ({"label": ""},)
    columns: Sequence[Mapping[str, Any]] = ({"label": ""},)
    note: str = ""
    drawing: str = ""  # for a figure

    @property
    def is_table(self) -> bool:
        return not self.drawing

    def cell(self, row: Mapping[str, Any], column: Mapping[str, Any], scale: Scale | None) -> TableCell:
        """At `scale`, or with none as the paper has it."""
        layers, stands_in = (self.shared, row, column), scale is not None and scale.stands_in
        values = {name: value for layer in layers for name, value in layer.items()}
        settings = {name: value for layer in layers for name, value in layer.get("settings", {}).items()}
        if scale is None or scale.profile == "paper":
            settings |= values.get("paper_settings", {})
        values = {name: values[name] for name in values.keys() - {"label", "stand_in", "paper_settings"}}
        values |= {"settings": tuple(sorted(settings.items())), "parts": tuple(values.get("parts", ()))}
        values |= {"eps": parse_eps(values["eps"], "linf"), **({"dataset": DEFAULT_DATASET} if stands_in else {})}
        label = row.get("stand_in", row["label"]) if stands_in else row["label"]
        return TableCell(label, column["label"].format(dataset=values["dataset"]), CellSpec(**values))

    def cells(self, scale: Scale | None) -> list[TableCell]:
        """Row by row. Columns that differ only in their dataset coincide where one dataset stands in for all."""
        return list(dict.fromkeys(self.cell(row, column, scale) for row in self.rows for column in self.columns))

    def jobs(self, scale: Scale) -> list[CellSpec]:
        specs = [cell.spec for cell in self.cells(scale)]
        specs += [spec.strongest for spec in specs if spec.kind in ATTACKED]
        return list(dict.fromkeys(spec.job for spec in specs))


@dataclass(frozen=True, kw_only=True)
class Claim:
    """That `first` scores above each of `second`, less `margin`, in each of `columns`."""

    text: str
    exhibit: str
    first: Sequence[str]  # several rows are training seeds of one method, and pair off with those of `second`
    second: Sequence[str] = ()  # by default all other rows
    columns: Sequence[str] = ()  # by default all
    margin: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Paper:
    name: str
    title: str
    protocol: str
    images: Mapping[str, int]  # by profile
    random_images: bool  # a seeded sample of the test set instead of its start
    attack_settings: Mapping[str, Mapping[str, Any]]
    exhibits: Mapping[str, Exhibit]
    claims: Sequence[Claim]

    def scale(self, profile: str, n: int | None = None, settings: Mapping[str, Any] | None = None) -> Scale:
        if profile not in self.images:
            raise unknown_name("profile", profile, self.images)
        if n is not None and n < 1:
            raise UserError(f"--n must be at least 1, not {n}.")
        typed = {name: str(value) for name, value in (settings or {}).items()}
        return Scale(profile, n or self.images[profile], typed)

    def command(self, exhibit: Exhibit, scale: Scale) -> str:
        """The command that fills the exhibit."""
        word, number = exhibit.name.lower().split()
        words = ["rvbench", "reproduce", self.name, f"--{word}", number, "--profile", scale.profile]
        words += ["--n", str(scale.n)] if scale.n != self.images[scale.profile] else []
        for name, value in sorted(scale.settings.items()):
            words += ["--set", f"{name}={value}"]
        return shlex.join(words)

    def published(self, exhibit: Exhibit) -> dict[TableCell, float]:
        rows = tomllib.loads(PUBLISHED.read_text(encoding="utf-8")).get(self.name, {}).get(exhibit.name, {})
        cells = exhibit.cells(None)
        return {
            cell: value
            for row, values in rows.items()
            for cell, value in zip([cell for cell in cells if cell.row == row][-len(values) :], values, strict=True)
        }


def load_papers(name: str) -> list[Paper]:
    """One paper, or `all`."""
    files = {file.stem: file for file in sorted(FOLDER.glob("*.toml")) if file != PUBLISHED}
    if name != "all" and name not in files:
        raise unknown_name("paper", name, [*files, "all"])
    return [_load(file) for stem, file in files.items() if name in (stem, "all")]


def _load(file: Path) -> Paper:
    described = tomllib.loads(file.read_text(encoding="utf-8"))
    defaults, own = described.pop("defaults"), {each.name for each in fields(Exhibit)}
    exhibits: dict[str, Exhibit] = {}
    for table in described.pop("exhibits"):
        # The name of an earlier exhibit stands for its rows or columns.
        table |= {
            axis: getattr(exhibits[table[axis]], axis) for axis in ("rows", "columns") if type(table.get(axis)) is str
        }
        shared = defaults | {name: value for name, value in table.items() if name not in own}
        exhibits[table["name"]] = Exhibit(shared=shared, **{name: table[name] for name in own & table.keys()})
    claims = [Claim(**claim) for claim in described.pop("claims")]
    return Paper(name=file.stem, exhibits=exhibits, claims=claims, **described)


def chosen_exhibits(
    papers: Sequence[Paper], tables: str | Sequence[str], figures: str | Sequence[str]
) -> list[tuple[Paper, Exhibit]]:
    """All of them unless some are named, like "2,4". A number also names its parts: 4 is 4a and 4b."""
    everything = [(paper, exhibit) for paper in papers for exhibit in paper.exhibits.values()]
    wanted: set[str] = set()
    for word, typed in (("Table", tables), ("Figure", figures)):
        known = {exhibit.name.split()[1] for _, exhibit in everything if exhibit.name.startswith(word)}
        texts = [typed] if isinstance(typed, str | int) else typed
        for number in (part.strip() for text in texts for part in str(text).split(",")):
            matches = {each for each in known if number in (each, each.rstrip("ab").partition("-")[0])}
            if not matches:
                raise unknown_name(word.lower(), number, known)
            wanted |= {f"{word} {each}" for each in matches}
    return [(paper, exhibit) for paper, exhibit in everything if not wanted or exhibit.name in wanted]
