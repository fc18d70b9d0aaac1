"""Gradient runs on (image, target class) pairs, spent on the pairs that are nearest to success."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rvbench.attacks.ascent import search
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.views import ANY_CLASS, View, lead
from rvbench.attacks.losses import rivals
from rvbench.core.norms import NORMS

Start = Callable[[Tensor], Tensor]  # from indices of images to their starting points


class Pairs:
    """The search through one view. A pair's lead is its target's score minus the label's.

    Tensors have the shape (images, targets), and a pair is named by its index in the flattened tensor.
    """

    def __init__(self, state: SearchState, view: View) -> None:
        self.state, self.view = state, view
        with torch.no_grad():
            same = not view.description
            parts = (
                []
                if same
                else [view.forward(state.x[part], 1).scores.mean(0) for part in state.target.batches(len(state))]
            )
            scores = state.clean_logits if same else torch.cat(parts)
        self.wanted = rivals(scores, state.y, 9 if scores.shape[1] <= 10 else 13)
        if scores.shape[1] - 1 > self.wanted.shape[1]:  # one more run follows whichever class leads on its way
            self.wanted = torch.cat([self.wanted, torch.full_like(self.wanted[:, :1], ANY_CLASS)], 1)
        self.clean = torch.stack([lead(scores, state.y, column) for column in self.wanted.T], 1).float()
        self.best = torch.full_like(self.clean, -torch.inf)
        self.runs = torch.zeros_like(self.wanted)
        self.misranked = 0  # images that were broken although their pairs were ranked among the farthest tried

    def remaining(self) -> Tensor:
        """The lead that is left to gain, divided by the lead gained so far. A low value means that success is near."""
        progress = (self.best - self.clean).clamp_min(1e-6 * self.state.unit)
        return (-self.best).clamp_min(0).div(progress).nan_to_num(posinf=1e30, nan=1e30)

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
        self, pairs: Tensor, start: Start, step_sizes: Sequence[float], *, view: View | None = None, **tuning: float
    ) -> Tensor:
        """Search from `start`; returns the best lead that this run reached for each pair (NaN if it was not needed)."""
        state, view, width = self.state, view or self.view, self.wanted.shape[1]
        reached = torch.full((self.wanted.numel(),), torch.nan, device=pairs.device)
        waiting = pairs
        while len(waiting := waiting[state.is_active[waiting // width]]):
            size = next(state.target.batches(len(waiting))).stop
            batch, waiting = waiting[:size], waiting[size:]
            images = batch // width
            objective = view.objective(state.y[images], self.wanted.flatten()[batch], state.unit)
            ball = state.threat.around(state.x[images], exact=True)
            found = search(
                objective, ball, start(images), step_sizes, stop_above=state.stop_above + view.error, **tuning
            )
            state.offer(images, found.point, found.margin, view)
            reached[batch] = found.best_loss
            self.best.view(-1)[batch] = torch.fmax(self.best.view(-1)[batch], found.best_loss)
            self.runs.view(-1)[batch] += 1
        return reached[pairs]

    def from_clean(self, images: Tensor) -> Tensor:
        return self.state.x[images]

    def from_best(self, images: Tensor) -> Tensor:
        return self.state.points[images]

    def from_random(self, images: Tensor) -> Tensor:
        return self.state.threat.random_point(self.state.x[images])

    def from_corner(self, images: Tensor) -> Tensor:
        x, threat = self.state.x[images], self.state.threat
        return NORMS[threat.norm].corner(x, torch.randn_like(x), threat.eps)
