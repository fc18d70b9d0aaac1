"""The authors' attacks (pyautoattack) at their standard budgets, called one at a time.

The library's own driver is not used: it scores on a single draw and fails below 10 classes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from rvbench.attacks.external.adapters import threat_arguments, with_safe_gradient
from rvbench.attacks.external.sorting import NumpySorting
from rvbench.attacks.losses import cross_entropy, dlr, margin, rivals, targeted_margin
from rvbench.attacks.window_search import WindowSearch
from rvbench.core.norms import NORMS
from rvbench.core.seeds import draw_seed
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image

StageName = Literal["apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square"]

EOT_DRAWS = 20  # as in the library's `rand` version


def library_for(logits_of: Callable[[Tensor], Tensor], threat: Threat, device: torch.device) -> Any:
    from pyautoattack import AutoAttack  # at first use, so that all else works on a machine that lacks it

    return AutoAttack(with_safe_gradient(logits_of), device=device, seed=draw_seed(), **threat_arguments(threat))


def run_stage(stage: StageName, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """One point for each image: on a deterministic model a misclassified one, or else the image itself."""
    if target.randomized and stage.startswith("apgd"):
        return _apgd_over_draws(stage, target, x, y, threat)
    if stage == "square" and not square_fits(threat, *x.shape[2:]):
        label = NORMS[threat.norm].label
        message = f"The authors' {label} Square fails at this image size; window_search has its 5,000 queries."
        target.note("substituted", message)
        return WindowSearch(queries=5000)(target, x, y, threat)
    if target.randomized:
        target.note("substituted", f"{stage} has no randomised form; it attacks the mean logits of {EOT_DRAWS} draws.")
    library = library_for(lambda points: target.draws(points, EOT_DRAWS).mean(0), threat, x.device)
    attack = {"apgd-t": library.apgd_targeted, "fab-t": library.fab, "square": library.square}.get(stage, library.apgd)
    if stage.endswith("-t") and (usual := attack.n_target_classes) >= target.num_classes:
        attack.n_target_classes = targets = target.num_classes - 1
        target.note(
            "substituted", f"With {target.num_classes} classes, targeted stages try {targets} target(s), not {usual}."
        )
    library.fab.targeted, library.fab.n_restarts = True, 1
    library.apgd.loss = stage.removeprefix("apgd-")
    if stage == "apgd-t" and not _has_dlr(target, 4):
        apgd = library.apgd_targeted
        apgd.dlr_loss_targeted = lambda logits, labels: targeted_margin(logits, labels, apgd.y_target)
    if stage == "apgd-dlr" and not _has_dlr(target, 3):
        library.apgd.dlr_loss = margin
    library.square.eta_rectangles = cache(library.square.eta_rectangles)
    with torch.no_grad(), NumpySorting() if stage == "fab-t" and not NORMS[threat.norm].is_box else nullcontext():
        points = attack.perturb(x, y).detach()
    return _allowed(points, x, threat)


def _allowed(points: Tensor, x: Tensor, threat: Threat) -> Tensor:
    """The library's L1 projection sums in float32, which can leave a point further out than the judge accepts."""
    points = torch.where(points.isfinite(), points, x)
    if threat.norm != "l1":
        return points
    return torch.where(per_image(threat.contains(points, x)), points, threat.project(points, around=x))


def square_fits(threat: Threat, height: int, width: int) -> bool:
    """Where pixels share the radius, Square starts from tiles a fifth of the height, which overrun some images."""
    tile, offset = height // 5, height % 5 // 2
    return NORMS[threat.norm].is_box or tile == 1 or (tile > 1 and offset <= min(height % tile, width % tile))


def _has_dlr(target: Target, needed: int) -> bool:
    if target.num_classes < needed:
        message = (
            f"The DLR loss needs {needed} classes here, so with {target.num_classes} the logit margin replaces it."
        )
        target.note("substituted", message)
    return target.num_classes >= needed


def _apgd_over_draws(stage: StageName, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """APGD's highest-loss point, with loss and gradient both averaged over the draws.

    The library's own averaging takes the loss of the last draw alone, and returns the last point that happened to
    be misclassified. So it is handed all draws side by side as one output, and a loss that averages them.
    """
    if stage == "apgd-t":
        with torch.no_grad():
            wanted = rivals(target.draws(x, EOT_DRAWS).mean(0), y, 9)
        target.note("substituted", "On a randomised model apgd-t raises the mean logit margin of each target.")
        losses: list[Callable] = [partial(targeted_margin, wanted=column) for column in wanted.T]
    else:
        losses = [cross_entropy if stage == "apgd-ce" else dlr if _has_dlr(target, 3) else margin]
    candidates = []
    for loss in losses:
        apgd = library_for(
            lambda points: target.draws(points, EOT_DRAWS).transpose(0, 1).flatten(1), threat, x.device
        ).apgd
        apgd.loss, apgd.dlr_loss = "dlr", partial(_mean_over_draws, loss)
        apgd.init_hyperparam(x)
        with torch.no_grad():
            candidates.append(_allowed(apgd.attack_single_run(x, y)[0].detach(), x, threat))
    return most_harmful(target, candidates, y)


def _mean_over_draws(loss: Callable[[Tensor, Tensor], Tensor], side_by_side: Tensor, y: Tensor) -> Tensor:
    return loss(side_by_side.unflatten(1, (EOT_DRAWS, -1)).transpose(0, 1), y).mean(0)


@torch.no_grad()
def most_harmful(target: Target, candidates: list[Tensor], y: Tensor) -> Tensor:
    """For each image of a randomised model, the candidate that is wrong most often, then by the widest margin."""
    if len(candidates) == 1:
        return candidates[0]
    harms = []
    for points in candidates:
        margins = torch.cat([margin(target.draws(points, EOT_DRAWS), y) for _ in range(3)])
        harms.append((margins > 0).sum(0) + margins.mean(0).atan() / 4)
    return torch.stack(candidates)[torch.stack(harms).argmax(0), torch.arange(len(y), device=y.device)]
