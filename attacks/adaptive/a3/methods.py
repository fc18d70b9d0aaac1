"""One run of each attack in the space. None returns a point: the objective keeps the best one that it is shown."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rvbench.attacks.adaptive.a3.space import SPACE, Candidate
from rvbench.attacks.ascent import LossAndMargin, Objective, input_gradient, search
from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.external.adapters import MeanLogits
from rvbench.attacks.external.autoattack_stages import square_fits
from rvbench.attacks.external.single_runs import run_apgd, run_fab, run_square
from rvbench.attacks.losses import rivals, targeted_margin
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Ball, Threat, per_image


@dataclass(frozen=True)
class Run:
    """One run on one batch, aimed at one class if the attack is targeted. Rows are those of `ball`."""

    candidate: Candidate
    network: Target
    draws: int
    ball: Ball
    y: Tensor
    clean_logits: Tensor
    best: BestPoints
    rank: int  # of the target among the wrong classes, from 0
    repeat: int
    loss: Callable[[Tensor, Tensor], Tensor]  # of logits and their rows
    record: Callable[[Tensor, Tensor, Tensor], Tensor]  # takes points, rows and logits; returns the real margins

    def objective(self, points: Tensor, rows: Tensor) -> LossAndMargin:
        logits = self.network.draws(points, self.draws)
        return LossAndMargin(self.loss(logits, rows).mean(0), self.record(points, rows, logits))

    def search(self, objective: Objective, step_sizes: list[float]) -> None:
        start = self.ball.threat.random_point(self.ball.x)
        search(objective, self.ball, start, step_sizes, stop_above=self.best.stop_above)

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self.y), device=self.y.device)


def usable_methods(threat: Threat, height: int, width: int) -> list[str]:
    return [name for name in SPACE if name != "square" or square_fits(threat, height, width)]


def fgsm(run: Run) -> None:
    run.search(run.objective, [1.0])


def pgd(run: Run) -> None:
    run.search(run.objective, [run.candidate.values["step_size"]] * run.candidate.count("steps"))


def nes(run: Run) -> None:
    threat = run.ball.threat
    spread = NORMS[threat.norm].pixel_change(threat.eps, run.ball.x[0].numel())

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

    run.search(objective, [run.candidate.values["step_size"]] * run.candidate.count("steps"))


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
        if not len(rows := run.best.active()):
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
    def loss_and_gradient(points: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = points.new_zeros(len(points)), torch.zeros_like(points)
        if len(rows := run.best.active()):
            gradient[rows], current = input_gradient(run.objective, points.detach()[rows], rows)
            loss[rows] = current.loss.to(loss)
        return loss, gradient

    run_apgd(loss_and_gradient, run.ball, run.y, n_iter=run.candidate.count("steps"), rho=run.candidate.values["rho"])


@torch.no_grad()
def fab(run: Run) -> None:
    model, values = MeanLogits(run.network, run.draws, run.y.device), run.candidate.values
    settings = {"n_iter": run.candidate.count("steps"), "eta": values["overshoot"], "beta": values["pull_back"]}
    run.objective(run_fab(model, run.ball, run.y, run.rank, run.repeat > 0, **settings), run.rows)


def square(run: Run) -> None:
    def margin_and_loss(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        loss = run.objective(run.ball[rows].project(points.nan_to_num(0.0)), rows).loss.float()
        return torch.where(run.best.is_active[rows], 1.0, -1.0), -loss

    run_square(margin_and_loss, run.ball, n_queries=run.candidate.count("steps"), p_init=run.candidate.values["area"])


METHODS = {method.__name__: method for method in (fgsm, pgd, apgd, deepfool, fab, square, nes)}
