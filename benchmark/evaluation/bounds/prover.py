"""Lower bounds on the lead of the right class, with no more work for an image than its proof needs."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.threat import Threat
from rvbench.evaluation.bounds.crown import Bounds
from rvbench.evaluation.bounds.graph import Node, Relu, evaluate, sources
from rvbench.evaluation.bounds.region import Region, weighted

FEW_UNITS = 128  # a pass that runs CROWN only on layers this small is cheap, and often enough
MOST_WORK = 2**35  # units of the first ReLUs, times those of the widest layer up to them


class Prover:
    """Images have the shape (1, C, H, W) and the type float64, and are on `device`, as the graph is."""

    def __init__(self, graph: list[Node], threat: Threat, device: torch.device) -> None:
        self.graph, self.threat, self.last = graph, threat, len(graph) - 1
        self.relu_inputs = {node.source for node in graph if isinstance(node, Relu)}
        self.reaches = self._first_reaches(device)

    def proves(self, image: Tensor, label: int) -> bool:
        rivals = torch.arange(self.graph[-1].shape.numel(), device=image.device)
        rivals = rivals[rivals != label]

        def lowest(minimum: Callable[[int, Tensor], Tensor]) -> Tensor:
            return torch.cat([minimum(self.last, leads) for leads in self._leads(bounds, label, rivals)])

        for most_units in (0, FEW_UNITS):
            bounds = self.bounds(image, most_units)
            rivals = rivals[~(lowest(bounds.best_minimum) > 0)]
            if not len(rivals):
                return True
        bounds = Bounds(self.graph, bounds.region, bounds.values)
        for index in range(1, len(self.graph)):
            # The ReLUs ahead still count as linear here. If the proof fails even so, their bounds will hardly save it.
            if self._needs_crown(index) and (lowest(bounds.tuned_minimum) <= 0).any():
                return False
            self._bound(bounds, index, math.inf)
        return bool((lowest(bounds.best_minimum).maximum(lowest(bounds.tuned_minimum)) > 0).all())

    def bounds(self, image: Tensor, most_units: float = math.inf) -> Bounds:
        """Bounds on all nodes: by CROWN before a ReLU with at most so many units of open sign, else by intervals."""
        bounds = Bounds(self.graph, Region(self.threat, image), evaluate(self.graph, image))
        for index in range(1, len(self.graph)):
            self._bound(bounds, index, most_units)
        return bounds

    def _bound(self, bounds: Bounds, index: int, most_units: float) -> None:
        bounds.propagate(index)
        if index in self.reaches:
            bounds.narrow(index, self.reaches[index])
        elif self._needs_crown(index) and len(bounds.open_units(index)) <= most_units:
            bounds.tighten(index)

    def _needs_crown(self, index: int) -> bool:
        return index in self.relu_inputs and index not in self.reaches

    def _leads(self, bounds: Bounds, label: int, rivals: Tensor) -> Iterator[Tensor]:
        """Weights on the logits that give the right one minus each rival, in chunks that bound the memory."""
        for _, weights in bounds.unit_weights(self.last, rivals):
            weights.neg_()[:, label] = 1
            yield weights

    def _first_reaches(self, device: torch.device) -> dict[int, Tensor]:
        """How far the inputs of the first ReLUs can move. They are affine in the image, so one answer serves all."""
        grey = torch.full((1, *self.graph[0].shape), 0.5, dtype=torch.float64, device=device)
        region = Region(self.threat, grey)
        # The rounding errors must hold for every image.
        bounds = Bounds(self.graph, Region(Threat("linf", 1), grey), evaluate(self.graph, grey))
        affine, reaches = {0}, {}
        for index, node in enumerate(self.graph):
            if not isinstance(node, Relu) and affine.issuperset(sources(node)):
                affine.add(index)
                bounds.propagate(index)
        sizes = [node.shape.numel() for node in self.graph]
        if sum(sizes[index] * max(sizes[: index + 1]) for index in affine & self.relu_inputs) > MOST_WORK:
            raise UserError(
                "The model's first layer is too large to certify: bounding it would take hours. Proofs are for small "
                "networks on images such as those of CIFAR-10. Use `rvbench run` for an upper bound."
            )
        for index in affine & self.relu_inputs:
            parts = []
            for _, weights in bounds.unit_weights(index, torch.arange(self.graph[index].shape.numel(), device=device)):
                *_, (_, on_pixels, offset) = bounds.substitutions(index, weights)
                rounding = weighted(weights, bounds.values[index]) - (weighted(on_pixels, grey) + offset)
                parts.append(region.reach(on_pixels) + rounding)
            reaches[index] = torch.cat(parts).view(self.graph[index].shape)
        return reaches
