"""Runs candidates on a network, and scores their points on the real defense."""

import torch
from torch import Tensor

from rvbench.attacks.adaptive.a3.losses import typical_logits
from rvbench.attacks.adaptive.a3.methods import METHODS, Run
from rvbench.attacks.adaptive.a3.networks import SearchNetwork
from rvbench.attacks.adaptive.a3.space import Candidate
from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.losses import logit_of, margin, rivals
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_SCORING_DRAWS = 10


class CandidateScorer:
    """`best` also keeps the points of trials, except on a randomised model, where the best of many would be luck."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, threat: Threat, draws: int) -> None:
        self.target, self.x, self.y, self.threat, self.draws = target, x, y, threat, draws
        self.best = BestPoints(target, x)
        with torch.no_grad():
            self.clean_logits = torch.cat(
                [target.draws(x[part], draws).mean(0) for part in target.batches(len(x), draws)]
            )
        self.classes = self.clean_logits.shape[1]

    def score(self, candidate: Candidate, network: SearchNetwork, rows: Tensor, *, final: bool = False) -> float:
        """The error in percent that the candidate causes on `rows`, plus a little of the loss to break ties."""
        total = 0.0
        for part in self.target.batches(len(rows), self.draws):
            points = self._attack(candidate, network, rows[part])
            margins, right = self._judge(points, self.y[rows[part]])
            if final or not self.target.randomized:
                self.best.offer(rows[part], points, margins.mean(0))
            total += 100 * int((margins > 0).sum()) / len(margins) - float((right + 0.001).log().mean(0).sum()) / 100
        return total / len(rows)

    def _attack(self, candidate: Candidate, network: SearchNetwork, rows: Tensor) -> Tensor:
        best = BestPoints(self.target, self.x[rows])
        for rank in range(candidate.count("targets")):
            for repeat in range(candidate.count("repeats")):
                if not len(live := best.active()):
                    return best.points
                run = self._run(candidate, network, rows[live], rank, repeat)
                METHODS[candidate.method](run)
                best.offer(live, run.best.points, run.best.margins)
        return best.points

    def _run(self, candidate: Candidate, network: SearchNetwork, rows: Tensor, rank: int, repeat: int) -> Run:
        x, y, clean = self.x[rows], self.y[rows], self.clean_logits[rows]
        best = BestPoints(self.target, x)
        wanted = rivals(clean, y, rank + 1)[:, rank] if "targets" in candidate.values else None
        reference = typical_logits(self.clean_logits, self.y, rows, y if wanted is None else wanted)

        def loss(logits: Tensor, live: Tensor) -> Tensor:
            return candidate.loss(logits, y[live], None if wanted is None else wanted[live], reference[live])

        @torch.no_grad()
        def record(points: Tensor, live: Tensor, logits: Tensor) -> Tensor:
            margins = margin(logits if network.exact else self.target.draws(points, self.draws), y[live]).mean(0)
            best.offer(live, points, margins)
            return margins

        ball = self.threat.around(x, exact=True)
        return Run(candidate, network.target, self.draws, ball, y, clean, best, rank, repeat, loss, record)

    @torch.no_grad()
    def _judge(self, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each draw's margins, which are above 0 for an error, and its probabilities of the label."""
        draws = max(self.draws, _SCORING_DRAWS) if self.target.randomized else 1
        logits, alarms = map(torch.stack, zip(*(self.target.guarded(points) for _ in range(draws)), strict=True))
        return torch.minimum(margin(logits, y), -alarms), logit_of(logits.softmax(-1), y)
