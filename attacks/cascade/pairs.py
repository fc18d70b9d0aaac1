"""Gradient runs on (image, target class) pairs, spent on the pairs that are nearest to falling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rvbench.attacks.ascent import search
from rvbench.attacks.cascade.board import Board
from rvbench.attacks.cascade.views import ANY_CLASS, View, lead
from rvbench.attacks.losses import rivals

Start = Callable[[Tensor], Tensor]  # from indices of images to their starting points


class Pairs:
    """The state of the search through one view. Tensors are (images, targets)."""

    def __init__(self, board: Board, view: View) -> None:
        self.board, self.view = board, view
        with torch.no_grad():
            same = not view.description
            parts = (
                []
                if same
                else [view.forward(board.x[part], 1).scores.mean(0) for part in board.target.batches(len(board))]
            )
            scores = board.clean_logits if same else torch.cat(parts)
        self.wanted = rivals(scores, board.y, 9 if scores.shape[1] <= 10 else 13)
        if scores.shape[1] - 1 > self.wanted.shape[1]:  # one more run follows whichever class leads on its way
            self.wanted = torch.cat([self.wanted, torch.full_like(self.wanted[:, :1], ANY_CLASS)], 1)
        self.clean = torch.stack([lead(scores, board.y, column) for column in self.wanted.T], 1).float()
        self.best = torch.full_like(self.clean, -torch.inf)
        self.runs = torch.zeros_like(self.wanted)
        self.surprises = 0  # images that fell although their pairs were ranked among the farthest tried

    def remaining(self) -> Tensor:
        """The lead still to gain over the progress made."""
        progress = (self.best - self.clean).clamp_min(1e-6 * self.board.unit)
        return (-self.best).clamp_min(0).div(progress).nan_to_num(posinf=1e30, nan=1e30)

    def nearest(self, count: int, within: float = torch.inf, fatigue: float = 0.0) -> Tensor:
        """Flat indices of probed, standing pairs. `fatigue` pushes back those that have had many runs."""
        remaining = self.remaining()
        near = (self.board.is_standing[:, None] & (self.runs > 0) & (remaining <= within)).flatten().nonzero().flatten()
        return near[(remaining + fatigue * self.runs).flatten()[near].argsort(stable=True)[:count]]

    def columns(self, images: Tensor, first: int, last: int | None = None) -> Tensor:
        """Flat indices of those images' targets of those ranks, the likeliest targets first."""
        width = self.wanted.shape[1]
        return (images * width + torch.arange(width, device=images.device)[first:last, None]).flatten()

    def run(
        self, pairs: Tensor, start: Start, step_sizes: Sequence[float], *, view: View | None = None, **tuning: float
    ) -> Tensor:
        """Search from `start`; returns the best lead that this run reached for each pair (NaN if it was not needed)."""
        board, view, width = self.board, view or self.view, self.wanted.shape[1]
        reached = torch.full((self.wanted.numel(),), torch.nan, device=pairs.device)
        waiting = pairs
        while len(waiting := waiting[board.is_standing[waiting // width]]):
            size = next(board.target.batches(len(waiting))).stop
            batch, waiting = waiting[:size], waiting[size:]
            images = batch // width
            objective = view.objective(board.y[images], self.wanted.flatten()[batch], board.unit)
            ball = board.threat.around(board.x[images], exact=True)
            found = search(objective, ball, start(images), step_sizes, stop_above=board.enough + view.error, **tuning)
            board.offer(images, found.point, found.margin, view)
            reached[batch] = found.best_loss
            self.best.view(-1)[batch] = torch.fmax(self.best.view(-1)[batch], found.best_loss)
            self.runs.view(-1)[batch] += 1
        return reached[pairs]

    def from_clean(self, images: Tensor) -> Tensor:
        return self.board.x[images]

    def from_best(self, images: Tensor) -> Tensor:
        return self.board.point[images]

    def from_random(self, images: Tensor) -> Tensor:
        return self.board.threat.random_point(self.board.x[images])

    def from_corner(self, images: Tensor) -> Tensor:
        x, threat = self.board.x[images], self.board.threat
        return (x + threat.eps * threat.direction(torch.randn_like(x))).clamp_(0, 1)
