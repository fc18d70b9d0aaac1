"""How well a detector spots attacks that ignore it, and attacks that know it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rvbench.core.keys import digest
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger
from rvbench.core.threat import Threat
from rvbench.evaluation.cells import JUDGE_VERSION, Cell, NamedAttack
from rvbench.evaluation.dry_run import plan_work
from rvbench.evaluation.failures import Failure
from rvbench.evaluation.freshness import read_fresh
from rvbench.evaluation.judge import require_finite_logits
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.prepared import Conditions, PreparedModel, prepare
from rvbench.evaluation.runner import Grid, run_grids
from rvbench.evaluation.scheduler import PendingModel
from rvbench.evaluation.shards import within_memory
from rvbench.execution.workers import Workers
from rvbench.models.named import NamedModel
from rvbench.records.detection import DetectorScores, attackers_choice, detection_fields
from rvbench.records.schema import Json, PlannedJob
from rvbench.records.store import Store
from rvbench.records.summaries import total_effort

DETECTION_VERSION = 1  # raise it when the readings, the choice between points or the figures change

DRAWS = 8  # of a randomised detector or classifier, for each point


@dataclass(frozen=True)
class DetectionSetup:
    """A classifier, and the attacks that its detectors face."""

    classifier: NamedModel | PendingModel
    unaware: Sequence[NamedAttack]
    aware: Sequence[NamedAttack]
    conditions: Conditions

    def grid(self, threat: Threat, guard: NamedModel | PendingModel | None = None) -> Grid:
        """Points crafted on the bare classifier, or on `guard`.

        Both kinds are scored on the bare classifier, so that they start from the same images, false alarms included.
        Each radius has a grid of its own: a point kept from a smaller radius would be harder to detect.
        """
        attacks = self.aware if guard else self.unaware
        return Grid([self.classifier], attacks, [threat], self.conditions, guard, keep=Keep.ALL)

    def rows(self) -> list[tuple[Json, Sequence[NamedAttack]]]:
        """The names of each record of one detector and threat, and the attacks whose points it may use."""
        rows: list[tuple[Json, Sequence[NamedAttack]]] = [
            ({"aware": False, "attack": attack.name, "attack_changes": attack.changes}, [attack])
            for attack in self.unaware
        ]
        changes = {f"{attack.name}.{name}": value for attack in self.aware for name, value in attack.changes.items()}
        names = {"aware": True, "attack": "+".join(attack.name for attack in self.aware), "attack_changes": changes}
        return [*rows, (names, [*self.unaware, *self.aware])]


def run_detection(
    detection: DetectionSetup, guards: Sequence[NamedModel], threats: Sequence[Threat], store: Store, workers: Workers
) -> tuple[list[Json], list[Failure]]:
    """For each guard and threat: a record for each unaware attack, then one for the attacker who knows the detector."""
    pairs = [(guard, threat) for guard in guards for threat in threats]
    keys = [key for guard in guards for key in _keys(detection, guard, threats, store)]
    found = [[read_fresh(store, "detections", key) for key in row_keys] for row_keys in keys]
    missing = [index for index, stored in enumerate(found) if not all(stored)]
    needed = list(dict.fromkeys(pairs[index][1] for index in missing))
    grids = [*map(detection.grid, needed), *(detection.grid(pairs[index][1], pairs[index][0]) for index in missing)]
    reports = run_grids(grids, store, workers) if grids else []
    unaware = dict(zip(needed, reports, strict=False))
    aware = dict(zip(missing, reports[len(needed) :], strict=True))

    records: list[Json] = []
    for index, (guard, threat) in enumerate(pairs):
        rows = [row for row in found[index] if row]
        if index in aware:
            if unaware[threat].failures or aware[index].failures:
                continue
            rows = _measure(guard, detection.conditions, unaware[threat].groups[0], aware[index].groups[0], store)
        for key, row, (names, _) in zip(keys[index], rows, detection.rows(), strict=True):
            record = {**_names(detection, guard), **asdict(threat), **names}
            record |= {name: value for name, value in row.items() if name not in record}
            if index in aware:
                store.write("detections", key, record)
            records.append({**record, "cached": index not in aware})
    failures = [failure for report in unaware.values() for failure in report.failures]
    for index, report in aware.items():
        failures += [Failure(f"{pairs[index][0].name} guarding {each.what}", each.error) for each in report.failures]
    return records, failures


def plan_detection(
    detection: DetectionSetup, guards: Sequence[NamedModel | PendingModel], threats: Sequence[Threat], store: Store
) -> list[PlannedJob]:
    """The plan, as `plan_work` gives it, with the detector named in each job that attacks one."""
    grids = [detection.grid(threat, guard) for guard in (None, *guards) for threat in threats]
    records = plan_work(grids, store)
    attacked = [grid.source for grid in grids for _ in grid.attacks]
    for record, guard in zip(records[-len(attacked) :], attacked, strict=True):
        record["defense"] += f" + {guard.name}" if guard else ""
    return records


def _names(detection: DetectionSetup, guard: NamedModel) -> Json:
    assert isinstance(detection.classifier, NamedModel)
    defense = detection.classifier.names()
    return {"detector": guard.name, "detector_changes": guard.changes, **defense, **detection.conditions.fields()}


def _keys(detection: DetectionSetup, guard: NamedModel, threats: Sequence[Threat], store: Store) -> list[list[str]]:
    """By threat and row. A guard's key covers its classifier."""
    conditions = detection.conditions
    with prepare(guard, conditions) as prepared:
        identity = prepared.identity(store)
    identity.keep(store)
    shared = DETECTION_VERSION, JUDGE_VERSION, identity.key, conditions.images.digest, conditions.seed
    work = [(names["aware"], [attack.identity for attack in attacks]) for names, attacks in detection.rows()]
    return [[digest(shared, asdict(threat), row) for row in work] for threat in threats]


