"""Gradient runs on (image, target class) pairs, spent on the pairs that are nearest to success."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.attacks.ascent import LossAndMargin, ascend, cosine_steps, geometric_steps, search
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.transfer import Transfer
from rvbench.attacks.cascade.windows import stripes
from rvbench.attacks.gradients.softening import softened
from rvbench.attacks.gradients.views import ANY_CLASS, Outputs, View, success_margin
from rvbench.attacks.losses import rivals
from rvbench.core.norms import NORMS

Start = Callable[[Tensor], Tensor]  # from indices of images to their starting points


class Runs(NamedTuple):
    """Pairs that start in the same way."""

    pairs: Tensor
    start: Start


class Reached(NamedTuple):
    """The best lead of each run, which is NaN if the run was not needed, and whether it broke its image."""

    lead: Tensor
    succeeded: Tensor


class Pairs:
    """The search through one view. A pair's lead is its target's score minus the label's.

    Tensors have the shape (images, targets), and a pair is named by its index in the flattened tensor.
    """

    def __init__(self, state: SearchState, view: View, quick: View | None = None, widths: Sequence[float] = ()) -> None:
        self.widths = widths  # over which its activations can be softened
        self.state, self.view, self.quick = state, view, quick or view  # `quick` may be less precise
        outputs = Outputs(state.clean_logits[None], state.clean_logits[None])
        if view.description:
            with torch.no_grad():
                parts = [view.forward(state.x[part], 1).scores for part in state.target.batches(len(state))]
            outputs = outputs._replace(scores=torch.cat([part[: min(map(len, parts))] for part in parts], 1))
        scores = outputs.scores.mean(0)
        self.wanted = rivals(scores, state.y, 9 if scores.shape[1] <= 10 else 13)
        # One more run follows whichever class leads on its way. A vote can also be lost to several classes at once.
        if scores.shape[1] - 1 > self.wanted.shape[1] or (len(outputs.scores) > 1 and scores.shape[1] > 2):
            self.wanted = torch.cat([self.wanted, torch.full_like(self.wanted[:, :1], ANY_CLASS)], 1)
        self.clean = torch.stack([view.loss(outputs, state.y, each, state.unit) for each in self.wanted.T], 1).float()
        self.best = torch.full_like(self.clean, -torch.inf)
        self.runs = torch.zeros_like(self.wanted)
        self.misranked = 0  # images that were broken although their pairs were ranked among the farthest tried
        self.broken_late = 0  # images that only the last stage broke

    def remaining(self) -> Tensor:
        """The lead that is left to gain, divided by the lead gained so far. A low value means that success is near."""
        return (-self.best / self.progress()).nan_to_num(posinf=1e30, nan=1e30)

    def progress(self) -> Tensor:
        return (self.best - self.clean).clamp_min(1e-6 * self.state.unit)

    def nearest(self, count: int, within: float = torch.inf, run_penalty: float = 0.0) -> Tensor:
        """The tried pairs of active images that are nearest to success. Each past run adds `run_penalty`."""
        remaining = self.remaining()
        near = (self.state.is_active[:, None] & (self.runs > 0) & (remaining <= within)).flatten().nonzero().flatten()
        return near[(remaining + run_penalty * self.runs).flatten()[near].argsort(stable=True)[:count]]

    def columns(self, images: Tensor, first: int, last: int | None = None) -> Tensor:
        """The pairs of `images` with their targets of rank `first` up to `last`, the likeliest targets first."""
        width = self.wanted.shape[1]
        return (images * width + torch.arange(width, device=images.device)[first:last, None]).flatten()

    def run(
        self,
        groups: Sequence[Runs],
        step_sizes: Sequence[float],
        *,
        view: View | None = None,
        softness: tuple[float, float] | None = None,
        **tuning: Any,
    ) -> Reached:
        """Search on all groups in shared batches. The result has one row for each of their pairs, in order.

        `softness` has the shares of the activations' widths in the first and the last step.
        """
        shares = geometric_steps(len(step_sizes), *softness) if softness else []
        state, view, width = self.state, view or self.view, self.wanted.shape[1]
        pairs = torch.cat([group.pairs for group in groups])
        kinds = torch.cat([torch.full_like(group.pairs, kind) for kind, group in enumerate(groups)])
        reached = Reached(torch.full_like(pairs, torch.nan, dtype=torch.float32), torch.zeros_like(pairs).bool())
        waiting = torch.arange(len(pairs), device=pairs.device)
        while len(waiting := waiting[state.is_active[pairs[waiting] // width]]):
            size = next(state.target.batches(len(waiting))).stop
            rows, waiting = waiting[:size], waiting[size:]
            batch, images = pairs[rows], pairs[rows] // width
            parts = images.split(kinds[rows].bincount(minlength=len(groups)).tolist())
            start = torch.cat([group.start(part) for group, part in zip(groups, parts, strict=True) if len(part)])
            objective = view.objective(state.y[images], self.wanted.flatten()[batch], state.unit)
            found = search(
                softened(objective, self.widths, shares),
                state.threat.around(state.x[images], exact=True),
                start,
                step_sizes,
                stop_above=state.stop_above + view.error,
                drop_every=1 if start.is_cpu else 8,
                **tuning,
            )
            margins = state.checked(images, found.point, found.margin, view)
            state.offer(images, found.point, margins)
            reached.lead[rows], reached.succeeded[rows] = found.best_loss.float(), margins > state.stop_above
            self.enter(batch, found.best_loss)
        return reached

    @torch.no_grad()
    def score(self, pairs: Tensor, points: Tensor) -> Tensor:
        """Count `points` as the ends of runs, and return their leads."""
        state, leads = self.state, self.best.new_empty(len(pairs))
        for part in state.target.batches(len(pairs)):
            images, wanted = pairs[part] // self.wanted.shape[1], self.wanted.flatten()[pairs[part]]
            outputs, y = self.quick.forward(points[part], 1), state.y[images]
            margins = success_margin(outputs, y, state.unit).mean(0).float()
            state.offer(images, points[part], state.checked(images, points[part], margins, self.quick))
            leads[part] = self.quick.loss(outputs, y, wanted, state.unit)
        self.enter(pairs, leads)
        return leads

    def transfer(self, search: Callable[[Runs], object] | None = None) -> Transfer:
        """Starts from other images' perturbations. `search` makes the runs in a norm that `run` does not suit."""

        def run_from(images: Tensor, columns: Tensor, points: Tensor) -> int:
            starts, active = self.state.x.index_put((images,), points), len(self.state.active())
            runs = Runs(images * self.wanted.shape[1] + columns, lambda rows: starts[rows])
            if search:
                search(runs)
            else:
                self.run([runs], cosine_steps(10, 1.0, 0.1), view=self.quick)
            broken = active - len(self.state.active())
            self.state.broken_by_transfer += broken
            return broken

        return Transfer(self.state, self.quick, self.wanted, run_from)

    def enter(self, pairs: Tensor, leads: Tensor) -> None:
        self.best.view(-1).scatter_reduce_(0, pairs, leads.to(self.best).nan_to_num(-torch.inf), "amax")
        self.runs.view(-1).index_add_(0, pairs, torch.ones_like(pairs))

    def from_clean(self, images: Tensor) -> Tensor:
        return self.state.x[images]

    def from_best(self, images: Tensor) -> Tensor:
        return self.state.points[images]

    def from_random(self, images: Tensor) -> Tensor:
        return self.state.threat.random_point(self.state.x[images])

    def from_stripes(self, images: Tensor) -> Tensor:
        return stripes(self.state, images)

    def from_blocks(self, images: Tensor) -> Tensor:
        """A corner that is even within large blocks. Unlike noise in each pixel, it moves a network's features far."""
        x, threat = self.state.x[images], self.state.threat
        return NORMS[threat.norm].corner(x, _block_noise(x, x.shape[1]), threat.eps)

    def from_near_best(self, images: Tensor) -> Tensor:
        """The best point with some blocks drawn again, to leave a local optimum without losing all that it gained."""
        x = self.state.x[images]
        mixed = torch.where(_block_noise(x, 1) > 0.5, self.from_blocks(images), self.from_best(images))
        return self.state.threat.project(mixed, around=x)

    def from_diverse_output(self, images: Tensor) -> Tensor:
        """Two full steps that raise a random weighting of the scores (Tashiro, Song and Ermon, 2020)."""
        weights = self.state.x.new_empty(len(images), self.state.clean_logits.shape[1]).uniform_(-1, 1)

        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            total = (self.quick.forward(points, 1).scores.mean(0) * weights).sum(1)
            return LossAndMargin(total, total)

        ball = self.state.threat.around(self.state.x[images], exact=True)
        return ascend(objective, ball, self.from_random(images), [1.0, 1.0])

    def from_corner(self, images: Tensor) -> Tensor:
        x, threat = self.state.x[images], self.state.threat
        return NORMS[threat.norm].corner(x, torch.randn_like(x), threat.eps)


def _block_noise(x: Tensor, channels: int) -> Tensor:
    blocks = random.randint(3, 8)
    return functional.interpolate(x.new_empty(len(x), channels, blocks, blocks).normal_(), size=x.shape[2:])
