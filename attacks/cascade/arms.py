"""The table of arms. An arm is an image with one wrong class, and is named by its index in the flattened table."""

import torch
from torch import Tensor

from rvbench.attacks.cascade.problem import Problem, Scores
from rvbench.attacks.cascade.schedule import Move
from rvbench.attacks.gradients.goals import ANY_CLASS, Outputs
from rvbench.attacks.gradients.views import View
from rvbench.attacks.losses import rivals
from rvbench.core.model import Guarded


class Arms:
    """All leads are those of one `view`, so that runs through any other can be compared."""

    def __init__(self, problem: Problem, view: View) -> None:
        self.problem, self.view, self.schedule = problem, view, problem.schedule
        parts = self._clean_outputs()
        self.wanted = self._classes([outputs for _, outputs in parts])
        self.width = self.wanted.shape[1]
        self.clean = torch.cat([self.leads(outputs, images) for images, outputs in parts])
        self.best, self.steps = self.clean.clone(), torch.zeros_like(self.clean)
        self.offered, self.borrowed = self.clean.new_zeros(2, len(self.clean))  # how often each perturbation was

    @torch.no_grad()
    def _clean_outputs(self) -> list[tuple[slice, Outputs]]:
        problem = self.problem
        if self.view.kind == "plain" and not isinstance(problem.target.model, Guarded):
            return [(slice(None), Outputs(problem.clean_logits[None], problem.clean_logits[None]))]
        draws = problem.draws(self.schedule.ratings // 4)
        parts = problem.target.batches(len(problem.x), draws)
        return [(part, self.view.forward(problem.x[part], draws)) for part in parts]

    def _classes(self, parts: list[Outputs]) -> Tensor:
        y, scores, schedule = self.problem.y, torch.cat([each.scores.mean(0) for each in parts]), self.schedule
        if self.problem.goal.targeted:
            return y[:, None]
        wrong = scores.shape[1] - 1
        classes = rivals(scores, y, schedule.classes if wrong <= schedule.classes else schedule.many_classes)
        # One more arm follows whichever class leads on its way. Votes and draws can be lost to several at once.
        if wrong > classes.shape[1] or (wrong > 1 and (len(parts[0].scores) > 1 or self.problem.noisiness > 0.5)):
            return torch.cat([classes, torch.full_like(classes[:, :1], ANY_CLASS)], 1)
        return classes

    def leads(self, outputs: Outputs, images: Tensor | slice) -> Tensor:
        """Of every arm of `images`."""
        goal, y = self.problem.goal, self.problem.y[images]
        return torch.stack([self.view.lead(goal, outputs, y, each) for each in self.wanted[images].T], 1).float()

    def distances(self) -> Tensor:
        return self._distances(self.best, self.clean)

    def _distances(self, leads: Tensor, clean: Tensor) -> Tensor:
        """The lead that is missing, divided by the lead gained so far. It is lowest where success is nearest."""
        missing, gained = (-leads).clamp_min(0), (leads - clean).clamp_min(1e-6 * self.problem.goal.unit)
        return ((missing + self.problem.noise) / (gained + self.problem.noise)).nan_to_num(
            1e30, 1e30
        ) + self.schedule.floor

    def choose(self, move: Move, count: int, steps: int) -> Tensor:
        """The arms on which a run of so many steps is likeliest to pay. The nearest may come several times."""
        schedule, ranks, is_out = self.schedule, self.distances().log(), self.problem.is_broken[:, None]
        if self.problem.noise:  # an image that is wrong on most draws has little left to lose
            ranks = ranks + (self.problem.margins / self.problem.noise).clamp_min(0).square()[:, None] / 2
        if move.explores:
            ranks = schedule.trust * ranks + torch.empty_like(ranks).exponential_().log()
        if move.start in ("best", "near_best"):
            is_out = is_out | (torch.arange(self.width, device=ranks.device) != self.problem.columns[:, None])
        ranks = (ranks + schedule.fatigue * (self.steps / steps).log1p()).masked_fill(is_out, torch.inf).flatten()
        lowest, arms = ranks.topk(min(count, len(ranks)), largest=False)
        again = torch.arange(count, device=arms.device).log1p() * (10 if move.explores else schedule.repeats)
        return arms[(lowest[:, None] + again).flatten().topk(count, largest=False).indices // count]

    def enter(self, arms: Tensor, points: Tensor, steps: float, scores: Scores | None = None) -> Tensor:
        """Count `points` as the ends of runs. Each pays the accuracy that its image has lost, or a promise."""
        problem, images, wanted = self.problem, arms // self.width, self.wanted.flatten()[arms]
        distances, was_broken, held = self.distances(), problem.is_broken[images], None
        draws, same_draws = problem.draws(self.schedule.ratings), problem.same_draws()
        if scores is None or problem.noise:
            with same_draws():
                scores = problem.scores(self.view, images, wanted, points, draws)
        if problem.noise:
            with same_draws():
                held = problem.scores(self.view, images, wanted, problem.points[images], draws)
        problem.offer(images, arms % self.width, points, scores, held)

        leads, best, clean = scores.lead.nan_to_num(-torch.inf), self.best.view(-1), self.clean.flatten()[arms]
        best[arms] = best[arms].where(self.steps.flatten()[arms] > 0, clean)  # until now it was a prediction
        best.scatter_reduce_(0, arms, leads, "amax")
        self.steps.view(-1).index_add_(0, arms, torch.full_like(leads, steps))
        promise = self._promise(distances.amin(1)[images], distances.flatten()[arms], self._distances(leads, clean))
        if held is None:
            return promise.masked_fill(scores.margin > problem.needed, 1.0) * ~was_broken
        now, before = (torch.special.ndtr(each.margin / problem.noise) for each in (scores, held))
        return (promise + (now - before - self.schedule.luck).clamp_min(0)).clamp_max(1) * ~was_broken

    def _promise(self, image_was: Tensor, arm_was: Tensor, now: Tensor) -> Tensor:
        """The pay of a run that brings its image nearer without breaking it."""
        schedule = self.schedule
        after, before = (1 / (1 + (each / schedule.near).square()) for each in (now, image_was))
        surprise = ((arm_was / now).log() - schedule.surprise).clamp(0, 1)
        return schedule.promise * (after - before + surprise) * (now < image_was)
