"""The linear parts of layers, in float64. The first axis of every argument is a batch of any size."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn.grad import conv2d_input


class Map(ABC):
    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        """Turn weights on the output into weights on the input, of which one row has this shape."""

    def absolute(self) -> "Map":
        """The map whose coefficients are the magnitudes of this one's."""
        return self


@dataclass
class Scale(Map):
    factor: Tensor  # it has the shape of one row of the output, to which the input is broadcast

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factor

    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        return (weights * self.factor).sum_to_size(len(weights), *shape)

    def absolute(self) -> Map:
        return Scale(self.factor.abs())


@dataclass
class Matrix(Map):
    weight: Tensor  # (inputs, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight

    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        return weights @ self.weight.T

    def absolute(self) -> Map:
        return Matrix(self.weight.abs())


@dataclass
class Convolution(Map):
    weight: Tensor
    settings: dict[str, Any]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.conv2d(x, self.weight, **self.settings)

    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        return conv2d_input((len(weights), *shape), self.weight, weights, **self.settings)

    def absolute(self) -> Map:
        return replace(self, weight=self.weight.abs())


@dataclass
class Pooling(Map):
    function: Callable[[Tensor], Tensor]  # linear, with no negative coefficient

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        with torch.enable_grad():
            x = weights.new_zeros(len(weights), *shape, requires_grad=True)
            return torch.autograd.grad(self.function(x), x, weights, create_graph=weights.requires_grad)[0]


@dataclass
class Reshape(Map):
    shape: Size

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        return weights.reshape(len(weights), *shape)


@dataclass
class Selection(Map):
    """Copies the entries `taken` of a flat input to the entries `placed` of an output that is otherwise 0."""

    taken: Tensor
    placed: Tensor
    shape: Size

    def __call__(self, x: Tensor) -> Tensor:
        return _moved(x, self.taken, self.placed, self.shape)

    def transposed(self, weights: Tensor, shape: Size) -> Tensor:
        return _moved(weights, self.placed, self.taken, shape)


def _moved(x: Tensor, taken: Tensor, placed: Tensor, shape: Size) -> Tensor:
    flat = x.new_zeros(len(x), shape.numel()).index_add_(1, placed, x.reshape(len(x), -1)[:, taken])
    return flat.view(len(x), *shape)
