"""A paper's tables and claims as text. Published, measured and worst-case figures each have a panel of their own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rvbench.core.radius import format_eps
from rvbench.papers.claims import CAVEAT, NOT_RUN, Verdict, claimed_cells, verdict
from rvbench.papers.experiment import ATTACKED, Exhibit, TableCell, by_threat, worst_case_label
from rvbench.papers.results import Results, Value
from rvbench.reports.tables import Table, latex_text, markdown_text, percent

FORMATS = {"markdown": "md", "latex": "tex", "csv": "csv"}

PUBLISHED, PROTOCOL, WORST = "published", "paper's protocol", "worst case"

_CSV = ["paper", "table", "row", "column", "source", "dataset", "scale", "value", "low", "high", "warnings", "command"]

_WORST_CASES = {
    "robust": "each image's worst point among all attacks stored for it, cascade included",
    "transfer": "each image's worst point among the paper's attacks and cascade",
    "detection": "the lowest among the paper's attacks and an attacker who knows the detector, using cascade too",
}


@dataclass
class Section:
    title: str
    parts: list[str | Table] = field(default_factory=list)  # paragraphs and panels
    commands: list[str] = field(default_factory=list)  # that fill what has not been run
    lines: list[list[str]] = field(default_factory=list)  # one for each cell, for spreadsheets


@dataclass(frozen=True)
class Shown:
    """A cell's text, and its value, low and high for a spreadsheet."""

    cell: TableCell
    text: str
    numbers: Sequence[str] = ("", "", "")
    warnings: Sequence[str] = ()


def scale_label(results: Results, cells: Iterable[TableCell]) -> str:
    datasets = ", ".join(dict.fromkeys(cell.spec.dataset for cell in cells))
    stand_in = " (standing in for the paper's data)" if results.scale.stands_in else ""
    return f"{datasets}{stand_in}, {results.scale}"


def table_section(results: Results, exhibit: Exhibit) -> Section:
    paper, cells = results.paper, exhibit.cells(results.scale)
    section = Section(f"{paper.name} {exhibit.name}: {exhibit.title}", [exhibit.note] if exhibit.note else [])
    command = paper.command(exhibit, results.scale)

    def add(source: str, caption: str, shown: Sequence[Shown]) -> None:
        section.parts += [_panel(caption, shown), *_warnings(shown)]
        for each in filter(lambda each: each.text, shown):
            names = [paper.name, exhibit.name, each.cell.row, each.cell.column, source, each.cell.spec.dataset]
            scale, missing = "" if source == PUBLISHED else str(results.scale), command * (each.text == NOT_RUN)
            section.lines.append([*names, scale, *each.numbers, " ".join(each.warnings), missing])
            section.commands = section.commands or [command] * bool(missing)

    if published := paper.published(exhibit):
        texts = {cell: str(published.get(cell, "")) for cell in exhibit.cells(None)}
        shown = [Shown(cell, text, (text, "", "")) for cell, text in texts.items()]
        datasets = ", ".join(dict.fromkeys(cell.spec.dataset for cell in texts))
        add(PUBLISHED, f"Published ({datasets}); not measured here.", shown)
    if cells[0].spec.kind == "size":
        add("counted", f"Ours, counted ({scale_label(results, cells)}).", [_size(results, cell) for cell in cells])
        return section
    where = f"{scale_label(results, cells)}; Linf {_radii(cells)}"
    shown = [_measured(cell, results.under_protocol(cell.spec)) for cell in cells]
    add(PROTOCOL, f"Measured under the paper's protocol ({where}). In %, with 95% intervals.", shown)
    if groups := [group for group in by_threat(cells) if group[0].spec.kind in ATTACKED]:
        caption = f"Measured worst case ({where}): {_WORST_CASES[groups[0][0].spec.kind]}."
        add(WORST, caption, _worst_cases(results, groups))
    return section


def _radii(cells: Sequence[TableCell]) -> str:
    """With their datasets, where rows differ in both."""
    radii: dict[str, dict[str, None]] = defaultdict(dict)
    for cell in cells:
        radii[cell.spec.dataset][format_eps(cell.spec.eps)] = None
    listed = {dataset: ", ".join(each) for dataset, each in radii.items()}
    alike = len(set(listed.values())) == 1
    return next(iter(listed.values())) if alike else ", ".join(f"{eps} on {name}" for name, eps in listed.items())


