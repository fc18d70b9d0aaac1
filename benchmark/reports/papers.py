"""A paper's report as text: its tables, and the verdicts on its claims."""

import re
from collections.abc import Callable, Mapping, Sequence

from rvbench.papers.cells import TableCell
from rvbench.papers.claims import CAVEAT, NOT_RUN, Verdict, claimed_cells, claims_at, verdict
from rvbench.papers.experiment import Claim, Exhibit
from rvbench.papers.results import Results
from rvbench.records.summaries import gpus_of
from rvbench.reports.latex import latex_text
from rvbench.reports.paper_tables import PROTOCOL, WORST, Section, table_section
from rvbench.reports.tables import Table, markdown_text

FORMATS = {"markdown": "md", "latex": "tex", "csv": "csv"}

LINE = 115  # characters of small type that fit across a page

_CSV = ["paper", "table", "row", "column", "source", "dataset", "scale", "value", "low", "high", "warnings", "command"]
_CSV += ["note"]


def verdict_text(found: Verdict, claim: Claim) -> str:
    """The word, then the measure with the direction of its difference, and the direction that the claim needs."""
    if found.difference is None or found.interval is None:
        return found.word + f": {found.reason}" * bool(found.reason)
    low, high = (f"{100 * bound:+.1f}" for bound in found.interval)
    size = f"{100 * abs(found.difference):.1f} points {'below' if found.difference < 0 else 'above'} {found.rival}"
    needed = f"less than {100 * claim.margin:g} points below" if claim.margin else "above"
    text = f"{found.word}: {size} in {found.measure} ({found.where}; {low} to {high}), and the claim needs {needed}"
    return text + f"; {found.reason}" * bool(found.reason)


def _scale_of(results: Results, cells: Sequence[TableCell]) -> str:
    return results.scale.label([results.paper.image_count(results.scale, cell.spec) for cell in cells])


def claims_section(results: Results) -> Section:
    paper, scale, rows, everything = results.paper, results.scale, [], []
    section = Section(f"{paper.name}: the paper's claims")
    for claim in claims_at(results):
        claimed = [cell for row in claimed_cells(results, claim).values() for cell in row]
        cells = [cell for cell in claimed if cell.planned]
        datasets, seeds = ", ".join(dict.fromkeys(cell.spec.dataset for cell in cells)), len(claim.first)
        verdicts = {PROTOCOL: verdict(results, claim, worst=False), WORST: verdict(results, claim, worst=True)}
        part = "Part of " * (len(cells) < len(claimed))
        evidence = f"{part}{claim.exhibit}, {datasets}, {seeds} training seed{'s' * (seeds > 1)}"
        protocol, worst = (verdict_text(found, claim) for found in verdicts.values())
        worst = f"{verdicts[WORST].word}: on the same grounds" if worst == protocol and ":" in worst else worst
        rows.append([claim.text, evidence, protocol, worst])
        everything += cells
        for source, found in verdicts.items():
            missing = paper.command(paper.exhibits[claim.exhibit], scale) * (found.word == NOT_RUN)
            names = [paper.name, "Claims", claim.text, evidence, source, datasets, _scale_of(results, cells)]
            note = " ".join([f"{verdict_text(found, claim)}.", *results.departures(cells)])
            section.lines.append([*names, found.word, "", "", "", missing, note])
            section.commands += [missing] if missing and missing not in section.commands else []
    caption = (
        f"Verdicts at {_scale_of(results, everything)}. Beside each is the comparison least in the claim's favour: "
        "where the paper's method stands against a rival on the same images, with the 95% interval of the difference."
    )
    table = Table(caption, ["Claim", "Evidence", "Paper's protocol", "Worst case"], rows)
    section.parts = [table, " ".join([CAVEAT, *results.departures(everything)])]
    return section


def paper_sections(results: Results, exhibits: Sequence[Exhibit] | None = None) -> list[Section]:
    """The tables among `exhibits`; by default all, and the claims."""
    paper, scale = results.paper, results.scale
    chosen = [each for each in exhibits or paper.exhibits.values() if each.is_table]
    opening = Section(paper.title, [paper.protocol])
    if gpus := gpus_of(filter(None, (results.record(job) for each in chosen for job in each.jobs(scale)))):
        opening.parts.append(f"Measured on {' and '.join(gpus)}.")
    if left_out := [each.name for each in chosen if not each.jobs(scale)]:
        opening.parts.append(f"The profile {scale.profile} leaves out {', '.join(left_out)}.")
    tables = [table_section(results, each) for each in chosen if each.jobs(scale)]
    return [opening, *tables, *([claims_section(results)] if claims_at(results) and not exhibits else [])]


def render(sections: Sequence[Section], table_format: str) -> str:
    if table_format == "csv":
        return Table("", _CSV, [line for section in sections for line in section.lines]).render("csv")
    return "\n\n".join(block for section in sections for block in _RENDERERS[table_format](section))


def _markdown(section: Section) -> list[str]:
    blocks = [f"{'###' if section.lines else '##'} {markdown_text(section.title)}"]
    blocks += [part.render() if isinstance(part, Table) else markdown_text(part) for part in section.parts]
    commands = "\n".join(f"    {' '.join(command.splitlines())}" for command in section.commands)
    return [*blocks, *(["To fill what has not been run:", commands] if commands else [])]


def _latex_table(table: Table) -> str:
    """On one page with its caption. Where it would be too wide, its columns share the line and break their text."""
    columns = list(zip(table.header, *table.rows, strict=True))
    wraps = sum(max(map(len, column)) + 2 for column in columns) > LINE
    # A column needs room for its longest word, and gains from more only slowly.
    needs = [max(len(word) for text in column for word in f"{text} .".split()) for column in columns]
    widths = [
        max(need, 2.4 * max(map(len, column[1:]), default=0) ** 0.5) + 1
        for need, column in zip(needs, columns, strict=True)
    ]
    layout = "".join(rf"p{{\dimexpr{width / sum(widths):.3f}\linewidth-4pt}}" if wraps else "l" for width in widths)

    def line(row: Sequence[str]) -> str:
        texts = [re.sub(r"(?<=\d,) (?=[\d.]+\{\]\})", "~", latex_text(text)) for text in row]  # an interval stays whole
        return " & ".join(r"\raggedright " * wraps + text for text in texts) + r" \tabularnewline"

    return "\n".join(
        [
            rf"\noindent\begin{{minipage}}{{\linewidth}}{latex_text(table.caption)}\par\smallskip\scriptsize",
            rf"\setlength{{\tabcolsep}}{{{2 if wraps else 4}pt}}\begin{{tabular}}{{@{{}}{layout}@{{}}}}\toprule",
            line(table.header) + r"\midrule",
            *(line(row) + r"\addlinespace[2pt]" * wraps for row in table.rows),
            r"\bottomrule\end{tabular}\end{minipage}\par\medskip",
        ]
    )


def _latex(section: Section) -> list[str]:
    """It needs only booktabs."""
    blocks = [rf"\{'subsection' if section.lines else 'section'}*{{{latex_text(section.title)}}}"]
    blocks += [_latex_table(part) if isinstance(part, Table) else latex_text(part) for part in section.parts]
    typed = [latex_text(command).replace("--", "-{}-") for command in section.commands]
    commands = [rf"{{\raggedright\ttfamily\small {command}\par}}" for command in typed]
    return [*blocks, *(["To fill what has not been run:", *commands] if commands else [])]


_RENDERERS: Mapping[str, Callable[[Section], list[str]]] = {"markdown": _markdown, "latex": _latex}
