"""The unit of work: a fixed slice of images, with a seed of its own. Any worker can run one."""

import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from rvbench.attacks.base import Attack
from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.attacks.gradients.tensor_cores import on_tensor_cores
from rvbench.attacks.queries import Oracle, search_within_budget
from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import UserError
from rvbench.core.precision import true_float32
from rvbench.core.progress import say
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.core.threat import Threat
from rvbench.data.images import Images
from rvbench.evaluation.adaptation import unchanged_weights
from rvbench.evaluation.eight_bit import onto_grid, reachable, report_radius
from rvbench.evaluation.judge import check_proposal, judge, require_finite_logits
from rvbench.evaluation.kept_points import Harmed, Keep, most_harmed
from rvbench.evaluation.targeted import two_class_problems
from rvbench.records.outcomes import Outcomes, concatenate
from rvbench.records.schema import Json
from rvbench.records.summaries import remark

Result = TypeVar("Result")
CLEAN_SLICE = 1024
JOINT_ROUNDS = 4


@dataclass(frozen=True, kw_only=True)
class Shard:
    reused: ClassVar[tuple[str, ...]] = ()  # the fields with its models, which a worker keeps for later shards

    images: Images
    device: torch.device
    seed: int
    start: int  # the place of its first image among all

    @property
    def targets(self) -> list[Target]:
        return [target for name in self.reused if (target := getattr(self, name))]

    def compute(self, ledger: Ledger) -> "ShardResult":
        """Passes that count as the cost of the figure go into `ledger`."""
        raise NotImplementedError

    def __call__(self, on_pass: Callable[[int], object]) -> "ShardResult":
        def once() -> ShardResult:
            for target in self.targets:
                target.forget_choices()
            started, ledger = time.perf_counter(), Ledger(on_pass=on_pass)
            result = self.compute(ledger)
            result.record.update(
                forward_passes=ledger.forward,
                backward_passes=ledger.backward,
                seconds=time.perf_counter() - started,
                hardware=hardware(self.device),
                warnings=list(map(remark, ledger.warnings.values())),
                notes=list(map(remark, ledger.notes)),
            )
            return result

        return within_memory(once, *self.targets)

    def on_device(self) -> tuple[Tensor, Tensor]:
        x, y = self.images[:]
        return x.to(self.device), y.to(self.device)


@dataclass(frozen=True, kw_only=True)
class AttackShard(Shard):
    reused = ("target", "source")

    target: Target
    source: Target | None  # the model that points are crafted on, if it is another
    attack_name: str
    attack: Attack
    threat: Threat
    before: Outcomes  # of the clean images, or of the points found at a smaller radius
    keep: Keep
    wanted: Tensor | None = None  # under a targeted goal, the class for each image
    eight_bit: bool = False
    queries: int | None = None

    def compute(self, ledger: Ledger) -> "ShardResult":
        return _attack_and_judge(self, ledger)


@dataclass(frozen=True)
class ShardResult:
    record: Json
    points: Tensor | None = None
    rows: list[int] | None = None  # those of the points, if they are not all of the record's new rows

    def harmed(self, before: Outcomes, first_row: int = 0) -> list[Harmed]:
        if self.points is None:
            return []
        changes = Outcomes.from_json(self.record["outcomes"]).per_sample - before.per_sample
        pairs = zip(self.record["new_rows"] if self.rows is None else self.rows, self.points, strict=True)
        return most_harmed(Harmed(float(changes[row]), first_row + row, point) for row, point in pairs)


def part_of(images: Images, rows: slice) -> Images:
    return images.subset(torch.arange(rows.start, rows.stop))


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{device.type} {platform.machine()} {name}"


def within_memory(work: Callable[[], Result], *targets: Target) -> Result:
    """Run `work`, halving the targets' batch size for as long as it runs out of memory."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if targets[0].batch_size == 1:
                raise UserError("Out of memory with a single image. Use smaller images or another --device.") from None
            if any(target.company is not None for target in targets):
                raise UserError(
                    "Out of memory, and smaller batches would change this model's answers. Use another --device, or "
                    "give the --batch-size for which the figure is to hold."
                ) from None
        for target in targets:
            target.batch_size = max(1, target.batch_size // 2)
        torch.cuda.empty_cache()
        say(f"Out of memory; going on with batches of {targets[0].batch_size}.")


def propose(name: str, attack: Attack, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """The attack's checked points for all of `x`."""
    if not threat.eps or not len(x):
        return x

    def search(target: Target, x: Tensor, y: Tensor) -> Tensor:
        parts = [slice(None)] if attack.pooled else target.batches(len(x), getattr(attack, "draws", 1))
        with torch.enable_grad(), gradient_errors(ignored=target.gradient_fails), unchanged_weights(target):
            # Copies, so that an attack which writes to its arguments cannot move the centre of its own ball.
            proposals = [(attack(target, x[rows].clone(), y[rows].clone(), threat), x[rows]) for rows in parts]
        require_finite_logits(target, f"at a point that {name} tried")
        return torch.cat([check_proposal(name, points, clean, threat) for points, clean in proposals])

    return on_tensor_cores(search, target, x, y, threat, confirm=not attack.allows_for_rounding)


