"""The step loop of gradient attacks in L1 and L0, where a search must choose its pixels as well as move them."""

import torch
from torch import Tensor

from rvbench.attacks.ascent import Objective, input_gradient
from rvbench.attacks.steps import Stepper
from rvbench.core.norms import NORMS
from rvbench.core.threat import Threat, per_image


def sparse_search(objective: Objective, threat: Threat, x: Tensor, start: Tensor, size: float, steps: int) -> Tensor:
    """Each row's point with the highest margin. `Stepper` says what a step is, and one of size 1 goes to a corner."""
    stepper, points = Stepper(threat.norm, x, threat.eps), start
    best, best_margin = x.clone(), start.new_full((len(x),), -torch.inf)
    for step in range(steps + 1):
        if step < steps:
            gradient, current = input_gradient(objective, points)
        else:
            with torch.no_grad():
                current = objective(points, torch.arange(len(x), device=x.device))
        best = points.where(per_image(current.margin > best_margin), best)
        best_margin = best_margin.fmax(current.margin.float())
        if step < steps and size >= 1:
            points = NORMS[threat.norm].corner(x, threat.direction(gradient), threat.eps)
        elif step < steps:
            points = stepper.step(points, gradient, x.new_full((), size))
    return best
