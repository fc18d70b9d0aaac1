"""Which stored record belongs to which cell, and the figures that follow. Free of torch.

Only `reproduce` ties a record to a cell, by an entry whose key covers the cell and the scale. So no run with other
settings, images or threat can fill it, however alike their names are.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import permutations
from typing import Any, cast

import numpy as np

from rvbench.core.keys import digest
from rvbench.core.privacy import without_paths
from rvbench.papers.cells import ALL_CLEAN, CellSpec, Scale, TableCell, spaced_rows
from rvbench.papers.experiment import Departure, Paper
from rvbench.records.detection import DetectorScores
from rvbench.records.outcomes import Outcomes, worst_case
from rvbench.records.schema import Json, StoredRun
from rvbench.records.statistics import accuracy_interval
from rvbench.records.store import Store
from rvbench.records.summaries import worst_case_run

ENTRIES = "papers"


def fingerprint(record: Mapping[str, Any]) -> str:
    """Of what was measured. Names are left out, since the same work may have been stored under others."""
    return _fingerprint(record, without_paths(record["provenance"]))


def _fingerprint(record: Mapping[str, Any], provenance: Json) -> str:
    return digest([*(record[name] for name in ("attack", "norm", "eps", "outcomes")), provenance])[:24]


def entry_key(paper: Paper, scale: Scale, job: CellSpec) -> str:
    return digest(paper.name, paper.random_images, paper.attack_settings, asdict(scale), job.keyed_fields())


def write_entry(store: Store, paper: Paper, scale: Scale, job: CellSpec, command: str, contents: Json) -> None:
    """`contents` is {"record": a fingerprint} or {"observed": the data of a figure}."""
    key = entry_key(paper, scale, job)
    known = store.read(ENTRIES, key)
    if not known or not contents.items() <= known.items():
        names = {"key": key, "paper": paper.name, "scale": asdict(scale), "job": job.keyed_fields()}
        store.write(ENTRIES, key, names | {"command": command} | contents)


@dataclass(frozen=True)
class Value:
    """A measured share. It is None where it is undefined, as detection is when no attack succeeded."""

    share: float | None
    interval: Sequence[float] | None = None
    per_image: np.ndarray | None = None  # scores whose mean is the share, for paired comparisons
    images: str = ""  # their digest
    warnings: Sequence[str] = ()
    leverage: float = 1.0  # how far one image's score can move
    n: int = 0  # test images


@dataclass
class Archive:
    """A store, read once."""

    store: Store

    @cached_property
    def entries(self) -> dict[str, Json]:
        return {entry["key"]: entry for entry in self.store.all(ENTRIES)}

    @cached_property
    def detections(self) -> list[Json]:
        return list(self.store.all("detections"))

    @cached_property
    def records(self) -> dict[str, Json]:
        stored = [*self.store.all("runs"), *self.store.all("transfers"), *self.detections]
        records = {fingerprint(record): record for record in stored}
        # A record that was stored with whole paths has entries that name it by those.
        older = [each for each in records.values() if each["provenance"] != without_paths(each["provenance"])]
        return records | {_fingerprint(each, each["provenance"]): each for each in older}

    @cached_property
    def runs(self) -> dict[tuple, list[StoredRun]]:
        grouped = defaultdict(list)
        for record in self.records.values():
            if "robust_accuracy" in record:
                grouped[_contest(record)].append(cast(StoredRun, record))
        return grouped

    @cached_property
    def transfers(self) -> dict[tuple, list[Json]]:
        grouped = defaultdict(list)
        for record in self.records.values():
            if "matrix" in record:
                grouped[_transfer_contest(record)].append(record)
        return grouped

    @cached_property
    def activity(self) -> list[Json]:
        return [entry["observed"] for entry in self.entries.values() if entry["job"]["kind"] == "activity"]

    def scales(self, paper: Paper) -> list[Scale]:
        """Those that have results: the largest profile first, and within it the most complete."""
        scales = [Scale(**entry["scale"]) for entry in self.entries.values() if entry["paper"] == paper.name]
        counts, profiles = Counter(map(str, scales)), list(paper.images)
        return sorted(
            {str(scale): scale for scale in scales}.values(),
            key=lambda scale: (-profiles.index(scale.profile), -counts[str(scale)], -scale.n, str(scale)),
        )


def _contest(run: Json) -> tuple:
    return run["provenance"]["model_key"], run["provenance"]["data_sha256"], run["norm"], run["eps"]


def _transfer_contest(transfer: Json) -> tuple:
    origin = transfer["provenance"]
    return digest(origin["weights_sha256"]), origin["data_sha256"], transfer["norm"], transfer["eps"]


@dataclass(frozen=True)
class Results:
    """One paper at one scale. Each method gives None for what has not been run."""

    archive: Archive = field(repr=False)
    paper: Paper
    scale: Scale
    _entries: dict[CellSpec, Json | None] = field(default_factory=dict, init=False, repr=False)

    def record(self, spec: CellSpec) -> Json | None:
        if spec not in self._entries:
            self._entries[spec] = self.archive.entries.get(entry_key(self.paper, self.scale, spec.job))
        entry = self._entries[spec]
        return entry and (entry.get("observed") or self.archive.records.get(entry["record"]))

    def under_protocol(self, spec: CellSpec) -> Value | None:
        record = self.record(spec)
        if record is None:
            return None
        if spec.kind in ("member", "noise"):
            share = record.get("flagged", dict(enumerate(record.get("member_clean_accuracy", ()))).get(spec.member))
            return Value(share, None if share is None else accuracy_interval(share, record["n"]), n=record["n"])
        if spec.kind == "detection":
            return _detection(record, spec.figure)
        if spec.kind == "transfer":
            return _transfer([record])
        scores = Outcomes.from_json(record["outcomes"]["clean" if spec.kind == ALL_CLEAN else spec.kind]).per_sample
        return _accuracy(np.floor(scores) if spec.figure == "every_draw" else scores, [record])

    def worst_case(self, cells: Sequence[TableCell]) -> Value | None:
        """Over cells that differ only in their attack, and `cascade`. It waits for all that the profile runs."""
        first, specs = cells[0].spec, [cell.spec for cell in cells if cell.planned]
        records = [record for record in map(self.record, [first.strongest, *specs]) if record]
        # Weights differ where a model was trained again and only some of its attacks have been repeated.
        if len(records) <= len(specs) or len({digest(r["provenance"]["weights_sha256"]) for r in records}) > 1:
            return None
        if first.kind == "transfer":
            return _transfer(self.archive.transfers[_transfer_contest(records[0])])
        if first.kind == "detection":
            values = [_detection(record, first.figure) for record in records]
            return min(values, key=lambda value: np.inf if value.share is None else value.share)
        # The same weights have several keys if a setting or the defense's version changed between the attacks.
        keys = dict.fromkeys(record["provenance"]["model_key"] for record in records)
        contest = _contest(records[0])[1:]
        worst = worst_case_run([run for key in keys for run in self.archive.runs.get((key, *contest), ())])
        outcomes = Outcomes.from_json(worst["outcomes"]["robust"])
        for run in self._on_fewer_images(records[0], keys):
            rows = np.array(spaced_rows(run["n"], len(outcomes)))
            found = worst_case([outcomes[rows], Outcomes.from_json(run["outcomes"]["robust"])])
            outcomes = outcomes.replaced(rows, found)
        return _accuracy(outcomes.per_sample, [worst])

    def departures(self, cells: Sequence[TableCell]) -> list[str]:
        texts = []
        for each in self.paper.departures:
            departs = self._departs(each, cells)
            texts += [each.text] * any(departs) + [each.otherwise] * (not all(departs))
        return list(filter(None, texts))

    def confound(self, cells: Sequence[TableCell]) -> str:
        """Why the robust accuracy in these cells says nothing about the paper's method, or nothing if it does."""
        attacked = [cell for cell in cells if cell.spec.kind == "robust"]
        confounding = (each for each in self.paper.departures if each.confound and any(self._departs(each, attacked)))
        return next((each.confound for each in confounding), "")

    def _departs(self, departure: Departure, cells: Sequence[TableCell]) -> list[bool]:
        """For each result that it may bear on. They may be older than the profile's settings, so their own decide."""
        specs = [cell.spec for cell in cells if (cell.spec.detector or cell.spec.defense) in departure.methods]
        if self.scale.profile not in departure.profiles or not specs or specs[0].kind == "size":
            return []
        records = filter(None, map(self.record, specs))
        used = [record.get("provenance", {}).get("defense_settings") or {} for record in records]
        planned = [{departure.setting: True, **dict(spec.settings)} for spec in specs]
        return list(map(departure.applies_to, used or planned))

    def _on_fewer_images(self, run: Json, model_keys: Container[str]) -> list[Json]:
        """This scale's costly attacks on the same model and threat, whose images are among those of `run`."""

        def subject(record: Json) -> tuple:
            return record["provenance"]["model_key"] in model_keys, record["dataset"], record["norm"], record["eps"]

        return [other for other in self._runs if subject(other) == subject(run) and other["n"] < run["n"]]

    @cached_property
    def _runs(self) -> list[Json]:
        jobs = (job for exhibit in self.paper.exhibits.values() for job in exhibit.jobs(self.scale))
        return [record for job in dict.fromkeys(jobs) if job.kind == "robust" and (record := self.record(job))]


