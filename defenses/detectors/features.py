"""What detectors read from a classifier."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.defenses.networks.layers import Network, Task
from rvbench.defenses.training.data import Split


def in_batches(function: Callable[[Tensor], Sequence[Tensor]], images: Split) -> list[Tensor]:
    """Each output of `function`, for all images."""
    batches = [function(images[start : start + 250][0]) for start in range(0, len(images), 250)]
    return [torch.cat(outputs) for outputs in zip(*batches, strict=True)]


def unless_single_network(classifier: nn.Module, need: str) -> str | None:
    return None if isinstance(classifier, Network) else f"it {need} a single ResNet or ViT"


def pooled(maps: Tensor, grid: int) -> Tensor:
    """Averaged down to at most `grid` x `grid`. MPS cannot do that unless the sizes divide, so there the CPU does."""
    size = min(grid, maps.shape[2]), min(grid, maps.shape[3])
    return functional.adaptive_avg_pool2d(maps.cpu() if maps.is_mps else maps, size).to(maps.device)


def layer_vectors(classifier: nn.Module, x: Tensor, grid: int) -> list[Tensor]:
    """(B, D) for each hidden layer, then the pooled features, then the logits.

    Maps are averaged down to at most `grid` x `grid`, and tokens to their mean.
    """
    assert isinstance(classifier, Network)
    hidden = [
        pooled(output.relu(), grid).flatten(1) if output.ndim == 4 else output.mean(1)
        for output in classifier.layer_outputs(x)
    ]
    features = classifier.features(x)
    return [*hidden, features, classifier.head(features)]


@torch.no_grad()
def layer_count(classifier: nn.Module, task: Task) -> int:
    blank = next(classifier.parameters()).new_zeros(1, task.channels, task.height, task.width)
    return len(layer_vectors(classifier, blank, 1))


def principal_axes(centred: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` directions (D, d) along which the rows vary, and the standard deviation along each."""
    _, lengths, axes = torch.svd_lowrank(centred, q=min(most, *centred.shape), niter=4)
    varying = lengths >= 1e-3 * lengths[0]
    return axes[:, varying], lengths[varying] / len(centred) ** 0.5


class Fitted(nn.Module):
    """A module of named buffers that stay empty until it is fitted or loaded."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.empty(0))
