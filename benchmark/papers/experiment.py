"""A paper's experiment as its TOML file describes it. Free of torch."""

import math
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.privacy import without_paths
from rvbench.core.radius import parse_eps
from rvbench.defaults import DEFAULT_DATASET
from rvbench.papers.cells import ALL_CLEAN, ATTACKED, CellSpec, Scale, TableCell

FOLDER = Path(__file__).parent
PUBLISHED = Path(__file__).with_name("published.toml")

Rule = Mapping[str, Any]  # it matches a cell that has, for each key, one of the listed values


@dataclass(frozen=True, kw_only=True)
class Departure:
    """A difference from the paper, which is stated beside every figure that it bears on."""

    text: str
    methods: Sequence[str]  # defenses or detectors
    profiles: Sequence[str]
    setting: str = ""  # a result that was measured with this setting off does not depart
    unless: Mapping[str, Any] = field(default_factory=dict)  # nor does one with these settings
    otherwise: str = ""  # stated beside such a result
    confound: str = ""  # why it keeps a claim about robustness from being tested

    def applies_to(self, settings: Mapping[str, Any]) -> bool:
        is_excepted = bool(self.unless) and self.unless.items() <= settings.items()
        return (not self.setting or bool(settings.get(self.setting))) and not is_excepted


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How one profile narrows a paper's experiment."""

    images: Mapping[str, int] = field(default_factory=dict)  # by kind of cell or by attack, where it is not the scale's
    leaves_out: Sequence[Rule] = ()


def _matches(rule: Rule, names: Mapping[str, Any]) -> bool:
    return all(names.get(key, "") in values for key, values in rule.items())


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """A table or a figure. Each row and column gives some fields of a CellSpec, over those of `shared`."""

    name: str
    title: str
    turn: int  # lower turns run first, across papers
    shared: Mapping[str, Any]
    plans: Mapping[str, Plan]  # by profile
    rows: Sequence[Mapping[str, Any]] = ({"label": ""},)
    columns: Sequence[Mapping[str, Any]] = ({"label": ""},)
    note: str = ""
    drawing: str = ""  # for a figure
    row_title: str = "Method"
    own_protocol: bool = False  # the paper does not say how its figures were measured, or has no such table
    worst_case: bool = True
    _cells: dict[str, list[TableCell]] = field(default_factory=dict, init=False, repr=False)  # by profile

    @property
    def is_table(self) -> bool:
        return not self.drawing

    def cell(self, row: Mapping[str, Any], column: Mapping[str, Any], scale: Scale | None) -> TableCell:
        """At `scale`, or with none as the paper has it."""
        layers, stands_in = (self.shared, row, column), scale is not None and scale.stands_in
        plan = self.plans.get(scale.profile if scale else "", Plan())
        values = {name: value for layer in layers for name, value in layer.items()}
        names = values | {"exhibit": self.name, "row": row["label"], "column": column["label"]}
        settings = {name: value for layer in layers for name, value in layer.get("settings", {}).items()}
        if scale is None or scale.profile == "paper":
            settings |= values.get("paper_settings", {})
        values = {name: values[name] for name in values.keys() - {"label", "stand_in", "paper_settings"}}
        values |= {"settings": tuple(sorted(settings.items())), "parts": tuple(values.get("parts", ()))}
        values |= {"attack_settings": tuple(sorted(values.get("attack_settings", {}).items()))}
        values |= {"eps": parse_eps(values["eps"], "linf"), **({"dataset": DEFAULT_DATASET} if stands_in else {})}
        values |= {"kind": ALL_CLEAN} if values["kind"] == "clean" and ALL_CLEAN in plan.images else {}
        label = row.get("stand_in", row["label"]) if stands_in else row["label"]
        planned = not any(_matches(rule, names) for rule in plan.leaves_out)
        return TableCell(label, column["label"].format(dataset=values["dataset"]), CellSpec(**values), planned)

    def cells(self, scale: Scale | None) -> list[TableCell]:
        """Row by row. Columns that differ only in their dataset coincide where one dataset stands in for all."""
        profile = scale.profile if scale else ""
        if profile not in self._cells:
            cells = (self.cell(row, column, scale) for row in self.rows for column in self.columns)
            self._cells[profile] = list(dict.fromkeys(cells))
        return self._cells[profile]

    def jobs(self, scale: Scale) -> list[CellSpec]:
        """None at all, if the profile leaves the exhibit out."""
        specs = [cell.spec for cell in self.cells(scale) if cell.planned]
        specs += [spec.strongest for spec in specs if self.worst_case and spec.kind in ATTACKED]
        return list(dict.fromkeys(spec.job for spec in specs))


@dataclass(frozen=True, kw_only=True)
class Claim:
    """That `first` scores above each of `second`, less `margin`, in each of `columns`."""

    text: str
    exhibit: str
    first: Sequence[str]  # several rows are training seeds of one method; `second` then has as many for each rival
    second: Sequence[str] = ()  # by default all other rows
    columns: Sequence[str] = ()  # by default all
    margin: float = 0.0
    signs: Sequence[str] = ()  # of the paper's signs of activity, those that the models of `first` must show
    profiles: Sequence[str] = ()  # by default all that run its cells
    is_main: bool = False  # the first such claim gives the paper's conclusion


