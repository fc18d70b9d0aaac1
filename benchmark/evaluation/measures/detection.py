"""How well a detector spots attacks that ignore it, and attacks that know it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.core.threat import Threat
from rvbench.data.images import Images, TensorImages
from rvbench.evaluation.engine.measurement import JUDGE_VERSION, Measurement
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.judge import require_finite_logits
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.measures.attack import Cell, NamedAttack
from rvbench.evaluation.shards import Shard, ShardResult, part_of
from rvbench.records.detection import DetectorScores, attackers_choice, detection_fields
from rvbench.records.schema import Json
from rvbench.records.summaries import total_effort

DETECTION_VERSION = 1  # raise it when the readings, the choice between points or the figures change

DRAWS = 8  # of a randomised detector or classifier, for each point


@dataclass(frozen=True, kw_only=True)
class Readings(Shard):
    """What the unmodified guard makes of the clean images, and of the attacker's points."""

    reused = ("target",)

    target: Target
    candidates: list[tuple[str, Images]]  # the points of each attack
    chooses: bool

    def compute(self, ledger: Ledger) -> ShardResult:
        clean = self.read(self.images[:][0], "clean")
        points = [images[:][0] for _, images in self.candidates]
        attacked, *_ = readings = [self.read(x, name) for x, (name, _) in zip(points, self.candidates, strict=True)]
        if self.chooses:  # the choice is scored on fresh draws
            choice = torch.from_numpy(attackers_choice(readings))
            attacked = self.read(torch.stack(points)[choice, torch.arange(len(choice))], "chosen points")
        return ShardResult({"values": [clean.to_json(), attacked.to_json()]})

    @torch.no_grad()
    def read(self, points: Tensor, label: str) -> DetectorScores:
        """`label` seeds the draws."""
        target, wrong, alarms = replace(self.target, ledger=Ledger()), [], []
        x, y, draws = points.to(self.device), self.images.labels.to(self.device), DRAWS if target.randomized else 1
        with seeded("detection", self.seed, label, self.start), true_float32(self.device):
            for batch in target.batches(len(y)):
                logits, alarm = zip(*(target.guarded(x[batch]) for _ in range(draws)), strict=True)
                wrong.append(torch.stack(logits, 1).argmax(2) != y[batch, None])
                alarms.append(torch.stack(alarm, 1))
        require_finite_logits(target, "behind its detector")
        return DetectorScores(torch.cat(wrong).cpu().numpy(), torch.cat(alarms).cpu().numpy())


@dataclass(eq=False)
class Detection(Measurement):
    """A guard against one attack that ignores it or, given `aware` cells, against an attacker who may use them all."""

    job = "detect"

    guard: Subject
    unaware: Sequence[Cell]
    aware: Sequence[Cell] = ()

    def __post_init__(self) -> None:
        self.kind, self.shard_size, self.subjects = "detections", 1024, [self.guard]

    def __str__(self) -> str:
        return f"{self.model_label}, {self._attack_names()['attack']}, {self.unaware[0].threat}"

    def inputs(self) -> Sequence[Cell]:
        return [*self.unaware, *self.aware]

    def key_parts(self, models: list[str]) -> Sequence[Any]:
        """A guard's key covers its classifier."""
        shared = DETECTION_VERSION, JUDGE_VERSION, models[0], self.conditions.images.digest, self.conditions.seed
        work = bool(self.aware), [cell.attack.identity for cell in self.inputs()]
        return shared, asdict(self.unaware[0].threat), work

    def names(self) -> Json:
        guard, under = self.guard.model, self.conditions.fields()
        assert guard.base
        detector = {"detector": guard.named.name, "detector_changes": guard.named.changes}
        return detector | guard.base.named.names() | under | asdict(self.unaware[0].threat) | self._attack_names()

    def shard(self, index: int) -> Shard:
        under, rows = self.conditions, self.slices[index]
        points = [(cell.attack.name, cell.points) for cell in self.inputs() if cell.points is not None]
        candidates = [(name, part_of(TensorImages(x, under.images.labels), rows)) for name, x in points]
        return Readings(**self.part(index), target=self.guard.target, candidates=candidates, chooses=bool(self.aware))

    def passes(self, index: int) -> int:
        return self.count(index) * (len(self.inputs()) + 1) * (DRAWS if self.guard.target.randomized else 1)

    def join(self, results: list[ShardResult]) -> Json:
        clean, attacked = map(_joined, zip(*(result.record["values"] for result in results), strict=True))
        return {
            **detection_fields(clean, attacked),
            **total_effort([cell.record for cell in self.aware or self.unaware]),
            "outcomes": {"clean": clean.to_json(), "attacked": attacked.to_json()},
        }

    def provenance(self) -> Json:
        attacks = {cell.attack.name: cell.attack.attack for cell in self.aware or self.unaware}
        return super().provenance() | {"attacks": {name: [a.version, a.settings()] for name, a in attacks.items()}}

    def _attack_names(self) -> Json:
        if not self.aware:
            return {"aware": False, **self.unaware[0].attack.names()}
        attacks = [cell.attack for cell in self.aware]
        changes = {f"{attack.name}.{name}": value for attack in attacks for name, value in attack.changes.items()}
        return {"aware": True, "attack": "+".join(attack.name for attack in attacks), "attack_changes": changes}


def _joined(parts: Sequence[Json]) -> DetectorScores:
    wrong, alarm = (np.concatenate([part[name] for part in parts]) for name in ("wrong", "alarm"))
    return DetectorScores(wrong.astype(bool), alarm.astype(np.float32))


def unaware_cells(classifier: Subject, attacks: Sequence[NamedAttack], threat: Threat, label: str = "") -> list[Cell]:
    """None starts from a smaller radius, whose points would be harder to detect."""
    return [Cell(classifier, attack, threat, kept=Keep.ALL, label=label) for attack in attacks]


def detections(guard: Subject, unaware: Sequence[Cell], aware: Sequence[NamedAttack], label: str) -> list[Detection]:
    """One for each unaware attack, and then one for the attacker who knows the detector.

    That attacker's points are scored on the bare classifier too, so that all start from the same images, false alarms
    included.
    """
    classifier, threat = unaware[0].subject, unaware[0].threat
    knowing = [Cell(classifier, attack, threat, source=guard, kept=Keep.ALL, label=label) for attack in aware]
    rows = [Detection(guard, [cell], label=label) for cell in unaware]
    return [*rows, Detection(guard, unaware, knowing, label=label)]
