"""The cascade on a randomised model: many cheap, smoothed steps, and more of them where the outcome is open."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rvbench.attacks.ascent import ascend, cosine_steps
from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.cascade.transfer import Transfer, warn_if_transfer_paid
from rvbench.attacks.gradients.candidates import candidate_views
from rvbench.attacks.gradients.partial_gradient import has_partial_gradient
from rvbench.attacks.gradients.views import (
    ANY_CLASS,
    Outputs,
    View,
    half_view,
    lead,
    plain_view,
    rank_views,
    success_margin,
)
from rvbench.attacks.losses import margin, rivals
from rvbench.attacks.orthogonal_pgd import OrthogonalPGD
from rvbench.core.model import Guarded
from rvbench.core.norms import NORMS
from rvbench.core.seeds import draw_seed, seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

# A rating is a margin's mean divided by its deviation between draws. At 3, about one draw in 700 goes the other way.
_SETTLED = 3.0
_OUT_OF_REACH = -5.0


class RandomizedState(BestPoints):
    """The best points on a randomised model, and the class that each aims at. Its `margins` are ratings."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> None:
        super().__init__(target, x)
        self.target, self.x, self.y, self.threat, self.real = target, x, y, threat, plain_view(target)
        with torch.no_grad():
            self.mean_logits = torch.cat([self.real.forward(x[p], 4).logits.mean(0) for p in target.batches(len(x), 4)])
        self.unit = max(margin(self.mean_logits, y).abs().median().item(), 1e-30)
        self.wanted = torch.full_like(y, ANY_CLASS)

    def rated(self, low: float, high: float) -> Tensor:
        return ((self.margins >= low) & (self.margins < high)).nonzero().flatten()

    def unbroken(self) -> Tensor:
        return self.rated(-torch.inf, 0.0)

    @torch.no_grad()
    def gains(self) -> Tensor:
        logits = [
            self.real.forward(self.points[part], 2).logits.mean(0) for part in self.target.batches(len(self.x), 2)
        ]
        return (margin(torch.cat(logits), self.y) - margin(self.mean_logits, self.y)).nan_to_num(0.0, 0.0, 0.0)

    def transfer(self, view: View, improve: Callable[[Tensor, Tensor, Tensor], object]) -> None:
        """`improve` is given images, their targets and their starts, which are other images' perturbations."""
        wanted = rivals(self.mean_logits, self.y, 9)

        def search(images: Tensor, columns: Tensor, starts: Tensor) -> int:
            old = self.points.clone()
            # A run here returns its last point, which may have lost what its start had.
            self.offer_on_same_draws(images, wanted[images, columns], starts, 8)
            improve(images, wanted[images, columns], starts)
            return self._count_clearly_broken(images[self.margins[images] >= 0], old)

        broken = Transfer(self, view, wanted, search).to_all()
        warn_if_transfer_paid(self.target, broken, len(self.unbroken()))

    def ascend(
        self, view: View, images: Tensor, wanted: Tensor, start: Tensor, sizes: list[float], draws: int
    ) -> Tensor:
        points = start.clone()
        for part in self.target.batches(len(images), draws):
            objective = view.objective(self.y[images[part]], wanted[part], self.unit, draws)
            ball = self.threat.around(self.x[images[part]], exact=True)
            points[part] = ascend(objective, ball, start[part], sizes, smoothing=0.6)
        return points

    @torch.no_grad()
    def offer_on_same_draws(self, images: Tensor, wanted: Tensor, points: Tensor, draws: int) -> None:
        """Keep the better of the old and the new point. Both face the same draws, so that luck cancels."""
        for part in self.target.batches(len(images), draws):
            rows, seed = images[part], draw_seed()
            new, old = (self._rating(rows, each, draws, seed) for each in (points[part], self.points[rows]))
            better = new >= old
            self.points[rows[better]], self.wanted[rows[better]] = points[part][better], wanted[part][better]
            self.margins[rows] = torch.maximum(new, old)

    @torch.no_grad()
    def _count_clearly_broken(self, images: Tensor, old: Tensor) -> int:
        """A rating also passes 0 by luck, so the new and the old points face the same fresh draws."""
        count = 0
        for part in self.target.batches(len(images), 32):
            rows, seed = images[part], draw_seed()
            now, before = (self._rating(rows, points[rows], 32, seed) for points in (self.points, old))
            count += int(((now > 0) & (before < 0) & (now - before > 1)).sum())
        return count

    def _rating(self, images: Tensor, points: Tensor, draws: int, seed: int) -> Tensor:
        with seeded(seed):
            margins = success_margin(self.real.forward(points, draws), self.y[images], self.unit).float()
        return margins.mean(0) / margins.std(0).clamp_min(1e-2 * self.unit)


