"""What `--dry-run` prints."""

from collections.abc import Sequence

from tqdm import tqdm

from rvbench.records.schema import PlannedJob
from rvbench.reports.runs import scale, threat_label
from rvbench.reports.tables import Table


def _duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else tqdm.format_interval(max(1, seconds) if seconds else 0)


def plan_table(records: Sequence[PlannedJob]) -> Table:
    rows = [
        [
            *(record["job"], record["defense"], record["attack"] or ""),
            threat_label(record) if record["attack"] else "",
            f"{record['jobs_done']} of {record['jobs']}",
            _duration(record["estimated_seconds"]),
        ]
        for record in records
    ]
    seconds = [record["estimated_seconds"] for record in records]
    left = sum(record["jobs"] - record["jobs_done"] for record in records)
    caption = (
        f"Plan ({'; '.join(dict.fromkeys(map(scale, records)))}): {left} job(s) left, an estimated "
        f"{_duration(sum(filter(None, seconds)))} for one worker on this device"
        f"{', besides those of unknown length' if None in seconds else ''}. "
        "Attacks are priced as if every image resisted."
    )
    return Table(caption, ["job", "defense", "attack", "threat", "done", "estimate"], rows, records)