def clean_outcomes(
    target: Target, images: Images, device: torch.device, seed: int, wanted: Tensor | None = None
) -> Outcomes:
    """Given the `wanted` classes, the outcomes of an attack that changes nothing."""

    def score(rows: slice) -> Outcomes:
        (x, y), goal = images[rows], None if wanted is None else wanted[rows].to(device)
        with seeded("clean", seed, rows.start):
            return judge(replace(target, ledger=Ledger()), x.to(device), y.to(device), clean=goal is None, wanted=goal)

    return concatenate([within_memory(partial(score, rows), target) for rows in images.slices(CLEAN_SLICE)])


def _judges_draws(shard: Shard) -> AbstractContextManager[None]:
    """The same for all attacks, so that a randomised model's draws are shared between them."""
    return seeded("judge", shard.seed, shard.start)


def _points(shard: AttackShard, target: Target, x: Tensor, y: Tensor, wanted: Tensor | None) -> Tensor:
    name, threat = shard.attack_name, shard.threat
    if shard.attack.knows_goals:
        target = replace(target, targeted=wanted is not None, eight_bit=shard.eight_bit)
        y = y if wanted is None else wanted
    elif wanted is not None:
        points = x.clone()
        for rows, shown, labels in two_class_problems(target, wanted):
            points[rows] = _points(shard, shown, x[rows], labels, None)
        return points
    if not shard.eight_bit or not len(x):
        return propose(name, shard.attack, target, x, y, threat)
    report_radius(target, threat)
    points = propose(name, shard.attack, target, x, y, reachable(threat))
    return points if target.eight_bit else check_proposal(name, onto_grid(target, points, x, y, threat), x, threat)


def _within_budget(shard: AttackShard, target: Target, x: Tensor, y: Tensor) -> tuple[Tensor, list[int]]:
    """The points, and the queries that each image took."""
    points, spent = x.clone(), list[int]()
    with true_float32(x.device), unchanged_weights(target):
        for rows in target.batches(len(x)):
            oracle = Oracle(target, x[rows].clone(), y[rows].clone(), shard.threat, shard.queries or 0)
            search_within_budget(shard.attack_name, shard.attack, oracle)
            points[rows], spent = oracle.points, [*spent, *oracle.spent.tolist()]
    require_finite_logits(target, f"at a point that {shard.attack_name} tried")
    return check_proposal(shard.attack_name, points, x, shard.threat), spent


def _in_their_batches(shard: AttackShard, target: Target, standing: Tensor) -> tuple[Tensor, Outcomes]:
    """Points and outcomes for a model that uses a batch's statistics. Each point is judged in its image's place.

    The points shift the statistics, which can undo them, so those that fail are searched for again among the others.
    """
    x, y = shard.on_device()
    wanted = None if shard.wanted is None else shard.wanted.to(shard.device)
    points, judged = x.clone(), replace(shard.target, ledger=Ledger())

    def outcomes(batch: Tensor, rows: slice) -> Outcomes:
        return judge(judged, batch, y[rows], clean=False, wanted=None if wanted is None else wanted[rows])

    for rows in judged.batches(len(x)):
        attacked = torch.isin(torch.arange(len(x)), standing)[rows].to(x.device)
        left, trial, fewest = attacked, x[rows].clone(), torch.inf
        for _ in range(1 if shard.source else JOINT_ROUNDS):
            among = target if shard.source else replace(target, company=torch.cat([trial[left], trial[~left]]))
            goal = None if wanted is None else wanted[rows][left]
            trial[left] = _points(shard, among, x[rows][left], y[rows][left], goal)
            withstood = torch.from_numpy(outcomes(trial, rows).selection).to(x.device) * attacked
            if (count := int(withstood.sum())) < fewest:
                points[rows], fewest = trial, count
            if not (left := withstood > 0).any():
                break
    with _judges_draws(shard):
        return points[standing], outcomes(points, slice(None))[standing.numpy()]


def _attack_and_judge(shard: AttackShard, ledger: Ledger) -> ShardResult:
    standing = np.flatnonzero(shard.before.selection * (shard.threat.eps > 0))
    x, y = (tensor.to(shard.device) for tensor in shard.images[torch.from_numpy(standing)])
    wanted = None if shard.wanted is None else shard.wanted[torch.from_numpy(standing)].to(shard.device)
    spent = np.zeros(len(shard.before), int)
    with seeded("attack", shard.seed, shard.attack_name, asdict(shard.threat), shard.start):
        attacked = replace(shard.source or shard.target, ledger=ledger, pool=len(shard.images))
        if shard.target.company is None:
            if shard.queries and len(x):
                points, spent[standing] = _within_budget(shard, attacked, x, y)
            else:
                points = _points(shard, attacked, x, y, wanted)
            with _judges_draws(shard):
                found = judge(replace(shard.target, ledger=Ledger()), points, y, clean=False, wanted=wanted)
        else:
            points, found = _in_their_batches(shard, attacked, torch.from_numpy(standing))
    better = found.selection <= shard.before.selection[standing]
    outcomes = shard.before.replaced(standing[better], found[better])
    record = {"outcomes": outcomes.to_json(), "new_rows": standing[better].tolist()}
    if shard.queries:
        record["queries_used"] = [
            None if held else int(count) for held, count in zip(outcomes.score, spent, strict=True)
        ]
    result = ShardResult(record, points.cpu()[torch.from_numpy(better)] if shard.keep else None)
    if shard.keep is Keep.EXAMPLES and (few := result.harmed(shard.before)):
        return ShardResult(record, torch.stack([each.point for each in few]), [each.row for each in few])
    return result
