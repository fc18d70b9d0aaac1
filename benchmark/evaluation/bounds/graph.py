"""A network as a list of nodes in the order of computing. The first is the image, and the last is the logits."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Size, Tensor

from rvbench.core.errors import UserError
from rvbench.evaluation.bounds.maps import Map

UNIT_ROUNDOFF = 2.0**-24  # of float32


@dataclass
class Input:
    shape: Size


@dataclass
class Relu:
    shape: Size
    source: int


@dataclass
class Affine:
    """The bias plus a linear map of each source."""

    shape: Size
    terms: list[tuple[int, Map]]
    bias: Tensor
    roundings: int  # the most that float32 makes on the way from one input to one output
    cancelled: Tensor | float = 0.0  # the size of constants that the model rounds, but that cancel in the bias

    def __call__(self, values: list[Tensor] | dict[int, Tensor]) -> Tensor:
        return sum((linear(values[source]) for source, linear in self.terms), self.bias)

    def spread(self, radii: dict[int, Tensor]) -> Tensor:
        """How far the output can move when each source moves by its radius."""
        return sum((linear.absolute()(radii[source]) for source, linear in self.terms), torch.zeros_like(self.bias))

    def rounding_error(self, magnitudes: dict[int, Tensor]) -> Tensor:
        """The worst that float32 can do to sources of at most these magnitudes, in any order of summing.

        After n roundings, a term is off by a share of at most (1 + u)^n - 1. One more is counted, which covers the
        far smaller rounding of the bounds themselves in float64.
        """
        share, underflow = (1 + UNIT_ROUNDOFF) ** (self.roundings + 1) - 1, torch.finfo(torch.float32).tiny
        return share * (self.spread(magnitudes) + self.bias.abs() + self.cancelled) + self.roundings * underflow


Node = Input | Relu | Affine


def sources(node: Node) -> Iterable[int]:
    if isinstance(node, Affine):
        return [source for source, _ in node.terms]
    return [node.source] if isinstance(node, Relu) else []


def evaluate(graph: list[Node], x: Tensor) -> list[Tensor]:
    """The value of every node."""
    values: list[Tensor] = []
    for node in graph:
        values.append(
            node(values) if isinstance(node, Affine) else values[node.source].relu() if isinstance(node, Relu) else x
        )
    return values


def unsupported(what: str) -> UserError:
    return UserError(
        f"The model cannot be certified, because it uses {what}. Bounds cover deterministic ReLU networks of linear, "
        "convolution, batch-norm and average-pooling layers with residual sums. Evaluate this one with attacks instead."
    )