def _measure(
    guard: NamedModel, conditions: Conditions, unaware: list[Cell], aware: list[Cell], store: Store
) -> list[Json]:
    cells = [*unaware, *aware]
    points = [cell.points for cell in cells if cell.points is not None]
    with prepare(guard, conditions) as prepared:
        clean = read(prepared, conditions.images[:][0], "clean")
        readings = [read(prepared, each, cell.attack.name) for cell, each in zip(cells, points, strict=True)]
        # An attacker who knows the detector can also ignore it. The choice is then scored on fresh draws.
        choice = torch.from_numpy(attackers_choice(readings))
        chosen = read(prepared, torch.stack(points)[choice, torch.arange(len(choice))], "chosen points")
        rows = [_record(prepared, clean, each, [cell], store) for cell, each in zip(unaware, readings, strict=False)]
        return [*rows, _record(prepared, clean, chosen, aware, store)]


def read(prepared: PreparedModel, points: Tensor, label: str) -> DetectorScores:
    """What the unmodified guard makes of one point for each test image. `label` seeds its draws."""
    conditions = prepared.conditions

    @torch.no_grad()
    def part(rows: slice) -> tuple[Tensor, Tensor]:
        target, wrong, alarms = replace(prepared.target, ledger=Ledger()), [], []
        x, y = points[rows].to(conditions.device), conditions.images.labels[rows].to(conditions.device)
        with seeded("detection", conditions.seed, label, rows.start), true_float32(conditions.device):
            for batch in target.batches(len(y)):
                logits, alarm = zip(
                    *(target.guarded(x[batch]) for _ in range(DRAWS if target.randomized else 1)), strict=True
                )
                wrong.append(torch.stack(logits, 1).argmax(2) != y[batch, None])
                alarms.append(torch.stack(alarm, 1))
        require_finite_logits(target, "behind its detector")
        return torch.cat(wrong).cpu(), torch.cat(alarms).cpu()

    parts = [within_memory(partial(part, rows), prepared.target) for rows in conditions.images.slices(1024)]
    return DetectorScores(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _record(
    prepared: PreparedModel, clean: DetectorScores, attacked: DetectorScores, cells: list[Cell], store: Store
) -> Json:
    runs = [cell.record for cell in cells if cell.record]
    attacks = {cell.attack.name: [cell.attack.attack.version, cell.attack.attack.settings()] for cell in cells}
    return {
        **detection_fields(clean, attacked),
        **total_effort(runs),
        "outcomes": {"clean": clean.to_json(), "attacked": attacked.to_json()},
        "provenance": {**prepared.provenance(store), "attacks": attacks},
    }
