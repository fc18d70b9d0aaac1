"""A view made ready for a search: in 16 bits where that pays, and with softened activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations

import torch
from torch import Tensor

from rvbench.attacks.ascent import gradient_of, without_component
from rvbench.attacks.gradients.candidates import candidate_views
from rvbench.attacks.gradients.goals import Goal
from rvbench.attacks.gradients.replay import Replayed
from rvbench.attacks.gradients.softening import activation_widths, softening
from rvbench.attacks.gradients.views import View, half_view, rank_views
from rvbench.core.graphs import cuda_graph
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_PROBE_IMAGES = 8
_CONFIDENCE = 0.02  # of the usual margin; above this, steps go to the detector


@dataclass
class Source:
    view: View
    goal: Goal
    widths: list[float] = field(default_factory=list)  # over which its activations can be softened
    replayed: Replayed | None = None

    @torch.no_grad()
    def read(self, points: Tensor, y: Tensor, wanted: Tensor, draws: int) -> tuple[Tensor, Tensor]:
        """The lead of `wanted`, and the margin."""
        outputs = self.view.forward(points, draws)
        return self.view.lead(self.goal, outputs, y, wanted), self.goal.margin(outputs, y).mean(0)

    def slope(self, points: Tensor, y: Tensor, wanted: Tensor, softness: Tensor, draws: int) -> Sequence[Tensor]:
        """The gradient of the lead, and what `read` gives. `softness` has a share of the widths for each row."""
        inputs = points, y, wanted, softness
        return self.replayed(*inputs) if self.replayed else self.computed(*inputs, draws)

    @torch.enable_grad()
    def computed(self, points: Tensor, y: Tensor, wanted: Tensor, softness: Tensor, draws: int = 1) -> Sequence[Tensor]:
        points = points.detach().requires_grad_()
        with softening(self.widths, softness):
            outputs = self.view.forward(points, draws)
        lead = self.view.lead(self.goal, outputs, y, wanted)
        with torch.no_grad():
            margin = self.goal.margin(outputs, y).mean(0)
        if self.view.kind != "orthogonal" or outputs.alarm is None:
            return gradient_of(lead, points, again=False), lead.detach(), margin
        # One loss for both goals can stall, since many alarms depend on the class that the model answers.
        fooling, quiet = self.view.lead(self.goal, outputs._replace(alarm=None), y, wanted), -outputs.alarm.mean(0)
        is_fooled = fooling > _CONFIDENCE * self.goal.unit
        followed, spared = (gradient_of(a.where(is_fooled, b), points) for a, b in permutations((quiet, fooling)))
        return without_component(followed, spared), lead.detach(), margin

    def slopes(
        self, points: Tensor, y: Tensor, wanted: Tensor, softness: float, draws: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The lead and its gradient for each column of `wanted`, from one forward pass if the view bears that."""
        points, outputs = points.detach().requires_grad_(), None
        for classes in wanted.T:
            with torch.enable_grad():
                if outputs is None or not (self.view.rebuild or self.view.kind == "estimates"):
                    with softening(self.widths, points.new_full((len(points),), softness)):
                        outputs = self.view.forward(points, draws)
                lead = self.view.lead(self.goal, outputs, y, classes)
                gradient = gradient_of(lead, points)
            yield lead.detach(), gradient


def useful_views(target: Target, real: View, goal: Goal, x: Tensor, y: Tensor, threat: Threat) -> list[View]:
    return rank_views(candidate_views(target, x, y), real, goal, x, y, threat)


def source_of(view: View, target: Target, goal: Goal, x: Tensor, y: Tensor, threat: Threat, *, softens: bool) -> Source:
    widths = activation_widths(view.objective(goal, y), x[:_PROBE_IMAGES], threat) if softens else []
    source = Source(half_view(view, target, goal, x, y, threat) or view, goal, widths)
    # A replay would repeat whatever a randomised model draws in Python.
    if x.is_cuda and view.rebuild and not target.randomized:
        source.replayed = Replayed(source.computed, target.ledger, cuda_graph)
    return source
