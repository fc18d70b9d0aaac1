"""Lower bounds on the lead of the right class, with no more work for an image than its proof needs."""

import math

import torch
from torch import Tensor

from rvbench.core.threat import Threat
from rvbench.evaluation.bounds.crown import Bounds
from rvbench.evaluation.bounds.graph import Node, Relu, evaluate, sources
from rvbench.evaluation.bounds.region import Region, weighted

FEW_UNITS = 128  # a pass that runs CROWN only on layers this small is cheap, and often enough


class Prover:
    """Images have the shape (1, C, H, W) and the type float64, and are on `device`, as the graph is."""

    def __init__(self, graph: list[Node], threat: Threat, device: torch.device) -> None:
        self.graph, self.threat, self.last = graph, threat, len(graph) - 1
        self.relu_inputs = {node.source for node in graph if isinstance(node, Relu)}
        self.reaches = self._first_reaches(device)

    def proves(self, image: Tensor, label: int) -> bool:
        leads = self._leads(image, label)
        for most_units in (0, FEW_UNITS):
            bounds = self.bounds(image, most_units)
            leads = leads[~(bounds.best_minimum(self.last, leads) > 0)]
            if not len(leads):
                return True
        bounds = Bounds(self.graph, bounds.region, bounds.values)
        for index in range(1, len(self.graph)):
            # The ReLUs ahead still count as linear here. If the proof fails even so, their bounds will hardly save it.
            if self._needs_crown(index) and (bounds.tuned_minimum(self.last, leads) <= 0).any():
                return False
            self._bound(bounds, index, math.inf)
        lowest = bounds.best_minimum(self.last, leads).maximum(bounds.tuned_minimum(self.last, leads))
        return bool((lowest > 0).all())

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

    def _leads(self, image: Tensor, label: int) -> Tensor:
        """Weights on the logits that give the right one minus each wrong one."""
        classes = torch.eye(self.graph[-1].shape.numel(), dtype=image.dtype, device=image.device)
        return (classes[label] - classes)[classes[label] == 0]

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
        for index in affine & self.relu_inputs:
            parts = []
            for _, weights in bounds.unit_weights(index, torch.arange(self.graph[index].shape.numel(), device=device)):
                *_, (_, on_pixels, offset) = bounds.substitutions(index, weights)
                rounding = weighted(weights, bounds.values[index]) - (weighted(on_pixels, grey) + offset)
                parts.append(region.reach(on_pixels) + rounding)
            reaches[index] = torch.cat(parts).view(self.graph[index].shape)
        return reaches