@dataclass(frozen=True, kw_only=True)
class Sign:
    """A figure of a trained model that shows that its method was active, if it is at least `at_least`."""

    text: str
    at_least: float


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
    signs: Mapping[str, Sign]
    plans: Mapping[str, Plan]
    departures: Sequence[Departure]
    names: Mapping[str, str] = field(default_factory=dict)  # plain words for the paper's labels of rows

    def name_of(self, cell: TableCell) -> str:
        return self.names.get(cell.method, cell.method)

    def legend(self, cells: Sequence[TableCell]) -> list[str]:
        """A sentence for each label of a row that does not explain itself."""
        names = {cell.method: self.name_of(cell) for cell in cells}
        return [f"'{label}' is {name}." for label, name in names.items() if label.lower() not in name.lower()]

    def picture_name(self, exhibit: Exhibit) -> str:
        return f"{self.name}-{exhibit.name.lower().replace(' ', '-')}.png"

    def scale(self, profile: str, n: int | None = None, settings: Mapping[str, Any] | None = None) -> Scale:
        if profile not in self.images:
            raise unknown_name("profile", profile, self.images)
        if n is not None and n < 1:
            raise UserError(f"--n must be at least 1, not {n}.")
        typed = {name: str(value) for name, value in (settings or {}).items()}
        return Scale(profile, n or self.images[profile], typed)

    def image_count(self, scale: Scale, spec: CellSpec) -> int:
        """With another --n, a profile's counts change in proportion, up to the largest of them."""
        counts = self.plans.get(scale.profile, Plan()).images
        count = None if spec.source else counts.get(spec.kind, counts.get(spec.attack))  # a source is cheap to attack
        if count is None:
            return scale.n
        return min(math.ceil(count * scale.n / self.images[scale.profile]), max(scale.n, *counts.values()))

    def command(self, exhibit: Exhibit, scale: Scale) -> str:
        """The command that fills the exhibit."""
        word, number = exhibit.name.lower().split()
        words = ["rvbench", "reproduce", self.name, f"--{word}", number, "--profile", scale.profile]
        words += ["--n", str(scale.n)] if scale.n != self.images[scale.profile] else []
        for name, value in sorted(scale.settings.items()):
            words += ["--set", f"{name}={without_paths(value)}"]
        return shlex.join(words)

    def published(self, exhibit: Exhibit) -> dict[TableCell, float]:
        rows, cells = self._printed.get(exhibit.name, {}), exhibit.cells(None)
        return {
            cell: value
            for row, values in rows.items()
            for cell, value in zip([cell for cell in cells if cell.row == row][-len(values) :], values, strict=True)
        }

    @cached_property
    def _printed(self) -> dict[str, Any]:
        return tomllib.loads(PUBLISHED.read_text(encoding="utf-8")).get(self.name, {})

    @cached_property
    def published_by_spec(self) -> dict[CellSpec, float]:
        return {cell.spec: value for each in self.exhibits.values() for cell, value in self.published(each).items()}


def load_papers(name: str) -> list[Paper]:
    """One paper, or `all`."""
    files = {file.stem: file for file in sorted(FOLDER.glob("*.toml")) if file != PUBLISHED}
    if name != "all" and name not in files:
        raise unknown_name("paper", name, [*files, "all"])
    return [_load(file) for stem, file in files.items() if name in (stem, "all")]


def _load(file: Path) -> Paper:
    described = tomllib.loads(file.read_text(encoding="utf-8"))
    defaults, own = described.pop("defaults"), {each.name for each in fields(Exhibit)}
    plans = {profile: Plan(**plan) for profile, plan in described.pop("profiles", {}).items()}
    signs = {name: Sign(**sign) for name, sign in described.pop("signs", {}).items()}
    exhibits: dict[str, Exhibit] = {}
    for table in described.pop("exhibits"):
        # The name of an earlier exhibit stands for its rows or columns.
        table |= {
            axis: getattr(exhibits[table[axis]], axis) for axis in ("rows", "columns") if type(table.get(axis)) is str
        }
        if seeds := table.pop("seeds", 0):
            table["rows"] = [_with_seed(row, seed) for row in table["rows"] for seed in range(seeds)]
        shared = defaults | {name: value for name, value in table.items() if name not in own}
        given = {name: table[name] for name in own & table.keys()}
        exhibits[table["name"]] = Exhibit(shared=shared, plans=plans, **given)
    claims = [Claim(**claim) for claim in described.pop("claims")]
    described["departures"] = [Departure(**departure) for departure in described.get("departures", ())]
    return Paper(name=file.stem, exhibits=exhibits, claims=claims, signs=signs, plans=plans, **described)


def _with_seed(row: Mapping[str, Any], seed: int) -> dict[str, Any]:
    return {**row, "label": f"{row['label']}, seed {seed}", "settings": {**row.get("settings", {}), "train_seed": seed}}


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
