"""A paper's figures, drawn from stored results."""

from importlib import import_module

from matplotlib.figure import Figure

from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results
from rvbench.reports.paper_tables import Section, scale_label


def draw(results: Results, exhibit: Exhibit) -> tuple[Section, Figure | None]:
    """The caption is in the section, and not in the picture. There is no picture if none of it has been run."""
    paper, scale = results.paper, results.scale
    section = Section(f"{paper.name} {exhibit.name}: {exhibit.title}")
    if not all(map(results.record, exhibit.jobs(scale))):
        section.commands.append(paper.command(exhibit, scale))
    observed = [(cell, found) for cell in exhibit.cells(scale) if cell.planned and (found := results.record(cell.spec))]
    if not observed:
        return section, None
    figure, cells = Figure(layout="constrained"), list(dict(observed))
    remark = getattr(import_module(f"rvbench.papers.{paper.name}"), exhibit.drawing)(figure, results, exhibit, observed)
    counts = [record["n"] for _, record in observed if "outcomes" in record]  # other figures state their own
    section.picture = paper.picture_name(exhibit)
    remarks = f"Measured on {scale_label(results, cells, counts)}.", remark, *paper.legend(cells)
    section.parts.append(" ".join([*remarks, *results.departures(cells)]))
    return section, figure
