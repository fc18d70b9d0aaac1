"""One table of a paper, with the published figures beside the measured ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rvbench.core.radius import format_eps
from rvbench.papers.cells import ATTACKED, TableCell, by_threat, worst_case_label
from rvbench.papers.claims import NOT_RUN
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results, Value
from rvbench.reports.tables import Table, percent

PUBLISHED, PROTOCOL, WORST, COUNTED = "published", "paper's protocol", "worst case", "counted"  # sources in a CSV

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
    lines: list[list[str]] = field(default_factory=list)  # one for each cell, for spreadsheets


@dataclass(frozen=True)
class Shown:
    """A cell's text, and its value, low and high for a spreadsheet."""

    cell: TableCell
    text: str
    numbers: Sequence[str] = ("", "", "")
    warnings: Sequence[str] = ()
    n: int = 0  # test images, where a figure rests on them


def scale_label(results: Results, cells: Iterable[TableCell], counts: Sequence[int] = ()) -> str:
    datasets = ", ".join(dict.fromkeys(cell.spec.dataset for cell in cells))
    stand_in = " (standing in for the paper's data)" if results.scale.stands_in else ""
    return f"{datasets}{stand_in}, {results.scale.label(counts)}"


def table_section(results: Results, exhibit: Exhibit) -> Section:
    paper, scale, cells = results.paper, results.scale, exhibit.cells(results.scale)
    rows = {cell.row for cell in cells if cell.planned} | {cell.row for cell in paper.published(exhibit)}
    cells = [cell for cell in cells if cell.row in rows or (scale.stands_in and cell.planned)]
    section = Section(f"{paper.name} {exhibit.name}: {exhibit.title}")
    texts = {cell: str(value) for cell, value in paper.published(exhibit).items()}
    published = [Shown(cell, text, (text, "", "")) for cell, text in texts.items()]
    kind = cells[0].spec.kind
    measure = {"size": _size, "activity": _sign}.get(kind, _under_protocol)
    measured = [measure(results, cell) for cell in cells]
    worst = _worst_cases(results, cells) if exhibit.worst_case else {}
    once = list({id(each): each for each in worst.values()}.values())
    remarks = exhibit.note, _caption(results, exhibit, measured, once), *results.departures(cells)
    caption = " ".join(filter(None, remarks))
    if published and not scale.stands_in:
        section.parts.append(_side_by_side(exhibit, caption, published, measured, worst))
    else:
        if published:
            section.parts.append(_wide(exhibit, "Published for the paper's own data; not measured here.", published))
        section.parts.append(_wide(exhibit, caption, measured, once))
    section.parts += _warnings([*measured, *once])
    if not all(cell.planned for cell in cells):
        section.parts.append(f"The profile {scale.profile} leaves out some cells of this table, to save time.")

    command = paper.command(exhibit, scale)
    for source, shown in ((PUBLISHED, published), (COUNTED if kind == "size" else PROTOCOL, measured), (WORST, once)):
        for each in filter(lambda each: each.text, shown):
            cell, missing = each.cell, command * (each.text == NOT_RUN and each.cell.planned)
            names = [paper.name, exhibit.name, cell.row, cell.column, source, cell.spec.dataset]
            own = ["The protocol is not the paper's."] * (exhibit.own_protocol and source == PROTOCOL)
            size, note = scale.label([each.n or scale.n]), " ".join([*own, *results.departures([cell])])
            size, note = ("", "") if source == PUBLISHED else (size, note)
            section.lines.append([*names, size, *each.numbers, " ".join(each.warnings), missing, note])
            section.commands = section.commands or [command] * bool(missing)
    return section


def _caption(results: Results, exhibit: Exhibit, measured: Sequence[Shown], worst: Sequence[Shown]) -> str:
    planned = [each for each in measured if each.cell.planned]
    cells = [each.cell for each in [each for each in planned if each.text != NOT_RUN] or planned]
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


