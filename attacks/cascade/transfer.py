"""Runs that start from the perturbations of other images.

Some models have weak spots that many images share, but that the gradient at the clean image does not point to. A random
start rarely finds one. Once one image has, a single forward pass tells whether it works on another.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rvbench.attacks.gradients.views import View
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_SOURCES = 24
_MOST_ROUNDS = 24


class State(Protocol):
    target: Target
    x: Tensor
    y: Tensor
    threat: Threat
    unit: float
    points: Tensor

    def unbroken(self) -> Tensor:
        """The indices of the images that the model still gets right."""

    def gains(self) -> Tensor:
        """How far each image's best point has raised its margin."""


class Transfer(NamedTuple):
    """`search` is given images, the column of `wanted` that each aims at, and their starts. It says how many broke."""

    state: State
    view: View
    wanted: Tensor
    search: Callable[[Tensor, Tensor, Tensor], int]

    def to_sample(self, images: Tensor) -> None:
        """Try `images`, and go on to all if that breaks one."""
        gains = self.state.gains()
        if self._run_from_best_source(images, gains.topk(min(16, len(gains))).indices):
            self.to_all()

    def to_all(self, patience: int = 2) -> int:
        """Take ever more images as sources, the most harmed first, until `patience` rounds in a row break none.

        Returns how many were broken.
        """
        total, idle = 0, 0
        used = self.state.x.new_zeros(len(self.state.x))  # each image's gain when it last was a source
        for _ in range(_MOST_ROUNDS):
            gains = self.state.gains().to(used)
            ranked = gains.argsort(descending=True, stable=True)
            sources = ranked[gains[ranked] > 1.1 * used[ranked]][:_SOURCES]
            used[sources] = gains[sources]
            broken = self._run_from_best_source(self.state.unbroken(), sources)
            total, idle = total + broken, 0 if broken else idle + 1
            if idle == patience:
                break
        return total

    def _run_from_best_source(self, images: Tensor, sources: Tensor) -> int:
        if not len(images) or not len(sources):
            return 0
        x, width = self.state.x, self.wanted.shape[1]
        changes = self.state.points[sources] - x[sources]
        leads = self._leads(images, changes).masked_fill((images[:, None] == sources)[..., None], -torch.inf)
        best = leads.flatten(1).argmax(1)
        starts = self.state.threat.project(x[images] + changes[best // width], around=x[images])
        return self.search(images, best % width, starts)

    @torch.no_grad()
    def _leads(self, images: Tensor, changes: Tensor) -> Tensor:
        """The lead of each target of `images` under each of `changes`, with the shape (images, changes, targets)."""
        state, parts = self.state, []
        rows, columns = torch.cartesian_prod(images, torch.arange(len(changes), device=images.device)).T
        for part in state.target.batches(len(rows)):
            x, y, wanted = state.x[rows[part]], state.y[rows[part]], self.wanted[rows[part]]
            outputs = self.view.forward(state.threat.project(x + changes[columns[part]], around=x), 1)
            parts.append(torch.stack([self.view.loss(outputs, y, each, state.unit) for each in wanted.T], 1))
        return torch.cat(parts).float().nan_to_num(-torch.inf).unflatten(0, (len(images), len(changes)))


def warn_if_transfer_paid(target: Target, broken: int, left: int) -> None:
    """A model with weak spots that gradients do not find may well have more of them."""
    if left and broken >= max(3, 0.03 * (broken + left)):
        target.warn(
            "weak_search",
            "Images that withstood their own search were broken from the perturbations of other images. The model has "
            "weak spots that gradients rarely find, so this figure may still be too high. Report the worst case of "
            "autoattack and of cascade with effort=thorough.",
        )