def _codes(records: Sequence[Mapping[str, Any]]) -> list[str]:
    return sorted({warning["code"] for record in records for warning in record["warnings"]})


def _accuracy(per_image: np.ndarray, records: Sequence[Mapping[str, Any]]) -> Value:
    share, images = float(per_image.mean()), records[0]["provenance"]["data_sha256"]
    return Value(share, accuracy_interval(share, len(per_image)), per_image, images, _codes(records), n=len(per_image))


def _transfer(records: Sequence[Json]) -> Value:
    """The mean over ordered pairs of members, of each image's worst point among the records."""
    pairs = [
        worst_case(Outcomes.from_json(record["outcomes"][attacked][tested]) for record in records).per_sample
        for attacked, tested in permutations(range(len(records[0]["matrix"])), 2)
    ]
    return _accuracy(np.mean(pairs, axis=0), records)


def _detection(record: Json, figure: str) -> Value:
    share, interval, warnings = record[figure], record[f"{figure}_ci95"], _codes([record])
    if share is None or figure != "balanced_accuracy":
        return Value(share, interval, warnings=warnings, n=record["n_attacked" if figure == "evasion_rate" else "n"])
    clean, attacked = (
        DetectorScores(*(np.array(record["outcomes"][name][part]) for part in ("wrong", "alarm")))
        for name in ("clean", "attacked")
    )
    # The detection rate is a ratio, since only successful examples count. This is its linearisation by image.
    successful, rate = ~clean.fooled & attacked.fooled, record["detection_rate"]
    detected = rate + successful / successful.mean() * ((attacked.alarm > 0).mean(1) - rate)
    per_image, leverage = (detected + (clean.alarm <= 0).mean(1)) / 2, (1 / successful.mean() + 1) / 2
    return Value(
        share, interval, per_image, record["provenance"]["data_sha256"], warnings, float(leverage), record["n"]
    )