def _side_by_side(
    exhibit: Exhibit, caption: str, published: Sequence[Shown], measured: Sequence[Shown], worst: dict[TableCell, Shown]
) -> Table:
    """A line for each cell, column by column, so that the methods to be compared stand together."""
    printed = {(each.cell.row, each.cell.column): each.text for each in published}
    ours = "Measured" if exhibit.own_protocol or not worst else "Measured, paper's protocol"
    header = ["Measure", exhibit.row_title, "Published", ours, *["Measured, worst case"] * bool(worst)]
    counts = _differ(measured)
    rows = []
    for column in dict.fromkeys(each.cell.column for each in measured):
        for index, each in enumerate(each for each in measured if each.cell.column == column and each.text):
            row = [
                "" if index else column,
                each.cell.row,
                printed.get((each.cell.row, column), ""),
                _text(each, counts),
            ]
            rows.append(row + [_text(worst[each.cell], counts) if each.cell in worst else ""] * bool(worst))
    return Table(caption, header, rows)


def _wide(exhibit: Exhibit, caption: str, shown: Sequence[Shown], worst: Sequence[Shown] = ()) -> Table:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for each in shown:
        rows[each.cell.row][each.cell.column] = _text(each, _differ(shown))
    for each in worst:
        column = each.cell.column if each.cell.column == "Worst case" else f"Worst case, {each.cell.column}"
        rows[each.cell.row][column] = _text(each, _differ(shown))
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[label, *(row.get(column, "") for column in columns)] for label, row in rows.items()]
    return Table(caption, [exhibit.row_title, *columns], lines)


def _differ(shown: Sequence[Shown]) -> bool:
    return len({each.n for each in shown if each.n and each.cell.spec.kind != "noise"}) > 1


def _text(shown: Shown, with_count: bool) -> str:
    return shown.text + f" (n = {shown.n})" * (with_count and shown.n > 0)


def _under_protocol(results: Results, cell: TableCell) -> Shown:
    return _measured(cell, results.under_protocol(cell.spec))


def _measured(cell: TableCell, value: Value | None) -> Shown:
    if value is None or value.share is None or value.interval is None:
        text = _UNDEFINED[cell.spec.kind] if value else NOT_RUN
        return Shown(cell, text, (text, "", ""))
    numbers = [f"{100 * number:.2f}" for number in (value.share, *value.interval)]
    return Shown(cell, percent(value.share, list(value.interval)), numbers, value.warnings, value.n)


def _worst_cases(results: Results, cells: Sequence[TableCell]) -> dict[TableCell, Shown]:
    """By attacked cell. Cells that share a worst case have the same object."""
    groups = [group for group in by_threat(cells) if group[0].spec.kind in ATTACKED]
    one_each = len(groups) == len({group[0].row for group in groups})
    shown: dict[TableCell, Shown] = {}
    for group in groups:
        column, planned = "Worst case" if one_each else worst_case_label(group), any(each.planned for each in group)
        cell = TableCell(group[0].row, column, group[0].spec, planned)
        shown |= dict.fromkeys(group, _measured(cell, results.worst_case(group)))
    return shown


def _size(results: Results, cell: TableCell) -> Shown:
    sizes, parts, figure = results.record(cell.spec), cell.spec.parts, cell.spec.figure
    if sizes is None:
        text = NOT_RUN
    elif figure == "parameters":
        text = f"{sum(sizes[part][figure] for part in parts) / 1e6:.3f}"
    else:
        text = str(sizes[parts[0]].get(figure, "")) if len(parts) == 1 else ""
    return Shown(cell, text, (text, "", ""))


def _sign(results: Results, cell: TableCell) -> Shown:
    observed, figure = results.record(cell.spec), cell.spec.figure
    if observed is None or figure not in observed:
        text = NOT_RUN if observed is None else "not recorded"
    else:
        text = format(observed[figure], ".1e" if 0 < abs(observed[figure]) < 0.001 else ".3f")
    return Shown(cell, text, (text, "", ""), n=(observed or {}).get("n", 0))


def _warnings(shown: Sequence[Shown]) -> list[str]:
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for each in shown:
        for code in each.warnings:
            rows[code][each.cell.row] = None
    return [f"Warning {code}: {'; '.join(names)}." for code, names in rows.items()]
