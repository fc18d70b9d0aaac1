"""Single runs of the authors' APGD, FAB and Square (pyautoattack), with the caller's own losses and settings."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from rvbench.attacks.external.adapters import threat_arguments
from rvbench.core.threat import Ball


def run_apgd(
    loss_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]], ball: Ball, y: Tensor, **settings: float
) -> None:
    """APGD is run through its entry for models that supply their own loss and gradient."""
    from pyautoattack.autopgd_base import APGDAttack

    def logits_loss_gradient(points: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss, gradient = loss_and_gradient(points)
        return loss[:, None], loss, ball.threat.direction(gradient)  # the library's scaling fails on tiny gradients

    model = SimpleNamespace(get_logits_loss_grad_xent=logits_loss_gradient)
    attack = APGDAttack(model, is_tf_model=True, **settings, **threat_arguments(ball.threat))
    attack.init_hyperparam(ball.x)
    attack.attack_single_run(ball.x, y)


@torch.no_grad()
def run_fab(model: nn.Module, ball: Ball, y: Tensor, rank: int, random_start: bool, **settings: float) -> Tensor:
    """Returns points just past the boundary of the wrong class of that `rank`, as far as the ball allows."""
    from pyautoattack.fab_pt import FABAttack_PT

    attack = FABAttack_PT(model, **settings, **threat_arguments(ball.threat))
    attack.target_class = rank + 2
    nearest = attack.attack_single_run(ball.x, y, use_rand_start=random_start, is_targeted=True)
    # It ends on the boundary, where rounding could undo it.
    return ball.project(ball.x + 1.01 * (nearest - ball.x).nan_to_num(0.0))


def run_square(
    margin_and_loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], ball: Ball, **settings: float
) -> None:
    """Square is handed rows in place of labels, so that it can lower any loss. It drops a row at a negative margin."""
    from pyautoattack.square import SquareAttack

    attack = SquareAttack(None, **settings, **threat_arguments(ball.threat))
    attack.margin_and_loss = margin_and_loss
    attack.init_hyperparam(ball.x)
    attack.attack_single_run(ball.x, torch.arange(len(ball.x), device=ball.x.device))
