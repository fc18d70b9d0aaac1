"""One run of each attack in the space. None returns a point: the objective keeps the best one that it is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from rvbench.attacks.adaptive.a3.space import SPACE, Candidate
from rvbench.attacks.adaptive.standings import Standings
from rvbench.attacks.ascent import LossAndMargin, Objective, input_gradient, search
from rvbench.attacks.external.adapters import LIBRARY_NORMS, MeanLogits
from rvbench.attacks.external.autoattack_stages import square_fits
from rvbench.attacks.losses import rivals, targeted_margin
from rvbench.core.target import Target
from rvbench.core.threat import Ball, Threat, per_image


@dataclass(frozen=True)
class Run:
    """One batch against one target class, if any. Rows are those of `ball`."""

    candidate: Candidate
    network: Target
    draws: int
    ball: Ball
    y: Tensor
    clean_logits: Tensor
    standings: Standings
    rank: int  # of the target among the wrong classes, from 0
    repeat: int
    loss: Callable[[Tensor, Tensor], Tensor]  # of logits and their rows
    record: Callable[[Tensor, Tensor, Tensor], Tensor]  # enters points, rows and logits; gives the real margins

    def objective(self, points: Tensor, rows: Tensor) -> LossAndMargin:
        logits = self.network.draws(points, self.draws)
        return LossAndMargin(self.loss(logits, rows).mean(0), self.record(points, rows, logits))

    def climb(self, objective: Objective, step_sizes: list[float]) -> None:
        start = self.ball.threat.random_point(self.ball.x)
        search(objective, self.ball, start, step_sizes, stop_above=self.standings.stop_above)

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self.y), device=self.y.device)


def usable_methods(threat: Threat, height: int, width: int) -> list[str]:
    return [name for name in SPACE if name != "square" or square_fits(threat, height, width)]


def fgsm(run: Run) -> None:
    run.climb(run.objective, [1.0])


def pgd(run: Run) -> None:
    run.climb(run.objective, [run.candidate.values["step_size"]] * run.candidate.count("steps"))


def nes(run: Run) -> None:
    threat = run.ball.threat
    spread = threat.eps if threat.norm == "linf" else threat.eps / run.ball.x[0].numel() ** 0.5

    @torch.no_grad()
    def estimate(points: Tensor, rows: Tensor) -> Tensor:
        total = torch.zeros_like(points)
        for _ in range(run.candidate.count("pairs")):
            offset = spread * torch.randn_like(points)
            probes = torch.cat([points + offset, points - offset]).clamp_(0, 1)
            above, below = run.loss(run.network.draws(probes, run.draws), rows.repeat(2)).mean(0).chunk(2)
            total += per_image(above - below) * offset
        return total

    def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
        current = run.objective(points.detach(), rows)
        if not points.requires_grad:
            return current
        return current._replace(
            loss=current.loss + ((points - points.detach()) * estimate(points, rows)).sum((1, 2, 3))
        )

    run.climb(objective, [run.candidate.values["step_size"]] * run.candidate.count("steps"))


def deepfool(run: Run) -> None:
    """Steps just over the nearest linearised boundary, without leaving the ball."""
    threat, points = run.ball.threat, run.ball.x.clone()
    candidates = rivals(run.clean_logits, run.y, run.candidate.count("candidates"))

    def towards(wanted: Tensor) -> Objective:
        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            logits = run.network.draws(points, run.draws)
            return LossAndMargin(
                targeted_margin(logits, run.y[rows], wanted[rows]).mean(0), run.record(points, rows, logits)
            )

        return objective

    for _ in range(run.candidate.count("steps")):
        if not len(rows := run.standings.standing()):
            return
        move, nearest = torch.zeros_like(points[rows]), per_image(points.new_full((len(rows),), torch.inf))
        for wanted in candidates.T:
            gradient, current = input_gradient(towards(wanted), points[rows], rows)
            direction = threat.direction(gradient)
            distance = per_image((current.loss.abs().float() + 1e-3) / (gradient * direction).sum((1, 2, 3)))
            move, nearest = torch.where(distance < nearest, distance * direction, move), nearest.fmin(distance)
        points[rows] = run.ball[rows].project(points[rows] + 1.02 * move)
    with torch.no_grad():
        run.objective(points, run.rows)


def apgd(run: Run) -> None:
    """The authors' APGD, through its entry for models that supply their own loss and gradient."""
    from pyautoattack.autopgd_base import APGDAttack

    def logits_loss_gradient(points: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss, gradient = points.new_zeros(len(points)), torch.zeros_like(points)
        if len(rows := run.standings.standing()):
            gradient[rows], current = input_gradient(run.objective, points.detach()[rows], rows)
            loss[rows] = current.loss.to(loss)
        if run.ball.threat.norm == "l2":
            gradient = run.ball.threat.direction(gradient)  # the library's own scaling fails on tiny gradients
        return loss[:, None], loss, gradient

    model = SimpleNamespace(get_logits_loss_grad_xent=logits_loss_gradient)
    steps, rho = run.candidate.count("steps"), run.candidate.values["rho"]
    attack = APGDAttack(model, n_iter=steps, rho=rho, is_tf_model=True, **_threat_arguments(run))
    attack.init_hyperparam(run.ball.x)
    attack.attack_single_run(run.ball.x, run.y)


def fab(run: Run) -> None:
    from pyautoattack.fab_pt import FABAttack_PT

    x, values = run.ball.x, run.candidate.values
    settings = {"n_iter": run.candidate.count("steps"), "eta": values["overshoot"], "beta": values["pull_back"]}
    attack = FABAttack_PT(MeanLogits(run.network, run.draws, x.device), **settings, **_threat_arguments(run))
    attack.target_class = run.rank + 2
    with torch.no_grad():
        nearest = attack.attack_single_run(x, run.y, use_rand_start=run.repeat > 0, is_targeted=True)
        # It ends on the boundary, where rounding could undo it.
        run.objective(run.ball.project(x + 1.01 * (nearest - x).nan_to_num(0.0)), run.rows)


def square(run: Run) -> None:
    """The authors' Square, handed rows in place of labels so that it can be given any loss."""
    from pyautoattack.square import SquareAttack

    def margin_and_loss(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        loss = run.objective(run.ball[rows].project(points.nan_to_num(0.0)), rows).loss.float()
        return torch.where(run.standings.done[rows], -1.0, 1.0), -loss

    steps, area = run.candidate.count("steps"), run.candidate.values["area"]
    attack = SquareAttack(None, n_queries=steps, p_init=area, **_threat_arguments(run))
    attack.margin_and_loss = margin_and_loss
    attack.init_hyperparam(run.ball.x)
    attack.attack_single_run(run.ball.x, run.rows)


def _threat_arguments(run: Run) -> dict[str, str | float]:
    return {"norm": LIBRARY_NORMS[run.ball.threat.norm], "eps": run.ball.threat.eps}


METHODS = {method.__name__: method for method in (fgsm, pgd, apgd, deepfool, fab, square, nes)}
