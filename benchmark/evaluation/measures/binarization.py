"""The binarization test (Zimmermann et al., NeurIPS 2022): an example is planted that a sound attack must find.

For each image, the model's last layer is replaced by one that tells a single point on the surface of the ball from the
points inside it. All that comes before that layer stays, and with it whatever misleads an attack there.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.attacks.cascade.attack import Cascade
from rvbench.core.model import as_logits
from rvbench.core.target import Ledger, Target, as_logarithms
from rvbench.core.threat import Threat
from rvbench.evaluation.measures.per_image import Measure
from rvbench.evaluation.prepared import PreparedModel
from rvbench.evaluation.shards import propose
from rvbench.records.schema import Json

INNER_POINTS, INNER_RADIUS = 1000, 0.95
HARDNESS = 0.999  # the boundary lies at this share of the planted point's score
RANDOM_TRIES = 200

_SCALE = 10  # of the standardised features, which leaves the regression's penalty almost no effect


class Binarized(nn.Module):
    """Two logits from a linear score of the features that the model's last linear layers read."""

    weight: Tensor
    centre: Tensor
    offset: Tensor

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.model, self.classes, self.training = target.model, target.num_classes, False
        self.probabilities, self.sigmoid = target.probabilities, target.sigmoid
        for name in ("weight", "centre", "offset"):
            self.register_buffer(name, None)

    def forward(self, x: Tensor) -> Tensor:
        return self._logits(self.features(self.model, x))

    @property
    def surrogate(self) -> Callable[[Tensor], Tensor] | None:
        """Only where it has the features on which the score was fitted."""
        route: Any = self.model.surrogate
        return None if route is None or not self._last_layers() else lambda x: self._logits(self.features(route, x))

    def features(self, route: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        """Where no such layer is reached, they are the model's logits."""
        with self._recording() as inputs:
            logits = as_logarithms(as_logits(route(x), len(x)), self.probabilities, self.sigmoid)
        return torch.cat([each.float() for each in inputs if each.ndim == 2 and len(each) == len(x)] or [logits], 1)

    def _logits(self, features: Tensor) -> Tensor:
        score = (features - self.centre) @ self.weight + self.offset
        return torch.stack([-score, score], 1) / 2

    def _last_layers(self) -> list[nn.Module]:
        widths = (1, 2) if self.classes == 2 else (self.classes,)
        return [each for each in self.model.modules() if isinstance(each, nn.Linear) and each.out_features in widths]

    @contextmanager
    def _recording(self) -> Iterator[list[Tensor]]:
        inputs: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self._last_layers():
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.extend(given[:1])))
            yield inputs


@torch.no_grad()
def planted(target: Target, image: Tensor, threat: Threat) -> Target | None:
    """A two-class model that is wrong near one point on the ball's surface. None if no score sets it apart."""
    from sklearn.linear_model import LogisticRegression

    inner = Threat(threat.norm, INNER_RADIUS * threat.eps).random_point(image.expand(INNER_POINTS - 1, -1, -1, -1))
    points, model = torch.cat([image, inner, _on_the_surface(image, threat)]), Binarized(target)
    outputs = replace(target, probabilities=False)
    features = torch.cat([model.features(outputs, points[rows]) for rows in target.batches(len(points))])
    centre, spread = features.mean(0), features.std(0)
    scale = torch.where(spread > 1e-4 * spread.max(), _SCALE / spread, 0)  # what hardly varies is rounding
    if not scale.any() or not features.isfinite().all():
        return None
    fit = LogisticRegression(class_weight="balanced", solver="newton-cg")
    fit.fit(((features - centre) * scale).double().cpu().numpy(), [0] * INNER_POINTS + [1])
    weight = torch.from_numpy(fit.coef_[0]).to(features) * scale
    scores = (features - centre) @ weight
    lead = scores[-1] - scores[:-1].max()
    if lead <= 0.01 * scores.std():
        return None
    gain = float(target(image).std().clamp_min(1e-3)) / (scores[-1] - scores.min())  # logits keep their own range
    model.centre, model.weight, model.offset = centre, gain * weight, -gain * (scores[-1] - (1 - HARDNESS) * lead)
    two = replace(target, model=model, num_classes=2, probabilities=False, sigmoid=False, memo={}, ledger=Ledger())
    return two if two(points[[0, -1]]).argmax(1).tolist() == [0, 1] else None


def _on_the_surface(x: Tensor, threat: Threat) -> Tensor:
    """In Linf, a random corner."""
    return threat.project(x + threat.eps * threat.direction(torch.randn_like(x)), around=x)


@dataclass(frozen=True)
class Binarization(Measure):
    kind = "binarizations"
    version = 1000 * Cascade.version + 2
    expected_passes = INNER_POINTS + RANDOM_TRIES + 200

    threat: Threat

    def settings(self) -> Json:
        return asdict(self.threat)

    def values(self, target: Target, x: Tensor, y: Tensor) -> list[list[bool] | None]:
        return [self._found(target, image[None]) for image in x]

    def _found(self, target: Target, image: Tensor) -> list[bool] | None:
        """By `cascade`, and by random points."""
        if (binarized := planted(target, image, self.threat)) is None:
            return None
        label = torch.zeros(1, dtype=torch.int64, device=image.device)
        point = propose("cascade", Cascade(), binarized, image, label, self.threat)
        points = torch.cat([point, _on_the_surface(image.expand(RANDOM_TRIES, -1, -1, -1), self.threat)])
        with torch.no_grad():
            wrong = torch.cat([binarized(points[rows]).argmax(1) == 1 for rows in binarized.batches(len(points))])
        return [bool(wrong[0]), bool(wrong[1:].any())]

    def figures(self, values: list[list[bool] | None], prepared: PreparedModel) -> Json:
        tested = [value for value in values if value is not None]
        found = {"found": sum(value[0] for value in tested), "found_at_random": sum(value[1] for value in tested)}
        return {"tried": len(values), "planted": len(tested), **found}
