"""An attack for a training loop, which calls it at every step: nothing is inspected, judged or stored."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.ascent import LossAndMargin, ascend
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.model import as_logits, eval_mode, frozen
from rvbench.core.radius import parse_eps
from rvbench.core.threat import Threat
from rvbench.models.named import as_module

_START_NOISE = 0.001  # the divergence has no gradient at the image itself


def perturb(
    model: Callable[[Tensor], Any],
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: float | str,
    norm: str = "linf",
    attack: Literal["pgd", "fgsm"] = "pgd",
    loss: Literal["ce", "kl"] = "ce",
    steps: int | None = None,
    step_size: float | None = None,
) -> Tensor:
    """A perturbed version of every image in `x`, on its device, whether or not the model is wrong on it already.

    `loss` is the cross-entropy with `y`, or the divergence from the model's answer on `x`, as in TRADES. PGD takes 10
    steps by default. `step_size` is a fraction of `eps`, by default 2.5 / steps. The model is attacked in evaluation
    mode, and keeps its modes, statistics and gradients.
    """
    threat, sizes = Threat(norm, parse_eps(eps, norm)), _step_sizes(attack, steps, step_size)
    if threat.norm not in ("linf", "l2"):
        raise UserError(f"perturb works in linf and l2, not in {threat.norm}.")
    if loss not in ("ce", "kl"):
        raise unknown_name("loss", loss, ("ce", "kl"))
    if loss == "ce" and y is None:
        raise UserError('The cross-entropy needs the labels y. Give them, or use loss="kl".')
    if x.ndim != 4 or not x.is_floating_point() or not torch.equal(x, x.clamp(0, 1)):
        raise UserError("perturb takes images (N, C, H, W) with values in [0, 1]. Normalise inside the model.")
    if isinstance(model, nn.parallel.DistributedDataParallel):  # each of its passes would rewrite the statistics
        model = model.module
    module = model if isinstance(model, nn.Module) else as_module(model)
    # Frozen weights also stay out of autocast's cache, where a copy without a gradient would stop them from learning.
    with torch.inference_mode(False), torch.no_grad(), eval_mode(module), frozen(module):
        x = x.detach()
        if loss == "kl":
            wanted = as_logits(module(x.clone()), len(x)).softmax(1)
            start = x + _START_NOISE * torch.randn_like(x)
        else:
            wanted = torch.as_tensor(y, device=x.device).clone()
            start = threat.random_point(x) if attack == "pgd" else x.clone()

        def objective(points: Tensor, _: Tensor) -> LossAndMargin:
            """Against fixed probabilities, the cross-entropy has the gradient of the divergence."""
            output = module(points)
            is_plain = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1  # saves a copy a step
            logits = output.float() if is_plain else as_logits(output, len(points))
            total = functional.cross_entropy(logits, wanted, reduction="sum")
            if not total.requires_grad:
                raise UserError("No gradient reaches the images. Look for no_grad, detach or numpy in forward.")
            return LossAndMargin(total, total)

        return ascend(objective, threat.around(x), start, sizes)


def _step_sizes(attack: str, steps: int | None, step_size: float | None) -> list[float]:
    if attack not in ("pgd", "fgsm"):
        raise UserError(f"perturb runs pgd or fgsm, not {attack}. For any other attack, call rvbench.evaluate.")
    if attack == "fgsm":
        if (steps, step_size) != (None, None):
            raise UserError('fgsm is one step of the whole radius. For other steps, use attack="pgd".')
        return [1.0]
    steps = 10 if steps is None else steps
    if steps < 1:
        raise UserError(f"steps must be at least 1, not {steps}.")
    if step_size is not None and not steps * step_size >= 0.5:
        raise UserError(
            f"step_size is a fraction of eps, so {steps} steps of {step_size:g} would not cover half the radius. For "
            "steps of 2/255 at a radius of 8/255, give step_size=0.25."
        )
    return [step_size or 2.5 / steps] * steps
