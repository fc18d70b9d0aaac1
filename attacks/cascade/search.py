"""The one loop: rounds of the kind that has lately paid best, until more passes no longer pay."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.cascade.accounts import Account, shared_out
from rvbench.attacks.cascade.arms import Arms
from rvbench.attacks.cascade.runs import Paid, gradient_runs, linear_steps, window_runs
from rvbench.attacks.cascade.schedule import DETECTOR_RUNG, MOVES, Rung
from rvbench.attacks.gradients.estimates import estimated_view
from rvbench.attacks.gradients.sources import Source
from rvbench.core.model import Guarded


@dataclass
class Round:
    """A kind of round. `play` is given it, and returns what each of its moves paid."""

    play: Callable[["Round"], dict[str, Paid]]
    account: Account
    moves: dict[str, Account] = field(default_factory=dict)
    tries: Tensor | None = None  # for each image, if it takes whole images


class Entry(NamedTuple):
    passes: int  # since the search began
    pay: float
    left: int


class Search:
    def __init__(self, table: Arms, sources: list[Source]) -> None:
        self.table, self.problem, self.schedule, self.sources = table, table.problem, table.schedule, sources
        target, (*_, middle, last) = self.problem.target, self.schedule.rungs
        self.pool, self.earlier_passes = max(target.pool, len(self.problem.x)), target.ledger.passes
        self.scale = max(1.0, self.pool / self.schedule.usual_pool) ** 0.5  # of the pay that a round brings by luck
        # Small rounds waste fewer passes, but only on a CPU does a pass in a small batch cost no more.
        self.fills_batches = not self.problem.x.is_cpu or self.pool >= 4 * target.batch_size
        kinds = [(source, rung) for source in sources[:1] for rung in self.schedule.rungs]
        further = {"orthogonal": DETECTOR_RUNG}
        kinds += [(each, further.get(each.view.kind, last._replace(share=middle.share))) for each in sources[1:]]
        self.rounds = [
            Round(
                partial(self._gradients, source, rung),
                Account(rung.share),
                {name: Account(MOVES[name].share) for name in rung.moves},
            )
            for source, rung in kinds
        ]
        if self.schedule.queries:
            self.rounds.append(Round(self._windows, Account(self.schedule.windows_share)))
        self.estimates: Source | None = None
        self.history: list[Entry] = []

    @property
    def passes(self) -> int:
        return self.problem.target.ledger.passes - self.earlier_passes

    @property
    def blindness(self) -> int:
        return self.schedule.blind_effort if self.estimates else 1

    def run(self) -> bool:
        """Returns whether the search settled within its budget."""
        if self.sources:
            self.open(self.sources[0])
        left = self.problem.left()
        if (self.table.best <= self.table.clean)[left, 0].float().mean() > self.schedule.stuck:
            self.add_estimates()
        self.history.append(Entry(self.passes, 0.0, len(left)))
        chosen = None
        while self.history[-1].left:
            is_spent = self.passes > self.schedule.budget * max(self.pool, self.schedule.least_pool) * self.blindness
            if untried := [each for each in self.rounds if not each.account.spent]:
                goes_on = self.history[-1].pay >= self.schedule.go_on * self.scale and not is_spent
                chosen = chosen if chosen and goes_on else untried[0]
            elif self._has_settled():
                break
            elif is_spent:
                return False
            else:
                chosen = max(self.rounds, key=lambda each: each.account.claim(self.scale))
            self._play(chosen)
        return True

    def open(self, source: Source) -> None:
        """Every image gets a few steps towards its likeliest wrong class, and a prediction for each of the others."""
        table, draws = self.table, self.problem.draws(self.schedule.rungs[0].draws)
        source.view.announce(self.problem.target)
        for images in self._batches(draws):
            gradient_runs(table, source, {"opening": images * table.width}, self.schedule.opening_steps, draws)
        for images in self._batches(draws) if table.width > 1 else ():
            linear_steps(table, source, images, is_opening=True)

    def add_estimates(self) -> None:
        if not self.estimates:
            problem = self.problem
            self.estimates = Source(estimated_view(self.table.view, problem.target, problem.threat), problem.goal)
            self.rounds.append(Round(partial(self._estimates, self.estimates), Account(1.0)))

    def _has_settled(self) -> bool:
        """The one rule: the later passes have brought less than they were worth."""
        schedule, left = self.schedule, self.history[-1].left
        least = min(schedule.least_patience, schedule.least_patience * left // schedule.few_left)
        has_obstacle = isinstance(self.problem.target.model, Guarded) or self.table.view.kind == "branches"
        least *= schedule.rough_patience if has_obstacle or self.problem.threat.norm in schedule.rough_norms else 1
        spent, earned = self.passes - self.history[0].passes, schedule.earned_patience * (self.history[0].left - left)
        most = schedule.most_patience * schedule.price * self.scale
        window = max(min(max(schedule.patience * spent, earned), most, spent), least)
        pay = sum(entry.pay for entry in self.history if entry.passes > self.passes - window)
        owed = schedule.least_budget + schedule.noisy_budget * self.problem.noisiness
        worth = window / schedule.price / self.blindness
        return spent >= least and self.passes >= owed * left and pay < max(schedule.least_pay, worth)

    def _play(self, chosen: Round) -> None:
        before, paid = self.passes, chosen.play(chosen)
        arms, pays = (torch.cat(each) for each in zip(*paid.values(), strict=True))
        by_image = torch.zeros_like(self.problem.values).scatter_reduce_(0, arms // self.table.width, pays, "amax")
        totals = [*(pay.sum() for _, pay in paid.values()), by_image.sum(), (~self.problem.is_broken).float().sum()]
        *of_moves, pay, left = torch.stack(totals).tolist()  # the one wait of a round of gradient runs
        chosen.account.book(self.passes - before, pay, self.schedule.round_memory)
        for (name, (rows, _)), each in zip(paid.items(), of_moves, strict=True):
            chosen.moves.setdefault(name, Account(1.0)).book(len(rows), each, self.schedule.move_memory)
        self.history.append(Entry(self.passes, pay, int(left)))

    def _rows(self, steps: int, draws: int) -> int:
        """Each kind of round costs about as much as the next, unless it fills a batch."""
        target, schedule = self.problem.target, self.schedule
        if self.fills_batches:
            return min(target.rows(draws), schedule.least_rows * self.pool)
        rows = max(schedule.least_rows, round(schedule.rows * self.pool * (10 / steps) ** 0.5))
        return min(rows, target.rows(draws), schedule.least_rows * self.history[-1].left // 2)

    def _batches(self, draws: int) -> list[Tensor]:
        """The images that are left. Where batches are filled, the last one repeats some."""
        images, rows = self.problem.left(), self.problem.target.rows(draws)
        if not self.fills_batches or self.pool < rows:
            return [images[part] for part in self.problem.target.batches(len(images), draws)]
        places = torch.arange(-(-len(images) // rows) * rows, device=images.device) % max(1, len(images))
        return list(images[places].view(-1, rows))

    def _gradients(self, source: Source, rung: Rung, kind: Round) -> dict[str, Paid]:
        source.view.announce(self.problem.target)
        draws, chosen = self.problem.draws(rung.draws), {}
        for name, count in shared_out(kind.moves, self._rows(rung.steps, draws)).items():
            chosen[name] = self.table.choose(MOVES[name], count, rung.steps)
        sizes = [len(arms) for arms in chosen.values()]
        arms, pays = gradient_runs(self.table, source, chosen, rung.steps, draws)
        return dict(zip(chosen, zip(arms.split(sizes), pays.split(sizes), strict=True), strict=True))

    def _nearest_images(self, kind: Round, count: int, fatigue: float) -> Tensor:
        distances = self.table.distances().amin(1)
        kind.tries = torch.zeros_like(distances) if kind.tries is None else kind.tries
        ranks = (distances.log() + fatigue * kind.tries.log1p()).masked_fill(self.problem.is_broken, torch.inf)
        images = ranks.topk(min(count, self.history[-1].left), largest=False).indices
        kind.tries[images] += 1
        return images

    def _windows(self, kind: Round) -> dict[str, Paid]:
        images = self._nearest_images(kind, self._rows(self.schedule.window_steps, 1), self.schedule.fatigue)
        before = self.table.distances().amin(1)[images]
        paid = window_runs(self.table, images, self.schedule.queries * self.blindness)
        if (before / self.table.distances().amin(1)[images]).log().median() > self.schedule.misleading:
            self.add_estimates()
        return {"windows": paid}

    def _estimates(self, source: Source, kind: Round) -> dict[str, Paid]:
        source.view.announce(self.problem.target)
        images = self._nearest_images(kind, self.schedule.least_rows, self.schedule.estimate_fatigue)
        return {"estimates": linear_steps(self.table, source, images, is_opening=False)}
