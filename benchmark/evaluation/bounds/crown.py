"""Bounds on every node of a graph over one region.

The model's own rounding is treated as a second attacker, who may move the output of each node by its rounding error.
So the bounds hold for the float32 model that the judge runs, and not only for its exact counterpart.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from rvbench.evaluation.bounds.graph import Affine, Node, Relu, sources
from rvbench.evaluation.bounds.region import Region, minimum_between, weighted

# The most numbers in one tensor of weights. A CPU is fastest while they fit its cache.
CHUNK_ON_CPU, CHUNK_ELSEWHERE = 2**18, 2**25
SLOPE_STEPS = 4

Slopes = dict[int, Tensor]  # for each ReLU, and each row of weights


class Bounds:
    def __init__(self, graph: list[Node], region: Region, values: list[Tensor]) -> None:
        """Until a node is bounded, it is taken to keep its value on the clean image."""
        self.graph, self.region, self.values = graph, region, values
        self.low, self.high = [region.low, *values[1:]], [region.high, *values[1:]]
        self.errors: dict[int, Tensor] = {}

    def propagate(self, index: int) -> None:
        """Bound a node by interval arithmetic, from the bounds on its sources."""
        node, low, high = self.graph[index], self.low, self.high
        if isinstance(node, Relu):
            low[index], high[index] = low[node.source].relu(), high[node.source].relu()
        elif isinstance(node, Affine):
            centre = node({source: (low[source] + high[source]) / 2 for source in sources(node)})
            radius = node.spread({source: (high[source] - low[source]) / 2 for source in sources(node)})
            if node.roundings:
                magnitudes = {source: high[source].maximum(-low[source]) for source in sources(node)}
                self.errors[index] = node.rounding_error(magnitudes)
                radius = radius + self.errors[index]
            low[index], high[index] = centre - radius, centre + radius

    def narrow(self, index: int, reach: Tensor) -> None:
        """Use the knowledge that a node stays within `reach` of its clean value."""
        self.low[index] = self.low[index].maximum(self.values[index] - reach)
        self.high[index] = self.high[index].minimum(self.values[index] + reach)

    def open_units(self, index: int) -> Tensor:
        """The units of a node that may have either sign. A ReLU is linear on the others."""
        return ((self.low[index] < 0) & (self.high[index] > 0)).flatten().nonzero().flatten()

    def tighten(self, index: int) -> None:
        """Bound the open units of a node by CROWN."""
        low, high = self.low[index].flatten().clone(), self.high[index].flatten().clone()
        for units, weights in self.unit_weights(index, self.open_units(index)):
            low[units] = low[units].maximum(self.minimum(index, weights))
            high[units] = high[units].minimum(-self.minimum(index, -weights))
        self.low[index], self.high[index] = low.view(self.low[index].shape), high.view(self.high[index].shape)

    def unit_weights(self, index: int, units: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunks of a node's units, each with the rows of weights that pick them out."""
        shape, widest = self.graph[index].shape, max(node.shape.numel() for node in self.graph[: index + 1])
        rows = max(1, (CHUNK_ON_CPU if units.is_cpu else CHUNK_ELSEWHERE) // widest)
        for chunk in units.split(rows) if len(units) else ():
            weights = self.region.image.new_zeros(len(chunk), shape.numel()).scatter_(1, chunk[:, None], 1)
            yield chunk, weights.view(-1, *shape)

    def minimum(self, index: int, weights: Tensor, slopes: Slopes | None = None) -> Tensor:
        """CROWN's lower bound on each weighted sum of a node's units."""
        *_, (_, on_pixels, offset) = self.substitutions(index, weights, slopes)
        return offset + self.region.minimum(on_pixels)

    def best_minimum(self, index: int, weights: Tensor) -> Tensor:
        """The same, or the bound from the intervals of a node on the way, which some networks are trained for."""
        bounds = [
            offset + (minimum_between(on_node, self.low[at], self.high[at]) if at else self.region.minimum(on_node))
            for at, on_node, offset in self.substitutions(index, weights)
        ]
        return torch.stack(bounds).amax(0)

    @torch.enable_grad()
    def tuned_minimum(self, index: int, weights: Tensor) -> Tensor:
        """CROWN's bound after gradient steps on the slopes below the ReLUs, which may be anything in [0, 1]."""
        best, slopes = weights.new_full((len(weights),), -torch.inf), {}
        for at, node in enumerate(self.graph):
            if isinstance(node, Relu):
                lower, _, _ = _lines_around_relu(self.low[node.source], self.high[node.source])
                slopes[at] = lower.expand(len(weights), *node.shape).clone().requires_grad_()
        for _ in range(SLOPE_STEPS):
            bound = self.minimum(index, weights, slopes)
            best = best.maximum(bound.detach())
            if not bound.requires_grad:  # no ReLU leads to this node
                break
            gradients = torch.autograd.grad(bound.sum(), list(slopes.values()), materialize_grads=True)
            for slope, gradient in zip(slopes.values(), gradients, strict=True):
                slope.detach().add_(gradient.sign(), alpha=1 / SLOPE_STEPS).clamp_(0, 1)
        return best

    def substitutions(
        self, index: int, weights: Tensor, slopes: Slopes | None = None
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Linear functions that lie below the weighted sums, each of one earlier node, and the last of the image.

        Each comes as the node, the weights on its units and an offset.
        """
        pending, offset = {index: weights}, weights.new_zeros(len(weights))
        while pending:
            at = max(pending)
            node, weights = self.graph[at], pending.pop(at)
            if not pending:
                yield at, weights, offset
            earlier = []
            if isinstance(node, Relu):
                lower, upper, intercept = _lines_around_relu(self.low[node.source], self.high[node.source])
                lower = slopes[at].where(intercept > 0, lower) if slopes else lower
                negative = weights.clamp(max=0)
                offset = offset + weighted(negative, intercept)
                earlier = [(node.source, (weights * lower).addcmul_(negative, upper - lower))]
            elif isinstance(node, Affine):
                offset = offset + weighted(weights, node.bias)
                if at in self.errors:
                    offset = offset - weighted(weights.abs(), self.errors[at])
                earlier = [(to, linear.transposed(weights, self.graph[to].shape)) for to, linear in node.terms]
            for source, on_source in earlier:
                pending[source] = pending[source] + on_source if source in pending else on_source


def _lines_around_relu(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slope of a line through 0 below the ReLU, and the slope and intercept of its chord, which lies above it."""
    above, below = high.clamp(min=0), low.clamp(max=0)
    upper = above / (above - below).clamp(min=torch.finfo(low.dtype).tiny)
    return (high > -low).to(low.dtype), upper, -upper * below
