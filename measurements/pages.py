"""Write everything that the pages and the committed reports take from the code and the records.

python measurements/pages.py

A page marks such a part as <!--NAME:ARGUMENT:...-->TEXT<!--/-->, where NAME is one of PARTS. The rest is left alone.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import rvbench
from page_parts import evidence, findings, flags, settings, stores
from page_parts.stores import RESULTS, archive
from rvbench.core.outputs import keep_ledger_in
from rvbench.papers.experiment import load_papers
from rvbench.papers.results import Results
from rvbench.reports.display import KINDS, text_of
from rvbench.reports.papers import report_files, write_report

ROOT, REPORTS = RESULTS.parent, RESULTS / "reports"

PARTS: dict[str, Callable[..., str]] = {
    **{"settings": settings.by_profile, "images": settings.images, "signs": settings.signs},
    **{"worst": findings.worst, "gpu": findings.on_a_gpu, "classifiers": findings.classifiers},
    **{"scoring": findings.scoring, "detectors": findings.detectors, "ensembles": findings.ensembles},
    **{"control": findings.control, "transferred": findings.transferred},
    **{"runs": stores.runs, "transfers": stores.transfers, "detections": stores.detections},
    **{"summary": evidence.summary, "cases": evidence.cases, "rivals": evidence.rivals, "sources": evidence.sources},
    **{"ablation": evidence.ablation, "moves": evidence.moves, "constants": evidence.constants},
    "flags": flags.table,
}

_PART = re.compile(r"<!--(\w[\w:,]*)-->.*?<!--/-->", re.DOTALL)


def _filled(match: re.Match[str]) -> str:
    name, *arguments = match[1].split(":")
    text = PARTS[name](*arguments)
    gap = "\n\n" * ("\n" in text)  # a table needs a block of its own
    return f"<!--{match[1]}-->{gap}{text}{gap}<!--/-->"


def pages() -> Iterator[tuple[Path, str]]:
    for path in [ROOT / "README.md", *sorted(RESULTS.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]:
        yield path, _PART.sub(_filled, path.read_text(encoding="utf-8"))
    yield RESULTS / "quick/leaderboard.md", text_of(KINDS["leaderboard"], rvbench.leaderboard(RESULTS / "quick")) + "\n"


def reports() -> Iterator[tuple[Path, Results]]:
    """The most complete scale of each profile."""
    for paper in load_papers("all"):
        for profile, scale in {scale.profile: scale for scale in reversed(archive().scales(paper))}.items():
            yield REPORTS / profile, Results(archive(), paper, scale)


def outdated() -> list[str]:
    """Pictures differ between versions of matplotlib, so they need only exist."""
    files = [(folder / name, each) for folder, found in reports() for name, each in report_files(found).items()]
    return [
        str(path.relative_to(ROOT))
        for path, contents in [*pages(), *files]
        if not path.exists() or (isinstance(contents, str) and contents != path.read_text(encoding="utf-8"))
    ]


def main() -> None:
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
    shutil.rmtree(REPORTS)  # with the digests of their earlier contents
    keep_ledger_in(REPORTS)
    for folder, results in reports():
        write_report(results, folder)


if __name__ == "__main__":
    main()
