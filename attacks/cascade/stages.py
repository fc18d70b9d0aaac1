"""Ever longer gradient runs on ever fewer pairs."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.ascent import cosine_steps
from rvbench.attacks.cascade.pairs import Pairs, Runs
from rvbench.attacks.gradients.softening import softening
from rvbench.core.devices import attempt
from rvbench.core.norms import NORMS


class Stage(NamedTuple):
    share: float  # the most pairs, for each image that survived the first steps
    most: int  # the most pairs, where that is more
    least: int  # so many pairs run even if they seem out of reach, in case that judgement is wrong
    step_sizes: list[float]
    softness: tuple[float, float]
    repeated: float = 0.0  # the share of its pairs that also run from a second start


class Finding(NamedTuple):
    """What a stage has shown, as shares of the lead gained."""

    reach: float  # how much longer runs may still add
    disagreement: float  # how far two runs of one pair differ


_FIRST_REACH = 2.0
_LONGER_STEPS = [2.0, 1.0, 0.6, 0.3, 0.15]
_STAGES = (
    Stage(2.5, 64, 24, [1.0, 0.6, 0.4, 0.2], (0.5, 0.15)),
    Stage(0.8, 48, 12, cosine_steps(10, 1.0, 0.03), (0.5, 0.03)),
    Stage(0.2, 24, 8, cosine_steps(24, 1.5, 0.02), (0.8, 0.01), repeated=0.6),
)


def run_stages(pairs: Pairs, images: Tensor) -> float:
    """Returns how far the long runs of one pair disagree."""
    pairs.run(
        [Runs(pairs.columns(images, 0, 1), pairs.from_clean)], [1.0, 0.5, 0.25], view=pairs.quick, softness=(0.5, 0.2)
    )
    images = images[pairs.state.is_active[images]]
    for part in pairs.state.target.batches(len(images)):
        # Another view's backward may not bear being run twice.
        if not (pairs.view.rebuild and attempt(partial(_step_from_one_pass, pairs, images[part]))):
            pairs.run(
                [Runs(pairs.columns(images[part], 1), pairs.from_clean)], [1.0], view=pairs.quick, softness=(0.5, 0.5)
            )
    survivors, finding = int(pairs.state.is_active[images].sum()), Finding(_FIRST_REACH, 0.0)
    if not NORMS[pairs.state.threat.norm].is_box and _first_steps_understate(pairs):
        _run_every_pair(pairs, images)
        finding = Finding(math.inf, 0.0)
    for stage in _STAGES:
        active = len(pairs.state.active())
        finding = _run_stage(pairs, stage, max(stage.most, math.ceil(stage.share * survivors)), finding.reach)
    pairs.broken_late += active - len(pairs.state.active())
    return finding.disagreement


def _first_steps_understate(pairs: Pairs) -> bool:
    """Whether a few more steps double the gain of any pair in a sample from the whole ranking.

    In L2 they can put the whole radius into one patch, which can sway a transformer that one step hardly moves.
    """
    ranked = pairs.nearest(pairs.wanted.numel())
    sample = ranked[:: max(1, len(ranked) // 48)]
    before, progress = pairs.best.flatten()[sample], pairs.progress().flatten()[sample]
    leads = pairs.run([Runs(sample, pairs.from_random)], _LONGER_STEPS, view=pairs.quick, softness=(0.5, 0.15)).lead
    return bool((leads - before > progress).any())


def _run_every_pair(pairs: Pairs, images: Tensor) -> None:
    """A short run on all pairs finds the model's weak spots, and transfer tries them on every image.

    Where the spots are not shared, each image's three nearest pairs get a long run instead.
    """
    state, active = pairs.state, len(pairs.state.active())
    every = Runs(pairs.columns(images, 0), pairs.from_random)
    pairs.run([every], _LONGER_STEPS, view=pairs.quick, softness=(0.5, 0.15))
    if pairs.transfer().to_all() or len(state.active()) >= 0.98 * active:
        return
    nearest = pairs.best[images].topk(min(3, pairs.best.shape[1])).indices + images[:, None] * pairs.best.shape[1]
    active = len(state.active())
    pairs.run([Runs(nearest.T.flatten(), pairs.from_corner)], cosine_steps(20, 2.0, 0.1), view=pairs.quick)
    if len(state.active()) < 0.99 * active:
        state.target.warn(
            "weak_search",
            "Images that seemed safe were broken by longer runs from other starts, so this figure may be a few points "
            "too high. Report the worst case of autoattack and of cascade with effort=thorough.",
        )


def _step_from_one_pass(pairs: Pairs, images: Tensor) -> bool:
    """One step towards each further target, from a shared forward pass. Only steps that may get near are scored."""
    state, view, threat = pairs.state, pairs.quick, pairs.state.threat
    x, y, chosen = state.x[images], state.y[images], pairs.columns(images, 1)
    if not len(chosen):
        return True
    ball, points, steps, gains = threat.around(x, exact=True), x.clone().requires_grad_(), [], []
    with torch.enable_grad():
        with softening(pairs.widths, 0.5):
            outputs = view.forward(points, 1)
        for wanted in pairs.wanted[images, 1:].T:
            loss = view.loss(outputs, y, wanted, state.unit).sum()
            gradient = torch.autograd.grad(loss, points, retain_graph=True)[0].nan_to_num(0.0)
            steps.append(ball.project(x.add(threat.direction(gradient), alpha=threat.eps)))
            gains.append(((steps[-1] - x) * gradient).sum((1, 2, 3)))
    del outputs, loss
    ends, expected, clean = torch.cat(steps), torch.cat(gains).float(), pairs.clean.flatten()[chosen]

    is_scored = clean + (1 + _FIRST_REACH) * expected > 0
    is_scored[: min(8, len(images))] = True
    gained = pairs.score(chosen[is_scored], ends[is_scored]) - clean[is_scored]
    rest = ~is_scored
    if (gained > 1.25 * expected[is_scored]).float().mean() > 0.1 or not expected.all():
        pairs.score(chosen[rest], ends[rest])  # the gradient understates what a step gains on this model
    else:
        pairs.enter(chosen[rest], (clean + expected)[rest])
    return True


def _run_stage(pairs: Pairs, stage: Stage, count: int, reach: float) -> Finding:
    """Run the nearest pairs. If one of the farther ones succeeds, too few were chosen, so run the next ones too."""
    width, tried = pairs.wanted.shape[1], torch.zeros_like(pairs.wanted, dtype=torch.bool).flatten()
    finding, is_long = Finding(reach, 0.0), len(stage.step_sizes) >= 10
    for turn in range(8):
        ranked = pairs.nearest(len(tried))
        chosen = ranked[~tried[ranked]][:count]
        remaining = pairs.remaining().flatten()[chosen]
        chosen = chosen[: max(int((remaining <= reach).sum()), 0 if turn else stage.least)]
        if not len(chosen):
            break
        tried[chosen] = True
        succeeded, found = _run_once(pairs, stage, chosen, repeat=not turn)
        finding = finding if turn else found

        images, is_unexpected = chosen // width, remaining[: len(chosen)] > reach
        is_far = is_unexpected | (torch.arange(len(chosen), device=chosen.device) >= count // 2)
        surprises = len(set(images[succeeded & is_far].tolist()) - set(images[succeeded & ~is_far].tolist()))
        pairs.misranked += surprises if is_long else 0
        if (succeeded & is_unexpected).any():
            reach, finding = math.inf, finding._replace(reach=math.inf)
        elif not turn and found.reach > reach and len(chosen) < count:
            reach = found.reach
        elif not surprises:
            break
    return finding


def _run_once(pairs: Pairs, stage: Stage, chosen: Tensor, *, repeat: bool) -> tuple[Tensor, Finding]:
    """Returns which pairs succeeded. A run that succeeded stopped early, so only the others tell of the landscape."""
    repeated = chosen[: max(stage.least, math.ceil(stage.repeated * len(chosen))) if repeat and stage.repeated else 0]
    before, progress = pairs.best.flatten()[chosen], pairs.progress().flatten()[chosen]
    groups = Runs(chosen, pairs.from_random if stage.repeated else pairs.from_blocks), Runs(repeated, pairs.from_blocks)
    leads, succeeded = pairs.run(
        groups,
        stage.step_sizes,
        view=pairs.quick,
        softness=stage.softness,
        momentum=0.25 if stage.repeated and not pairs.widths else 0.0,
    )
    count, again = len(chosen), len(repeated)
    is_active = pairs.state.is_active[chosen // pairs.wanted.shape[1]]
    changes = ((leads[:count] - before).abs() / progress)[is_active]
    gaps = (leads[count:] - torch.fmax(before, leads[:count])[:again]).abs() / pairs.progress().flatten()[repeated]
    succeeded[:again] |= succeeded[count:].clone()
    reach = 0.05 + 2.5 * _quantile(changes, 0.9) if len(changes) else math.inf
    return succeeded[:count], Finding(reach, _quantile(gaps[is_active[:again]], 0.8))


def _quantile(values: Tensor, share: float) -> float:
    return values.nan_to_num(0.0).quantile(share).item() if len(values) else 0.0
