"""The means over severities and over kinds of corruption."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from rvbench.records.schema import CorruptionRecord
from rvbench.records.statistics import accuracy_interval
from rvbench.records.summaries import total_effort

MEAN = "mean"

# Papers report the mean of these. The four further kinds that were published are meant for validation.
STANDARD = {
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
}


def with_means(records: Sequence[CorruptionRecord]) -> list[CorruptionRecord]:
    """One model's records, and their means as those of one more corruption. A mean of severities has no severity."""
    counted = [record for record in records if record["corruption"] in STANDARD] or records
    kinds = sorted({record["corruption"] for record in counted})
    severities = sorted({record["severity"] or 0 for record in counted})
    means = [_mean([each for each in counted if each["severity"] == level], MEAN, level) for level in severities]
    results: list[CorruptionRecord] = []
    for kind, group in groupby([*records, *means], lambda record: record["corruption"]):
        alike = list(group)
        results += [*alike, _mean(alike, kind, None)]
    if set(kinds) != STANDARD:
        message = f"The mean is over {', '.join(kinds)}, not over the 15 standard corruptions that papers report."
        for record in results[-len(means) - 1 :]:
            record["warnings"].append({"code": "corruptions_missing", "message": message})
    return results


def _mean(records: Sequence[CorruptionRecord], corruption: str, severity: int | None) -> Any:
    """Every set shows the same n images, so the interval counts each of them once."""
    accuracy = fmean(record["accuracy"] for record in records)
    return {
        **records[0],
        **total_effort(records),
        "corruption": corruption,
        "severity": severity,
        "accuracy": accuracy,
        "ci95": list(accuracy_interval(accuracy, records[0]["n"])),
        "cached": all(record["cached"] for record in records),
    }
