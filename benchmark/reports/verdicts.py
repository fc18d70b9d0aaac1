"""The verdicts on a paper's claims, in words."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rvbench.papers.cells import TableCell
from rvbench.papers.claims import CAVEAT, NOT_RUN, Verdict, claimed_cells, claims_at, compared_pairs, verdict
from rvbench.papers.evidence import measure_name
from rvbench.papers.experiment import Claim
from rvbench.papers.results import Results
from rvbench.reports.paper_tables import WORST, Section, source_of
from rvbench.reports.tables import Table, percent


@dataclass(frozen=True)
class Judged:
    claim: Claim
    cells: Sequence[TableCell]
    evidence: str
    under_protocol: Verdict
    in_worst_case: Verdict

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(cell.spec.dataset for cell in self.cells))

    @property
    def has_run(self) -> bool:
        return {self.under_protocol.word, self.in_worst_case.word} != {NOT_RUN}


def judged_claims(results: Results) -> list[Judged]:
    found = []
    for claim in claims_at(results):
        claimed = [cell for row in claimed_cells(results, claim).values() for cell in row]
        cells, seeds = [cell for cell in claimed if cell.planned], len(claim.first)
        datasets = ", ".join(dict.fromkeys(cell.spec.dataset for cell in cells))
        part = "Part of " * (len(cells) < len(claimed))
        evidence = f"{part}{claim.exhibit}, {datasets}, {seeds} training seed{'s' * (seeds > 1)}"
        found.append(Judged(claim, cells, evidence, *(verdict(results, claim, worst=each) for each in (False, True))))
    return found


def grounds(found: Verdict) -> str:
    """The comparison that is least in the claim's favour, and whatever else decided."""
    if found.difference is None or found.interval is None:
        return found.reason
    low, high = (f"{100 * bound:+.1f}" for bound in found.interval)
    gap = f"{100 * abs(found.difference):.1f} points {'lower' if found.difference < 0 else 'higher'}"
    text = f"the {found.measure} is {gap} for {found.method} than for {found.rival} (95% interval {low} to {high})"
    return text + f"; {found.reason}" * bool(found.reason)


def headline(results: Results, claim: Claim) -> str:
    """The worst case of the paper's method beside that of its best rival, or nothing if there is none."""
    compared = compared_pairs(results, claim, worst=True)
    if not compared:
        return ""
    means = [[fmean(pair[side].share or 0 for pair in pairs) for side in (0, 1)] for _, pairs in compared]
    (each, _), (ours, theirs) = min(zip(compared, means, strict=True), key=lambda found: found[1][0] - found[1][1])
    method, rival = each.names(results.paper)
    best = "its best rival, " * (len({other.names(results.paper) for other, _ in compared}) > 1)
    measure = measure_name(each.first[0][0].spec, worst=True)
    return f"the {measure} is {percent(ours)}% for {method} and {percent(theirs)}% for {best}{rival}"


def _text(found: Verdict) -> str:
    return ": ".join(filter(None, [found.word, grounds(found)]))


def _scale_of(results: Results, cells: Sequence[TableCell]) -> str:
    return results.scale.label([results.paper.image_count(results.scale, cell.spec) for cell in cells])


def claims_section(results: Results) -> Section:
    paper, rows = results.paper, []
    everything: list[TableCell] = []
    section = Section(f"{paper.name}: the paper's claims")
    for each in judged_claims(results):
        exhibit = paper.exhibits[each.claim.exhibit]
        names = {"paper": paper.name, "table": "Claims", "row": each.claim.text, "column": each.evidence}
        where = {"dataset": ", ".join(each.datasets), "scale": _scale_of(results, each.cells)}
        for source, found in ((source_of(exhibit), each.under_protocol), (WORST, each.in_worst_case)):
            figures = {"value": found.word, "low": "", "high": "", "warnings": ""}
            command = paper.command(exhibit, results.scale) * (found.word == NOT_RUN)
            note = " ".join([f"{_text(found)}.", *results.departures(each.cells)])
            section.lines.append(names | {"source": source} | where | figures | {"command": command, "note": note})
        if each.has_run:
            protocol, worst = _text(each.under_protocol), _text(each.in_worst_case)
            rows.append([each.claim.text, each.evidence, protocol, "the same" if worst == protocol else worst])
            everything += each.cells
    section.commands = [line["command"] for line in section.lines if line["command"]]
    caption = (
        f"Verdicts at {_scale_of(results, everything)}. Beside each is the comparison that is least in the claim's "
        "favour, which is paired by image."
    )
    if rows:
        table = Table(caption, ["Claim", "Evidence", "Under the paper's attacks", "In the worst case"], rows)
        section.parts = [table, " ".join([CAVEAT, *results.departures(everything)])]
    return section