def attack_randomized(target: Target, x: Tensor, y: Tensor, threat: Threat, *, thorough: bool) -> Tensor:
    state, trial = RandomizedState(target, x, y, threat), slice(max(1, min(24, target.batch_size // 2)))
    candidates = candidate_views(target, x[trial], y[trial])
    views = rank_views(candidates, state.real, x[trial], y[trial], threat, state.unit)
    views = views[:3]
    if not views or has_partial_gradient(target, views, state.real, x[trial], y[trial], threat):
        estimated = _estimated_view(target, threat)
        ranked = rank_views([*views, estimated], state.real, x[trial], y[trial], threat, state.unit) if views else []
        views = ranked or [estimated]
    for view in views:
        if view.description:
            target.note("escalated", f"Searched on {view.description}.")
    views = [half_view(view, target, x[trial], y[trial], threat, state.unit) or view for view in views]

    def improve(
        view: View, images: Tensor, wanted: Tensor, start: Tensor, sizes: list[float], draws: int, ratings: int
    ) -> None:
        state.offer_on_same_draws(images, wanted, state.ascend(view, images, wanted, start, sizes, draws), ratings)

    view, images = views[0], state.rated(-torch.inf, _SETTLED)
    improve(view, images, state.wanted[images], x, cosine_steps(12, 1.0, 0.1), 2, 8)
    images = state.rated(-torch.inf, _SETTLED)
    for wanted in _promising_targets(state, view, images).T:
        improve(view, images, wanted, threat.random_point(x[images]), cosine_steps(6, 1.0, 0.1), 2, 8)
    for other in views[1:]:
        images = state.rated(-torch.inf, _SETTLED)
        improve(other, images, state.wanted[images], x[images], cosine_steps(20, 1.0, 0.05), 2, 16)
    if isinstance(target.model, Guarded) and len(images := state.rated(-torch.inf, _SETTLED)):
        # One loss for both goals can stall where fooling the model raises a noisy alarm.
        orthogonal, parts = OrthogonalPGD(steps=50, draws=1), [images[part] for part in target.batches(len(images))]
        points = torch.cat([orthogonal(target, x[rows], y[rows], threat) for rows in parts])
        state.offer_on_same_draws(images, torch.full_like(images, ANY_CLASS), points, 8)
    for _ in range(2 if thorough else 0):
        images = state.rated(_OUT_OF_REACH, _SETTLED)
        for wanted in _promising_targets(state, view, images).T:
            improve(view, images, wanted, threat.random_point(x[images]), cosine_steps(30, 1.0, 0.05), 6, 32)
    images = state.rated(_OUT_OF_REACH, _SETTLED)
    improve(view, images, state.wanted[images], state.points[images], cosine_steps(14, 1.0, 0.05), 6, 16)
    if thorough or not NORMS[threat.norm].is_box:
        state.transfer(view, partial(improve, view, sizes=cosine_steps(10, 1.0, 0.1), draws=2, ratings=16))
    images = state.rated(-_SETTLED, _SETTLED)
    any_class = torch.full_like(images, ANY_CLASS)
    improve(view, images, any_class, state.points[images], cosine_steps(14, 0.5, 0.03), 16, 24)
    return state.points


def _promising_targets(state: RandomizedState, view: View, images: Tensor) -> Tensor:
    """For each image, the two classes whose lead gets highest in one step."""
    y = state.y[images]
    targets = rivals(state.mean_logits[images], y, 9)
    if view.description and len(images):  # the model's own output may be votes, which rank no class
        with torch.no_grad():
            scores = [view.forward(state.x[images[p]], 2).scores.mean(0) for p in state.target.batches(len(images), 2)]
        targets = rivals(torch.cat(scores), y, 9)
    if targets.shape[1] <= 2:
        return targets
    reached = torch.zeros_like(targets, dtype=torch.float32)
    for column, wanted in enumerate(targets.T):
        points = state.ascend(view, images, wanted, state.x[images], [1.0], 2)
        with torch.no_grad():
            for part in state.target.batches(len(images), 4):
                reached[part, column] = (
                    lead(view.forward(points[part], 4).scores, y[part], wanted[part]).mean(0).float()
                )
    return targets.gather(1, reached.topk(2).indices)


def _estimated_view(target: Target, threat: Threat) -> View:
    """Estimate gradients from slopes along random directions (SPSA). Both ends of a slope face the same draw."""
    real = plain_view(target)

    def forward(points: Tensor, draws: int) -> Outputs:
        with torch.no_grad():
            outputs = real.forward(points, draws)
        if not points.requires_grad:
            return outputs
        moved, slopes = points - points.detach(), torch.zeros_like(outputs.logits[0])
        size = NORMS[threat.norm].spsa_step(threat.eps, points[0].numel())
        for _ in range(4 * draws):
            direction, seed, ends = torch.randn_like(points).sign(), draw_seed(), []
            for side in (size, -size):
                with seeded(seed), torch.no_grad():
                    ends.append(real.forward((points + side * direction).clamp(0, 1), 1).logits[0])
            slopes = slopes + (ends[0] - ends[1]) * (moved * direction).sum((1, 2, 3))[:, None]
        return outputs._replace(scores=outputs.scores + slopes)

    target.warn(
        "no_gradients",
        "The model is randomised and gives no gradient or only a part of it, so even this attack is a weak one and "
        "the figure may be far too high. Give the model a differentiable `surrogate(x)` method.",
    )
    return View(forward, "gradients estimated from scores")
