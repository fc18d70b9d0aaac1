"""A paper's report: its tables, its figures and the verdicts on its claims."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rvbench.core.outputs import require_replaceable, write_output
from rvbench.papers.cells import Scale
from rvbench.papers.experiment import Exhibit, Paper
from rvbench.papers.results import Results
from rvbench.records.summaries import gpus_of
from rvbench.reports.latex import latex_text, tabular
from rvbench.reports.paper_tables import Section, table_section
from rvbench.reports.spreadsheets import csv_of
from rvbench.reports.tables import Table, markdown_text
from rvbench.reports.verdicts import claims_section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = {"markdown": "md", "latex": "tex", "csv": "csv"}


def paper_sections(
    results: Results, exhibits: Sequence[Exhibit] | None = None, figures: Sequence[Section] = ()
) -> list[Section]:
    """The tables among `exhibits`; by default all, and the claims. The opening says what was not run."""
    paper, scale = results.paper, results.scale
    chosen = [each for each in exhibits or paper.exhibits.values() if each.is_table]
    sections = [table_section(results, each) for each in chosen if each.jobs(scale)]
    sections += [*figures, *([] if exhibits else [claims_section(results)])]
    opening = Section(paper.title, [paper.protocol])
    if gpus := gpus_of(filter(None, (results.record(job) for each in chosen for job in each.jobs(scale)))):
        opening.parts.append(f"Measured on {' and '.join(gpus)}.")
    opening.commands = list(dict.fromkeys(command for section in sections for command in section.commands))
    gaps = []
    if not all(cell.planned for each in chosen for cell in each.cells(scale)):
        gaps.append(f"The profile {scale.profile} runs only a part of the paper's experiment, to save time.")
    if gaps or opening.commands:
        gaps.append("What was not run is left out, or has a dash in its cell.")
        opening.parts.append(" ".join(gaps + ["These commands measure what is missing:"] * bool(opening.commands)))
    for section in sections:
        section.commands = []
    return [opening, *sections]


def report_files(results: Results) -> dict[str, "str | Figure"]:
    """The text in each format, and each figure that has results, by the name of its file."""
    from rvbench.reports.paper_figures import draw  # matplotlib takes a second

    exhibits = results.paper.exhibits.values()
    drawn = [draw(results, each) for each in exhibits if not each.is_table and each.jobs(results.scale)]
    sections = paper_sections(results, figures=[section for section, _ in drawn])
    texts = {f"{results.paper.name}.{suffix}": render(sections, name) + "\n" for name, suffix in FORMATS.items()}
    return {**texts, **{section.picture: figure for section, figure in drawn if figure}}


def require_room_for_report(paper: Paper, scale: Scale, folder: Path) -> None:
    pictures = [paper.picture_name(each) for each in paper.exhibits.values() if not each.is_table and each.jobs(scale)]
    for name in [*(f"{paper.name}.{suffix}" for suffix in FORMATS.values()), *pictures]:
        require_replaceable(folder / name)


def write_report(results: Results, folder: Path) -> None:
    from rvbench.reports.plot_style import save_figure

    for name, contents in report_files(results).items():
        if isinstance(contents, str):
            with write_output(folder / name) as file:
                file.write(contents.encode())
        else:
            save_figure(contents, folder / name)


def render(sections: Sequence[Section], table_format: str) -> str:
    """A CSV has a line for every cell, also for those that were not run."""
    if table_format == "csv":
        return csv_of([line for section in sections for line in section.lines])
    blocks = _latex if table_format == "latex" else _markdown
    return "\n\n".join(block for section in sections if section.parts for block in blocks(section))


def _markdown(section: Section) -> Iterator[str]:
    yield f"{'###' if section.lines or section.picture else '##'} {markdown_text(section.title)}"
    if section.picture:
        yield f"![{markdown_text(section.title)}]({section.picture})"
    yield from (part.markdown() if isinstance(part, Table) else markdown_text(part) for part in section.parts)
    if section.commands:
        yield "\n".join(f"    {' '.join(command.splitlines())}" for command in section.commands)


def _latex(section: Section) -> Iterator[str]:
    yield rf"\{'subsection' if section.lines or section.picture else 'section'}*{{{latex_text(section.title)}}}"
    if section.picture:
        yield rf"\noindent\includegraphics[width=\linewidth]{{{section.picture}}}"
    for part in section.parts:
        if isinstance(part, Table):  # on one page with its caption
            body = rf"{latex_text(part.caption)}\par\smallskip\small\setlength{{\tabcolsep}}{{4pt}}{tabular(part)}"
            yield rf"\noindent\begin{{minipage}}{{\linewidth}}{body}\end{{minipage}}\par\medskip"
        else:
            yield latex_text(part)
    yield from (rf"{{\raggedright\ttfamily\small {latex_text(command)}\par}}" for command in section.commands)