def _measured(cell: TableCell, value: Value | None) -> Shown:
    if value is None or value.share is None or value.interval is None:
        text = "no successful examples" if value else NOT_RUN
        return Shown(cell, text, (text, "", ""))
    numbers = [f"{100 * number:.2f}" for number in (value.share, *value.interval)]
    return Shown(cell, percent(value.share, list(value.interval)), numbers, value.warnings)


def _worst_cases(results: Results, groups: Sequence[list[TableCell]]) -> list[Shown]:
    one_each = len(groups) == len({group[0].row for group in groups})
    shown = []
    for group in groups:
        cell = TableCell(group[0].row, "Worst case" if one_each else worst_case_label(group), group[0].spec)
        shown.append(_measured(cell, results.worst_case([each.spec for each in group])))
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


def _panel(caption: str, shown: Sequence[Shown]) -> Table:
    rows: dict[str, list[str]] = {}
    for each in shown:
        rows.setdefault(each.cell.row, [each.cell.row]).append(each.text)
    return Table(caption, ["Method", *dict.fromkeys(each.cell.column for each in shown)], list(rows.values()))


def _warnings(shown: Sequence[Shown]) -> list[str]:
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for each in shown:
        for code in each.warnings:
            rows[code][each.cell.row] = None
    return [f"Warning {code}: {'; '.join(names)}." for code, names in rows.items()]


def verdict_text(found: Verdict) -> str:
    if found.difference is None or found.interval is None:
        return found.word
    return f"{found.word}: {percent(found.difference, list(found.interval))} ({found.where})"


def claims_section(results: Results) -> Section:
    paper, rows = results.paper, []
    section = Section(f"{paper.name}: the paper's claims")
    for claim in paper.claims:
        cells = [cell for row in claimed_cells(results, claim).values() for cell in row]
        datasets, seeds = ", ".join(dict.fromkeys(cell.spec.dataset for cell in cells)), len(claim.first)
        verdicts = {PROTOCOL: verdict(results, claim, worst=False), WORST: verdict(results, claim, worst=True)}
        evidence = f"{claim.exhibit}, {datasets}, {seeds} training seed{'s' * (seeds > 1)}"
        rows.append([claim.text, evidence, *map(verdict_text, verdicts.values())])
        for source, found in verdicts.items():
            missing = paper.command(paper.exhibits[claim.exhibit], results.scale) * (found.word == NOT_RUN)
            names = [paper.name, "Claims", claim.text, evidence, source, datasets, str(results.scale)]
            section.lines.append([*names, found.word, "", "", "", missing])
            section.commands += [missing] if missing and missing not in section.commands else []
    caption = (
        f"Verdicts at {results.scale}. Beside each is the comparison least in the claim's favour: the paired "
        "difference in points, with its 95% interval."
    )
    section.parts = [Table(caption, ["Claim", "Evidence", "Paper's protocol", "Worst case"], rows), CAVEAT]
    return section


def paper_sections(results: Results, exhibits: Sequence[Exhibit] | None = None) -> list[Section]:
    """The tables among `exhibits`; by default all, and the claims."""
    paper = results.paper
    tables = [table_section(results, each) for each in exhibits or paper.exhibits.values() if each.is_table]
    return [Section(paper.title, [paper.protocol]), *tables, *([] if exhibits else [claims_section(results)])]


def render(sections: Sequence[Section], table_format: str) -> str:
    if table_format == "csv":
        return Table("", _CSV, [line for section in sections for line in section.lines]).render("csv")
    return "\n\n".join(block for section in sections for block in _RENDERERS[table_format](section))


def _markdown(section: Section) -> list[str]:
    blocks = [f"{'###' if section.lines else '##'} {markdown_text(section.title)}"]
    blocks += [part.render() if isinstance(part, Table) else markdown_text(part) for part in section.parts]
    commands = "\n".join(f"    {' '.join(command.splitlines())}" for command in section.commands)
    return [*blocks, *(["To fill what has not been run:", commands] if commands else [])]


def _latex(section: Section) -> list[str]:
    """It needs only booktabs."""
    blocks = [rf"\{'subsection' if section.lines else 'section'}*{{{latex_text(section.title)}}}"]
    blocks += [part.latex(narrow=True) if isinstance(part, Table) else latex_text(part) for part in section.parts]
    typed = [latex_text(command).replace("--", "-{}-") for command in section.commands]
    commands = [rf"{{\raggedright\ttfamily\small {command}\par}}" for command in typed]
    return [*blocks, *(["To fill what has not been run:", *commands] if commands else [])]


_RENDERERS: Mapping[str, Callable[[Section], list[str]]] = {"markdown": _markdown, "latex": _latex}
