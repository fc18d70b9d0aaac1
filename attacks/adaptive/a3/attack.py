"""A3 searches for an attack, runs it, and searches again on the images that it did not break."""

from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from rvbench.attacks.adaptive.a3.losses import SearchedLoss
from rvbench.attacks.adaptive.a3.methods import usable_methods
from rvbench.attacks.adaptive.a3.networks import SearchNetwork, choose_networks
from rvbench.attacks.adaptive.a3.scoring import CandidateScorer
from rvbench.attacks.adaptive.a3.search import halving_rounds, sample, successive_halving, tpe_trials
from rvbench.attacks.adaptive.a3.space import Candidate, suggest
from rvbench.attacks.base import Attack, attacks
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.target import Target
from rvbench.core.threat import Threat

if TYPE_CHECKING:
    from optuna import Trial


@attacks.register("a3")
class A3(Attack):
    """Searches for a stand-in network, then for a sequence of attacks, losses and settings that suit the defense."""

    citation = "Yao, Bielik, Tsankov and Vechev, NeurIPS 2021"
    version = 2
    pooled: ClassVar[bool] = True
    shard_size: ClassVar[int] = 1024

    rounds: int = 3  # attacks in the sequence
    trials: int = 64  # in the search for each
    samples: int = 100  # images that a trial runs on
    passes: int = 8000  # the most that one attack may spend on one image, for each draw; published: 0.5 to 3 seconds
    draws: int = 10  # gradients averaged over a randomised model

    profiles: ClassVar[Profiles] = {
        "quick": {"trials": 12, "samples": 16, "passes": 100},
        "small": {"trials": 24, "samples": 32, "passes": 400},
    }

    def __post_init__(self) -> None:
        self.require_positive("rounds", "trials", "samples", "draws")
        if self.passes < 5:
            raise UserError(f"The setting passes must be at least 5, or not every attack fits; it is {self.passes}.")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        scorer = CandidateScorer(target, x, y, threat, self.draws)
        best, networks, program = scorer.best, None, []
        for _ in range(self.rounds):
            if not len(pool := (~best.fooled).nonzero().flatten()):
                break
            networks = networks or self._networks(scorer, pool)
            winner = self._search(scorer, networks, pool)
            network = networks[winner.network]
            if len(rows := best.active()):
                scorer.score(winner, network, rows, final=True)
            changes = f" on the model with {network.changes}" if network.changes else ""
            program.append(f"{winner}{changes}, leaving {int((~best.fooled).sum())}")
        target.note("a3_program", f"a3 at {threat} on {len(x)} images: {'; then '.join(program)}.")
        return best.points

    def expected_passes(self, target: Target) -> int:
        return self.expected_shard_passes(target, self.shard_size) // self.shard_size

    def expected_shard_passes(self, target: Target, images: int) -> int:
        trials = self.trials * min(self.samples, images)
        halving = sum(kept * min(size, images) for kept, size in halving_rounds(self.trials, self.samples))
        return self.rounds * (trials + halving + images) * self.passes * (self.draws if target.randomized else 1)

    def _networks(self, scorer: CandidateScorer, pool: Tensor) -> list[SearchNetwork]:
        probe = Candidate("apgd", {"steps": min(100, self.passes // 5), "rho": 0.75}, SearchedLoss("ce"))
        rows = sample(pool, 20 * self.samples)
        return choose_networks(scorer.target, scorer.x, lambda network: scorer.score(probe, network, rows))

    def _search(self, scorer: CandidateScorer, networks: list[SearchNetwork], pool: Tensor) -> Candidate:
        methods, rows = usable_methods(scorer.threat, *scorer.x.shape[2:]), sample(pool, self.samples)

        def propose(trial: "Trial") -> Candidate:
            return suggest(trial, methods, scorer.classes, len(networks)).within(self.passes, scorer.classes)

        def score(candidate: Candidate, rows: Tensor = rows) -> float:
            return scorer.score(candidate, networks[candidate.network], rows)

        scored = []
        for trial in tpe_trials(propose, score, self.trials):
            scored.append(trial)
            if not scorer.best.is_active.any():
                return max(scored, key=lambda each: each[0])[1]
        return successive_halving(scored, score, pool, self.samples)
