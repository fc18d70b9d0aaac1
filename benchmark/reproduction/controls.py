"""Changed models and attacks that only the papers' control experiments use."""

from torch import Tensor, nn

from rvbench.attacks.ascent import ascend, expected_loss
from rvbench.attacks.fgsm import FGSM
from rvbench.attacks.losses import log_odds, margin
from rvbench.attacks.pgd import PGD
from rvbench.core.model import Ensemble
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.defenses.mae.mae_ens import MaskedEnsembleDefense
from rvbench.defenses.mae.model import MaskedAdaptiveEnsemble, visible_patches
from rvbench.defenses.networks.vit import ClassTokenViT
from rvbench.evaluation.engine.models import Model
from rvbench.models.named import NamedModel


class LogOddsFGSM(FGSM):
    """The step that FGSM would take in exact arithmetic. In float32, a lead of 17 in the logits already bends it."""

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        return ascend(expected_loss(target, y, log_odds, self.draws), threat.around(x), x, [1.0])


class MarginPGD(PGD):
    """PGD on the margin, whose gradient does not fade as a model grows confident."""

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        start = threat.random_point(x) if self.random_start else x
        objective = expected_loss(target, y, margin, self.draws)
        return ascend(objective, threat.around(x), start, [self.step_size] * self.steps)


class FixedMasks(nn.Module):
    """The masked ensemble with one pair of masks for all images and all passes, which makes it deterministic."""

    masks: Tensor

    def __init__(self, model: MaskedAdaptiveEnsemble) -> None:
        super().__init__()
        self.model = model
        with seeded("fixed masks"):
            masks = visible_patches(2, model.patches.count, model.mask_ratio, next(model.parameters()).device)
        self.register_buffer("masks", masks)

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.masks[:, None].expand(-1, len(x), -1)
        return self.model.head(self.model.pooled(x, (first, second)).to(x.dtype))


class RandomMasks(nn.Module):
    """A trained ViT that sees a fresh share of the patches in each pass, as an encoder of the masked ensemble does."""

    randomized = True

    def __init__(self, model: ClassTokenViT) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        visible = visible_patches(len(x), self.model.patches.count, MaskedEnsembleDefense.mask_ratio, x.device)
        return self.model.head(self.model.features(x, visible))


class MeanLogits(nn.Module):
    """In a vote by probabilities, the least confident member supplies nearly all the gradient. Here each does."""

    def __init__(self, model: Ensemble) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.member_logits(x).mean(0)


ATTACKS = {"fgsm_log_odds": LogOddsFGSM, "pgd_margin": MarginPGD}
VIEWS: dict[str, type[nn.Module]] = {"fixed_masks": FixedMasks, "random_masks": RandomMasks, "mean_logits": MeanLogits}


def with_view(named: NamedModel, view: str) -> NamedModel:
    name, settings = _view_name(named.name, view), {**(named.settings or {}), "view": view}
    return NamedModel(name, VIEWS[view](named.model).eval(), settings=settings, changes=named.changes)


def viewed(model: Model, view: str) -> Model:
    return Model(_view_name(model.name, view), lambda: with_view(model.named, view), base=model)


def _view_name(name: str, view: str) -> str:
    return f"{name} with {view.replace('_', ' ')}"
