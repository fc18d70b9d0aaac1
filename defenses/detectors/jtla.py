import math
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.losses import logit_of, without_class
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

Fusion = Literal["fisher", "harmonic"]

SMALLEST_P = 1e-16


def neighbour_count(images: int) -> int:
    return math.ceil(images**0.4)


def nearest_others(points: Tensor, count: int) -> Tensor:
    """The rows (N, count) nearest to each point by cosine, without the point itself."""
    unit = functional.normalize(points)
    return (unit @ unit.T).fill_diagonal_(-torch.inf).topk(count).indices


def neighbourhood_preserving_axes(centred: Tensor, dimensions: int) -> Tensor:
    """The directions (D, d) in which each point stays closest to the mix of neighbours that best rebuilds it."""
    axes, deviations = principal_axes(centred, 4 * dimensions)
    points = centred @ axes
    offsets = points[nearest_others(points, neighbour_count(len(points)))] - points[:, None]
    gram = offsets @ offsets.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-3 * diagonal.sum(1, keepdim=True) + 1e-12  # neighbours may outnumber dimensions
    mix = torch.linalg.solve(gram, torch.ones_like(diagonal))
    # Whitening turns the generalised eigenproblem into an ordinary one.
    scales = deviations.clamp_min(1e-12)
    residuals = ((mix / mix.sum(1, keepdim=True))[:, :, None] * offsets).sum(1) / scales
    return (axes / scales) @ torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, :dimensions]


def multinomial_statistic(counts: Tensor, shares: Tensor) -> Tensor:
    """T = sum of n log(n / (k pi)) for counts (B, L, K) under each class's shares (C, L, K): shape (C, B, L)."""
    fit = torch.einsum("blk,clk->cbl", counts, shares.log())
    return torch.xlogy(counts, counts / counts.sum(-1, keepdim=True)).sum(-1) - fit


def p_values(statistics: Tensor, null: Tensor) -> Tensor:
    """For (B, L): the share of `null` (N, L) that is at least as large, in each layer and in each pair of layers."""
    # Equal counts are common, and must tie whichever way their sums were rounded.
    as_large = (statistics[:, :, None] - 1e-3 <= null.T).float()
    first, second = torch.triu_indices(null.shape[1], null.shape[1], device=null.device)
    return ((as_large @ as_large.mT)[:, first, second] / max(1, len(null))).clamp_min(SMALLEST_P)


def fuse(p: Tensor, fusion: Fusion) -> Tensor:
    """log q, over the last dimension."""
    return p.log().sum(-1) if fusion == "fisher" else -p.reciprocal().mean(-1).log()


class LayerIndex(Fitted):
    """The fitting images in one layer's reduced space."""

    mean: Tensor
    axes: Tensor
    points: Tensor

    def __init__(self) -> None:
        super().__init__("mean", "axes", "points")

    def fit(self, vectors: Tensor, dimensions: int) -> None:
        self.mean = vectors.mean(0)
        self.axes = neighbourhood_preserving_axes(vectors - self.mean, dimensions)
        self.points = functional.normalize((vectors - self.mean) @ self.axes)

    def forward(self, vectors: Tensor) -> Tensor:
        """Cosines (B, N) with the fitting images."""
        return functional.normalize((vectors - self.mean) @ self.axes) @ self.points.T


class CountTest(Fitted):
    """How typical neighbour counts are of each group of fitting images: those of one label, or of one prediction."""

    groups: Tensor
    shares: Tensor
    null: Tensor

    def __init__(self, fusion: Fusion) -> None:
        super().__init__("shares", "null")
        self.register_buffer("groups", torch.empty(0, dtype=torch.long))
        self.fusion = fusion

    def fit(self, counts: Tensor, groups: Tensor) -> None:
        classes = counts.shape[-1]
        prior = counts.new_full((classes, classes), 0.1 / classes).fill_diagonal_(1 - 0.1 * (classes - 1) / classes)
        totals = torch.einsum("nc,nlk->clk", functional.one_hot(groups, classes).float(), counts) + prior[:, None]
        self.groups, self.shares = groups, totals / totals.sum(-1, keepdim=True)
        self.null = multinomial_statistic(counts, self.shares)[groups, torch.arange(len(groups), device=groups.device)]

    def forward(self, counts: Tensor) -> Tensor:
        """log q under each group: (B, C)."""
        statistics = multinomial_statistic(counts, self.shares)
        by_group = [p_values(each, self.null[self.groups == group]) for group, each in enumerate(statistics)]
        return fuse(torch.stack(by_group, 1), self.fusion)


