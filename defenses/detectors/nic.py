import warnings
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.defenses.detectors.base import Detector, Scorer, detectors
from rvbench.defenses.detectors.features import (
    Fitted,
    in_batches,
    layer_count,
    layer_vectors,
    principal_axes,
    unless_single_network,
)
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split


class OneClassSVM(Fitted):
    """scikit-learn's one-class SVM with an RBF kernel, evaluated in torch."""

    support: Tensor
    weights: Tensor
    gamma: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__("support", "weights", "gamma", "offset")

    def fit(self, points: Tensor, nu: float) -> None:
        from sklearn import svm

        self.gamma = 1 / (points.shape[1] * points.var(correction=0).clamp_min(1e-12))
        fitted = svm.OneClassSVM(nu=nu, gamma=float(self.gamma)).fit(points.cpu().numpy())
        self.support = points.new_tensor(fitted.support_vectors_)
        self.weights, self.offset = points.new_tensor(fitted.dual_coef_[0]), points.new_tensor(fitted.offset_[0])

    def log_density(self, points: Tensor) -> Tensor:
        squares = points.square().sum(1, keepdim=True) - 2 * points @ self.support.T + self.support.square().sum(1)
        return (self.weights.log() - self.gamma * squares).logsumexp(1)

    def forward(self, points: Tensor) -> Tensor:
        """The decision value, which is positive for inliers."""
        return self.log_density(points).exp() - self.offset


class Standardize(Fitted):
    """Zero mean and unit variance, then principal components if there are too many dimensions."""

    mean: Tensor
    deviation: Tensor
    axes: Tensor

    def __init__(self) -> None:
        super().__init__("mean", "deviation", "axes")

    def fit(self, points: Tensor, most: int) -> None:
        deviation = points.std(0)
        # The floor keeps a unit that hardly ever fires from outweighing all others when it does.
        self.mean, self.deviation = points.mean(0), deviation.clamp_min(0.1 * deviation.mean() + 1e-12)
        if points.shape[1] > most:
            self.axes = principal_axes(self(points), most)[0]

    def forward(self, points: Tensor) -> Tensor:
        points = (points - self.mean) / self.deviation
        return points @ self.axes if self.axes.numel() else points


class Probe(Fitted):
    """Class probabilities from one layer, by logistic regression."""

    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__("weight", "bias")

    def fit(self, points: Tensor, y: Tensor, classes: int) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(max_iter=100).fit(points.cpu().numpy(), y.cpu().numpy())
        self.weight, self.bias = points.new_zeros(classes, points.shape[1]), points.new_full((classes,), -1e4)
        present = y.unique()
        self.bias[present] = 0.0
        rows = present[-len(fitted.coef_) :]  # of two classes, scikit-learn gives the second one's row alone
        self.weight[rows], self.bias[rows] = points.new_tensor(fitted.coef_), points.new_tensor(fitted.intercept_)

    def forward(self, points: Tensor) -> Tensor:
        return (points @ self.weight.T + self.bias).softmax(1)


class InvariantScorer(Scorer):
    def __init__(self, classes: int, layers: int, grid: int) -> None:
        super().__init__()
        self.classes, self.grid = classes, grid
        self.scalers = nn.ModuleList(Standardize() for _ in range(layers))
        self.probes = nn.ModuleList(Probe() for _ in range(layers))
        self.invariants = nn.ModuleList(OneClassSVM() for _ in range(2 * layers - 1))
        self.joint_scaler, self.joint = Standardize(), OneClassSVM()

    def observations(self, layers: list[Tensor]) -> list[Tensor]:
        """What the invariants see: each layer's values, then the probes' outputs of each two consecutive layers."""
        values = [scaler(layer) for scaler, layer in zip(self.scalers, layers, strict=True)]
        opinions = [probe(value) for probe, value in zip(self.probes, values, strict=True)]
        return [*values, *(torch.cat(pair, 1) for pair in pairwise(opinions))]

    def decisions(self, layers: list[Tensor]) -> Tensor:
        return torch.stack([svm(seen) for svm, seen in zip(self.invariants, self.observations(layers), strict=True)], 1)

    def forward(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        layers = layer_vectors(classifier, x, self.grid)
        # It ranks images as minus the decision value does, but keeps its gradient where the kernel underflows.
        return layers[-1], -self.joint.log_density(self.joint_scaler(self.decisions(layers)))


@detectors.register("nic")
class NIC(Detector):
    """One-class SVMs check each layer's values, and the agreement of consecutive layers, against clean images."""

    citation = "Ma, Liu, Tao, Lee and Zhang, NDSS 2019"

    train_size: int = 10_000
    pool_grid: int = 4  # a convolutional map is averaged down to this many cells a side
    dimensions: int = 5000  # a wider layer is reduced to its principal components
    nu: float = 0.1

    profiles: ClassVar[Profiles] = {"quick": {"train_size": 9000}, "small": {"train_size": 9000}}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("pool_grid", "dimensions", "nu")
        self.require_shares("nu")

    def objection(self, classifier: nn.Module) -> str | None:
        return unless_single_network(classifier, "reads the layers of")

    def scorer(self, task: Task, classifier: nn.Module) -> InvariantScorer:
        return InvariantScorer(task.classes, layer_count(classifier, task), self.pool_grid)

    def fit(self, scorer: InvariantScorer, classifier: nn.Module, images: Split) -> None:
        layers = in_batches(lambda x: layer_vectors(classifier, x, self.pool_grid), images)
        # An SVM flatters the points it was fitted on, so the joint one gets a quarter of the images to itself.
        cut = len(images) * 3 // 4
        if len(images) < 8 or len(images.y[:cut].unique()) < 2:
            raise UserError(f"nic needs at least 8 images and 2 classes, and has {len(images)}. Raise nic.train_size.")
        first, second = [layer[:cut] for layer in layers], [layer[cut:] for layer in layers]
        for scaler, probe, layer in zip(scorer.scalers, scorer.probes, first, strict=True):
            assert isinstance(scaler, Standardize) and isinstance(probe, Probe)
            scaler.fit(layer, self.dimensions)
            probe.fit(scaler(layer), images.y[:cut], scorer.classes)
        for invariant, seen in zip(scorer.invariants, scorer.observations(first), strict=True):
            assert isinstance(invariant, OneClassSVM)
            invariant.fit(seen, self.nu)
        decisions = scorer.decisions(second)
        scorer.joint_scaler.fit(decisions, decisions.shape[1])
        scorer.joint.fit(scorer.joint_scaler(decisions), self.nu)
