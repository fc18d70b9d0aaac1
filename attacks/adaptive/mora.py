"""Model-reweighing attack: follows the members of an ensemble, whose vote may hide their gradients."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.ascent import LossAndMargin, Objective, cosine_steps, search
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.losses import cross_entropy, logit_of, margin, rivals, targeted_margin, without_class
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble, log_mean_probability
from rvbench.core.target import Target
from rvbench.core.threat import Threat

Rule = Literal["softmax", "logits", "voting"]

BETAS = (0.5, 0.0, 0.25, 0.75, 1.0)  # the members' share of the loss in each untargeted run
TEMPERATURES = {"softmax": 0.2, "logits": 0.0, "voting": 0.8}


@attacks.register("mora")
class MORA(Attack):
    """For ensembles: a loss on the members' logits, each weighted by its sway over the vote (MORA-style)."""

    citation = "Yu, Gao and Xu, NeurIPS 2022"
    version = 2

    steps: int = 100
    targets: int = 9  # targeted runs after the five untargeted ones
    draws: int = 10  # gradients averaged over a randomised model

    profiles: ClassVar[Profiles] = {"quick": {"steps": 20}}

    def __post_init__(self) -> None:
        self.require_positive("steps", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        ensemble_view, best = EnsembleView.of(target, x, self.draws), BestPoints(target, x)
        with torch.no_grad():
            wanted = rivals(ensemble_view.outputs(x).smooth.mean(0), y, self.targets)
        runs = [*((beta, None) for beta in BETAS), *((0.5, classes) for classes in wanted.T)]
        for beta, classes in runs:
            if not len(rows := best.active()):
                break
            found = search(
                ensemble_view.objective(y[rows], beta, None if classes is None else classes[rows]),
                threat.around(x[rows], exact=True),
                threat.random_point(x[rows]),
                cosine_steps(self.steps, 2.0),
                momentum=0.25,
                stop_above=best.stop_above,
            )
            best.offer(rows, found.point, found.margin)
        return best.points

    def expected_passes(self, target: Target) -> int:
        runs = len(BETAS) + min(self.targets, (target.num_classes or 10) - 1)
        routes = 2 if hasattr(target.model, "surrogate") else 1
        return runs * (self.steps + 1) * routes * (self.draws if target.randomized else 1)


def gap(logits: Tensor) -> Tensor:
    """The lead of the top logit over the second, as a constant of shape (..., 1)."""
    top = logits.detach().topk(2).values
    return (top[..., :1] - top[..., 1:]).clamp_min(1e-6)


def member_weights(terms: Tensor, log_vote: Tensor, y: Tensor, rival: Tensor, temperature: float) -> Tensor:
    """Logarithms of s_r (s_y / P_y + (1 - s_r) / P_r): how much each term's logit r moves log P_r - log P_y."""
    log_s = (temperature * terms).log_softmax(-1)
    through_label = logit_of(log_s, y) - logit_of(log_vote, y)
    through_rival = without_class(log_s, rival).logsumexp(-1) - logit_of(log_vote, rival)
    return logit_of(log_s, rival) + torch.logaddexp(through_label, through_rival)


def mora_loss(members: Tensor, smooth: Tensor, y: Tensor, rule: Rule, beta: float, wanted: Tensor | None) -> Tensor:
    """For member logits (M, ..., B, K) and the ensemble's differentiable output, which counts as one more member."""
    terms = torch.cat([members, smooth[None]])
    with torch.no_grad():
        scale = (gap(terms).amax(0) / 10).clamp_min(1)
        log_vote = log_mean_probability(members / scale)
        rival = without_class(log_vote, y).argmax(-1) if wanted is None else wanted
        log_weights = member_weights(terms, log_vote, y, rival, TEMPERATURES[rule])
        if rule != "logits":
            won = terms.argmax(-1) != y if wanted is None else terms.argmax(-1) == wanted
            log_weights.masked_fill_(won & ~won.all(0), -torch.inf)
    blend = (1 - beta) * smooth / gap(smooth) + beta * (log_weights.softmax(0)[..., None] * terms).sum(0) / scale
    return cross_entropy(blend, y) if wanted is None else targeted_margin(blend, y, wanted)


class EnsembleOutputs(NamedTuple):
    members: Tensor  # (M, draws, B, K)
    smooth: Tensor  # (draws, B, K): the ensemble's output, or a differentiable stand-in for it
    decision: Tensor  # (draws, B, K): what the model really answers


@dataclass(frozen=True)
class EnsembleView:
    """A model as members and a rule that combines them. Without an `ensemble`, it is its own only member."""

    target: Target
    draws: int
    ensemble: Ensemble | None = None
    rule: Rule = "logits"

    @classmethod
    def of(cls, target: Target, x: Tensor, draws: int) -> "EnsembleView":
        model = target.model
        if not isinstance(model, Ensemble) or not model.members_classify:
            cause = "Its members are not classifiers" if isinstance(model, Ensemble) else "It is no rvbench.Ensemble"
            target.note("mora_single", f"{cause}, so mora attacked the model as an ensemble of one.")
            return cls(target, draws)
        with torch.no_grad():
            members, decision = _members_and_decision(target, model, x)
            if not target.randomized and not _same_prediction(decision, target(x)):
                raise UserError(
                    "mora needs an ensemble whose forward(x) is combine(member_logits(x)), and this one answers "
                    "otherwise. Move any preprocessing into member_logits and the voting rule into combine."
                )
        rules: dict[Rule, Tensor] = {"softmax": log_mean_probability(members), "logits": members.mean(0)}
        matching = (rule for rule, output in rules.items() if _same_prediction(output, decision))
        return cls(target, draws, model, next(matching, "voting"))

    def objective(self, y: Tensor, beta: float, wanted: Tensor | None) -> Objective:
        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            members, smooth, decision = self.outputs(points)
            loss = mora_loss(members, smooth, y[rows], self.rule, beta, None if wanted is None else wanted[rows])
            return LossAndMargin(loss.mean(0), margin(decision.detach(), y[rows]).mean(0))

        return objective

    def outputs(self, x: Tensor) -> EnsembleOutputs:
        target, surrogate = self.target, getattr(self.target.model, "surrogate", None)
        draws = range(self.draws if target.randomized else 1)
        stand_in = torch.stack([target.through(surrogate, x) for _ in draws]) if surrogate else None
        if self.ensemble is None:
            decision = target.draws(x if stand_in is None else x.detach(), self.draws)
            smooth = decision if stand_in is None else stand_in
            return EnsembleOutputs(smooth[None], smooth, decision)
        drawn = [_members_and_decision(target, self.ensemble, x) for _ in draws]
        members, decision = torch.stack([each[0] for each in drawn], 1), torch.stack([each[1] for each in drawn])
        return EnsembleOutputs(members, self._smooth(members) if stand_in is None else stand_in, decision)

    def _smooth(self, members: Tensor) -> Tensor:
        if self.rule == "logits":
            return members.mean(0)
        return log_mean_probability(members if self.rule == "softmax" else members / gap(members))


def _members_and_decision(target: Target, ensemble: Ensemble, x: Tensor) -> tuple[Tensor, Tensor]:
    members = target.count(ensemble.member_logits(x.to(target.dtype, copy=target.writes_input)), x)
    decision = ensemble.combine(members.detach()).float()
    return members.float(), decision.clamp_min(1e-35).log() if target.probabilities else decision


def _same_prediction(first: Tensor, second: Tensor) -> bool:
    """Loose enough for half precision, and for probabilities that underflow."""
    first, second = (logits.float().log_softmax(-1).clamp_min(-15) for logits in (first, second))
    return torch.allclose(first, second, rtol=0.02, atol=0.02)