class NeighbourScorer(Scorer):
    def __init__(self, classes: int, layers: int, grid: int, fusion: Fusion) -> None:
        super().__init__()
        self.classes, self.grid = classes, grid
        self.indices = nn.ModuleList(LayerIndex() for _ in range(layers))
        self.by_label, self.by_prediction = CountTest(fusion), CountTest(fusion)

    def layers(self, classifier: nn.Module, x: Tensor) -> list[Tensor]:
        return [x.flatten(1), *layer_vectors(classifier, x, self.grid)]

    def count(self, neighbour_labels: Tensor) -> Tensor:
        """Labels (B, L, k) as counts (B, L, K)."""
        counts = torch.zeros(*neighbour_labels.shape[:2], self.classes, device=neighbour_labels.device)
        return counts.scatter_add_(2, neighbour_labels, counts.new_ones(neighbour_labels.shape))

    def forward(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, score, _ = self._read(classifier, x)
        return logits, score

    def surrogate(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """The exact score, with the gradient of a soft vote among each layer's neighbours against the prediction."""
        logits, score, layers = self._read(classifier, x)
        agrees = self.by_label.groups == logits.argmax(1, keepdim=True)
        dissent = torch.zeros_like(score)
        for cosines, nearest in layers:
            # A kernel about as wide as the neighbourhood that is counted.
            votes = cosines / (nearest.mean(1) - nearest.amin(1)).clamp_min(1e-4)[:, None]
            against = votes.masked_fill(agrees, -1e9).logsumexp(1) - votes.masked_fill(~agrees, -1e9).logsumexp(1)
            dissent = dissent + functional.softplus(against).asinh() / len(layers)
        return logits, score + self.clean_scores.std() * (dissent - dissent.detach())

    def _read(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """Logits, the score and, for each layer, the cosines with all fitting images and with the nearest."""
        layers, labels = self.layers(classifier, x), self.by_label.groups
        cosines = [index(layer) for index, layer in zip(self.indices, layers, strict=True)]
        nearest = [each.detach().topk(neighbour_count(len(labels)), sorted=False) for each in cosines]
        counts = self.count(labels[torch.stack([each.indices for each in nearest], 1)])
        predicted = layers[-1].argmax(1)
        rival = without_class(self.by_label(counts), predicted).amax(1)
        score = rival - logit_of(self.by_prediction(counts), predicted)
        return layers[-1], score, [(each, near.values) for each, near in zip(cosines, nearest, strict=True)]


@detectors.register("jtla")
class JTLA(Detector):
    """Tests, in all layers together, whether an image's neighbours suit another class better than its prediction."""

    citation = "Raghuram, Chandrasekaran, Jha and Banerjee, ICML 2021"

    train_size: int = 10_000
    pool_grid: int = 4  # a convolutional map is averaged down to this many cells a side
    dimensions: int = 64  # of each layer after the projection
    p_fusion: Fusion = "fisher"

    profiles: ClassVar[Profiles] = {
        "quick": {"train_size": 2000, "dimensions": 48},
        "small": {"train_size": 5000, "dimensions": 48},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("pool_grid", "dimensions")

    def objection(self, classifier: nn.Module) -> str | None:
        return unless_single_network(classifier, "reads the layers of")

    def scorer(self, task: Task, classifier: nn.Module) -> NeighbourScorer:
        return NeighbourScorer(task.classes, 1 + layer_count(classifier, task), self.pool_grid, self.p_fusion)

    def fit(self, scorer: NeighbourScorer, classifier: nn.Module, images: Split) -> None:
        if len(images) < 8:
            raise UserError(f"jtla needs at least 8 images, and has {len(images)}. Raise jtla.train_size.")
        layers, neighbours = in_batches(lambda x: scorer.layers(classifier, x), images), []
        for index, layer in zip(scorer.indices, layers, strict=True):
            assert isinstance(index, LayerIndex)
            index.fit(layer, self.dimensions)
            neighbours.append(nearest_others(index.points, neighbour_count(len(images))))
        counts = scorer.count(images.y[torch.stack(neighbours, 1)])
        scorer.by_label.fit(counts, images.y.clone())
        scorer.by_prediction.fit(counts, layers[-1].argmax(1))
