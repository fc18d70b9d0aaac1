"""One table of a paper, with a method in each row and the published figures beside the measured ones."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rvbench.core.radius import format_eps
from rvbench.papers.cells import ATTACKED, TableCell, by_threat, worst_case_label
from rvbench.papers.claims import NOT_RUN
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results, Value
from rvbench.reports.tables import DASH, Cell, Number, Table, in_percent, pivot

PUBLISHED, WORST = "published", "worst case"  # sources in a CSV, besides those of `source_of`

_UNDEFINED = {"detection": "no successful examples", "member": "no such member", "noise": "no harmless images"}

_WORST_CASES = {
    "robust": "takes each image's worst point among all attacks stored for it, cascade included",
    "transfer": "takes each image's worst point among all attacks stored for the members, cascade included",
    "detection": "is the lowest among these attacks and an attacker who knows the detector",
}


@dataclass
class Section:
    title: str
    parts: list[str | Table] = field(default_factory=list)  # paragraphs and tables
    commands: list[str] = field(default_factory=list)  # that fill what has not been run
    lines: list[dict[str, str]] = field(default_factory=list)  # one for each cell, for spreadsheets
    picture: str = ""  # the name of its file


@dataclass(frozen=True)
class Shown:
    cell: TableCell
    text: Cell
    value: Value | None = None  # of a share
    n: int = 0  # test images, where a figure rests on them


def source_of(exhibit: Exhibit) -> str:
    own = {"size": "counted", "activity": "measured"}.get(exhibit.shared["kind"])
    return own or ("measured" if exhibit.own_protocol else "paper's protocol")


def scale_label(results: Results, cells: Iterable[TableCell], counts: Sequence[int] = ()) -> str:
    datasets = ", ".join(dict.fromkeys(cell.spec.dataset for cell in cells))
    stand_in = " (standing in for the paper's data)" if results.scale.stands_in else ""
    return f"{datasets}{stand_in}, {results.scale.label(counts)}"


def table_section(results: Results, exhibit: Exhibit) -> Section:
    """It has no parts if none of the table has been run."""
    paper, scale, cells = results.paper, results.scale, exhibit.cells(results.scale)
    published = [Shown(cell, Number(str(value))) for cell, value in paper.published(exhibit).items()]
    rows = {cell.row for cell in cells if cell.planned} | {each.cell.row for each in published}
    cells = [cell for cell in cells if cell.planned or (cell.row in rows and not scale.stands_in)]
    measure = {"size": _size, "activity": _sign}.get(exhibit.shared["kind"], _under_protocol)
    measured = [each for cell in cells if (each := measure(results, cell)).text]
    worst = _worst_cases(results, cells) if exhibit.worst_case else []
    section = Section(f"{paper.name} {exhibit.name}: {exhibit.title}")
    for source, shown in ((PUBLISHED, published), (source_of(exhibit), measured), (WORST, worst)):
        section.lines += [_line(results, exhibit, source, each) for each in shown]
    section.commands = [line["command"] for line in section.lines if line["command"]]
    measured, worst = ([each for each in shown if each.text != NOT_RUN] for shown in (measured, worst))
    if not measured:
        return section
    if published and scale.stands_in:
        section.parts.append(_table(exhibit, "Published for the paper's own data; not measured here.", published, {}))
    printed = {} if scale.stands_in else {(each.cell.row, each.cell.column): f"({each.text})" for each in published}
    shown_cells = [each.cell for each in measured]
    remarks = [exhibit.note, _caption(results, exhibit, measured, worst)]
    remarks += ["The published figures are in parentheses." * bool(printed), *paper.legend(shown_cells)]
    caption = " ".join(filter(None, [*remarks, *results.departures(shown_cells)]))
    worst = [replace(each, cell=replace(each.cell, column=_worst_heading(each.cell))) for each in worst]
    section.parts += [_table(exhibit, caption, [*measured, *worst], printed), *_warnings([*measured, *worst])]
    return section


def _line(results: Results, exhibit: Exhibit, source: str, shown: Shown) -> dict[str, str]:
    paper, scale, cell, value = results.paper, results.scale, shown.cell, shown.value
    is_ours, numbers = source != PUBLISHED, [str(shown.text), "", ""]
    if value and value.share is not None and value.interval:
        numbers = [f"{100 * number:.2f}" for number in (value.share, *value.interval)]
    return {
        **{"paper": paper.name, "table": exhibit.name, "row": cell.row, "column": cell.column, "source": source},
        **{"dataset": cell.spec.dataset, "scale": scale.label([shown.n or scale.n]) * is_ours},
        **dict(zip(("value", "low", "high"), numbers, strict=True)),
        "warnings": " ".join(value.warnings if value else ()),
        "command": paper.command(exhibit, scale) * (shown.text == NOT_RUN and cell.planned),
        "note": " ".join(results.departures([cell])) * is_ours,
    }


def _caption(results: Results, exhibit: Exhibit, measured: Sequence[Shown], worst: Sequence[Shown]) -> str:
    cells = [each.cell for each in measured]
    where = scale_label(results, cells, [each.n for each in (*measured, *worst) if each.n])
    if cells[0].spec.kind == "size":
        return f"Counted on {where}."
    if cells[0].spec.kind == "activity":
        signs, figures = results.paper.signs, {cell.spec.figure: cell.column for cell in cells}
        needed = [f"{signs[name].at_least:g} for '{column}'" for name, column in figures.items() if name in signs]
        return f"Measured on {where}. The method counts as active from {', '.join(needed)}."
    kinds = dict.fromkeys(each.cell.spec.kind for each in worst)
    explained = "".join(
        f" The worst case {'of transfer ' * (index > 0)}{_WORST_CASES[kind]}." for index, kind in enumerate(kinds)
    )
    protocol = "" if exhibit.own_protocol else " under the paper's protocol"
    return f"Measured{protocol} on {where}; Linf {_radii(cells)}. In %, with 95% intervals.{explained}"


def _radii(cells: Sequence[TableCell]) -> str:
    """With their datasets, where rows differ in both."""
    radii: dict[str, dict[str, None]] = defaultdict(dict)
    for spec in (cell.spec for cell in cells if cell.spec.kind != "noise"):
        radii[spec.dataset][format_eps(spec.eps)] = None
    listed = {dataset: ", ".join(each) for dataset, each in radii.items()}
    alike = len(set(listed.values())) == 1
    return next(iter(listed.values())) if alike else ", ".join(f"{eps} on {name}" for name, eps in listed.items())


def _table(exhibit: Exhibit, caption: str, shown: Sequence[Shown], printed: Mapping[tuple[str, str], str]) -> Table:
    """Where the numbers of images differ, each stands in the heading of its column, or else beside its figure."""
    order = [cell.column for cell in exhibit.cells(None)]
    counts: dict[str, set[int]] = defaultdict(set)
    for each in sorted(shown, key=lambda each: [*order, each.cell.column].index(each.cell.column)):
        counts[each.cell.column].add(each.n)
    differ = len({each.n for each in shown if each.n and each.cell.spec.kind != "noise"}) > 1
    headings = {
        column: f"{column}, n = {min(ns):,}" if differ and len(ns) == 1 and min(ns) else column
        for column, ns in counts.items()
    }
    by_place, cells = {(each.cell.row, each.cell.column): each for each in shown}, []
    for row in dict.fromkeys(each.cell.row for each in shown):
        for column, heading in headings.items():
            found = by_place.get((row, column))
            text = found.text if found else Number(DASH)
            count = f"(n = {found.n:,})" if found and differ and len(counts[column]) > 1 else ""
            aside = " ".join(filter(None, [count, printed.get((row, column))]))
            cell = replace(text, aside=aside) if isinstance(text, Number) else f"{text} {aside}"
            cells.append(({exhibit.row_title: row}, heading, cell))
    return pivot(caption, cells)


def _under_protocol(results: Results, cell: TableCell) -> Shown:
    return _measured(cell, results.under_protocol(cell.spec))


def _measured(cell: TableCell, value: Value | None) -> Shown:
    if value is None or value.share is None:
        return Shown(cell, _UNDEFINED[cell.spec.kind] if value else NOT_RUN)
    return Shown(cell, in_percent(value.share, value.interval), value, value.n)


def _worst_cases(results: Results, cells: Sequence[TableCell]) -> list[Shown]:
    """One for each method and threat."""
    groups = [group for group in by_threat(cells) if group[0].spec.kind in ATTACKED]
    one_each, shown = len(groups) == len({group[0].row for group in groups}), []
    for group in groups:
        column, planned = "Worst case" if one_each else worst_case_label(group), any(each.planned for each in group)
        shown.append(_measured(TableCell(group[0].row, column, group[0].spec, planned), results.worst_case(group)))
    return shown


def _worst_heading(cell: TableCell) -> str:
    return cell.column if cell.column == "Worst case" else f"Worst case, {cell.column}"


def _size(results: Results, cell: TableCell) -> Shown:
    sizes, parts, figure = results.record(cell.spec), cell.spec.parts, cell.spec.figure
    if sizes is None:
        return Shown(cell, NOT_RUN)
    if figure == "parameters":
        return Shown(cell, Number(f"{sum(sizes[part][figure] for part in parts) / 1e6:.3f}"))
    return Shown(cell, Number(str(sizes[parts[0]][figure])) if len(parts) == 1 and figure in sizes[parts[0]] else "")


def _sign(results: Results, cell: TableCell) -> Shown:
    observed, figure = results.record(cell.spec), cell.spec.figure
    if observed is None or figure not in observed:
        return Shown(cell, NOT_RUN if observed is None else "not recorded")
    text = format(observed[figure], ".1e" if 0 < abs(observed[figure]) < 0.001 else ".3f")
    return Shown(cell, Number(text), n=observed.get("n", 0))


def _warnings(shown: Sequence[Shown]) -> list[str]:
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for each in shown:
        for code in each.value.warnings if each.value else ():
            rows[code][each.cell.row] = None
    return [f"Warning {code}: {'; '.join(names)}." for code, names in rows.items()]
