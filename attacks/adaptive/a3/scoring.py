"""Runs candidates on a network, and scores their points on the real defense."""

import torch
from torch import Tensor

from rvbench.attacks.adaptive.a3.losses import typical_logits
from rvbench.attacks.adaptive.a3.methods import METHODS, Run
from rvbench.attacks.adaptive.a3.networks import SearchNetwork
from rvbench.attacks.adaptive.a3.space import Candidate
from rvbench.attacks.adaptive.standings import Standings
from rvbench.attacks.losses import logit_of, margin, rivals
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_SCORING_DRAWS = 10


class CandidateScorer:
    """`standings` keeps what trials find too, except on a randomised model: the best of so many would be luck."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, threat: Threat, draws: int) -> None:
        self.target, self.x, self.y, self.threat, self.draws = target, x, y, threat, draws
        self.standings = Standings(target, x)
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
                self.standings.offer(rows[part], points, margins.mean(0))
            total += 100 * int((margins > 0).sum()) / len(margins) - float((right + 0.001).log().mean(0).sum()) / 100
        return total / len(rows)

    def _attack(self, candidate: Candidate, network: SearchNetwork, rows: Tensor) -> Tensor:
        best = Standings(self.target, self.x[rows])
        for rank in range(candidate.count("targets")):
            for repeat in range(candidate.count("repeats")):
                if not len(live := best.standing()):
                    return best.points
                run = self._run(candidate, network, rows[live], rank, repeat)
                METHODS[candidate.method](run)
                best.offer(live, run.standings.points, run.standings.margins)
        return best.points

    def _run(self, candidate: Candidate, network: SearchNetwork, rows: Tensor, rank: int, repeat: int) -> Run:
        x, y, clean = self.x[rows], self.y[rows], self.clean_logits[rows]
        standings = Standings(self.target, x)
        wanted = rivals(clean, y, rank + 1)[:, rank] if "targets" in candidate.values else None
        reference = typical_logits(self.clean_logits, self.y, rows, y if wanted is None else wanted)

        def loss(logits: Tensor, live: Tensor) -> Tensor:
            return candidate.loss(logits, y[live], None if wanted is None else wanted[live], reference[live])

        @torch.no_grad()
        def record(points: Tensor, live: Tensor, logits: Tensor) -> Tensor:
            margins = margin(logits if network.exact else self.target.draws(points, self.draws), y[live]).mean(0)
            standings.offer(live, points, margins)
            return margins

        ball = self.threat.around(x, exact=True)
        return Run(candidate, network.target, self.draws, ball, y, clean, standings, rank, repeat, loss, record)

    @torch.no_grad()
    def _judge(self, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """For each draw and point: a margin that is above 0 where it is an error, and the label's probability."""
        draws = max(self.draws, _SCORING_DRAWS) if self.target.randomized else 1
        logits, alarms = map(torch.stack, zip(*(self.target.guarded(points) for _ in range(draws)), strict=True))
        return torch.minimum(margin(logits, y), -alarms), logit_of(logits.softmax(-1), y)
