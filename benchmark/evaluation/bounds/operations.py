"""The node that stands for each of torch's low-level operations.

A rule gets the operation's arguments by name, before it runs, because it may overwrite them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from rvbench.evaluation.bounds.graph import Affine, Node, Relu, unsupported
from rvbench.evaluation.bounds.maps import Convolution, Map, Matrix, Pooling, Scale
from rvbench.evaluation.bounds.memory import MIXING, Memory

Arguments = dict[str, Any]


def _weighted_sum(memory: Memory, *parts: tuple[Tensor | float, Tensor | float]) -> Node:
    """The sum of each value times its constant factor, with broadcasting."""
    full = torch.broadcast_shapes(*(getattr(item, "shape", ()) for part in parts for item in part))
    terms: list[tuple[int, Map]] = []
    bias = memory.constant(0).expand(full[1:])
    for value, factor in parts:
        scale = memory.shared_row(memory.constant(factor).expand(full))
        if not (isinstance(value, Tensor) and memory.varies(value)):
            bias = bias + scale * memory.shared_row(memory.constant(value).expand(full))
        elif value.ndim == len(full):
            terms.append((memory.node_of(value), Scale(scale)))
        else:
            raise unsupported(MIXING)
    return Affine(full[1:], terms, bias, roundings=4)


def _add(memory: Memory, given: Arguments, sign: int = 1) -> Node:
    return _weighted_sum(memory, (given["self"], 1), (given["other"], sign * given["alpha"]))


def _subtract_from(memory: Memory, given: Arguments) -> Node:
    return _weighted_sum(memory, (given["other"], 1), (given["self"], -given["alpha"]))


def _multiply(memory: Memory, given: Arguments) -> Node:
    first, second = given["self"], given["other"]
    return _weighted_sum(memory, (first, second) if memory.varies(first) else (second, first))


def _divide(memory: Memory, given: Arguments) -> Node:
    if given.get("rounding_mode"):
        raise unsupported("div with rounding")
    return _weighted_sum(memory, (given["self"], 1 / memory.constant(given["other"])))


def _linear(memory: Memory, given: Arguments) -> Node:
    weight = given.get("alpha", 1) * memory.constant(given["mat2"])
    x, bias = (given["mat1"], given["self"]) if "mat1" in given else (given["self"], 0)
    row = memory.shared_row((given.get("beta", 1) * memory.constant(bias)).expand(len(x), weight.shape[1]))
    return Affine(row.shape, [(memory.node_of(x), Matrix(weight))], row, roundings=len(weight) + 3)


def _convolution(memory: Memory, given: Arguments) -> Node:
    x, weight = given["input"], memory.constant(given["weight"])
    if given["transposed"] or weight.ndim != 4:
        raise unsupported(f"conv{'_transpose' if given['transposed'] else ''}{weight.ndim - 2}d")
    linear = Convolution(weight, {name: given[name] for name in ("stride", "padding", "dilation", "groups")})
    shape = _output_shape(memory, linear, x)
    bias = _per_channel(memory, given["bias"], 0, shape)
    return Affine(shape, [(memory.node_of(x), linear)], bias, roundings=weight[0].numel() + 1)


def _batch_norm(memory: Memory, given: Arguments) -> Node:
    if given.get("training"):
        raise unsupported("batch_norm with the statistics of the batch")
    shape, defaults = given["input"].shape[1:], {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
    weight, bias, mean, variance = (_per_channel(memory, given[name], value, shape) for name, value in defaults.items())
    scale = weight / (variance + given["eps" if "eps" in given else "epsilon"]).sqrt()
    terms: list[tuple[int, Map]] = [(memory.node_of(given["input"]), Scale(scale))]
    return Affine(shape, terms, bias - mean * scale, roundings=12, cancelled=2 * (mean * scale).abs())


def _pooling(memory: Memory, x: Tensor, function: Callable[[Tensor], Tensor], window: int) -> Node:
    """An average of at most `window` numbers for each output."""
    shape = _output_shape(memory, Pooling(function), x)
    terms: list[tuple[int, Map]] = [(memory.node_of(x), Pooling(function))]
    return Affine(shape, terms, memory.constant(0).expand(shape), roundings=window + 2)


def _average_pool(memory: Memory, given: Arguments) -> Node:
    x, *settings = given.values()
    if (given["divisor_override"] or 1) < 0:
        raise unsupported("avg_pool2d with a negative divisor")
    return _pooling(memory, x, lambda rows: torch.ops.aten.avg_pool2d(rows, *settings), max(given["kernel_size"]) ** 2)


def _adaptive_pool(memory: Memory, given: Arguments) -> Node:
    x, size = given.values()
    return _pooling(memory, x, lambda rows: torch.nn.functional.adaptive_avg_pool2d(rows, size), x.shape[-2:].numel())


def _mean(memory: Memory, given: Arguments) -> Node:
    x, axes, keep = given["self"], given.get("dim"), given.get("keepdim", False)
    if not axes or any(axis % x.ndim == 0 for axis in axes):
        raise unsupported("mean over the images of a batch")
    return _pooling(memory, x, lambda rows: rows.mean(axes, keep), math.prod(x.shape[axis] for axis in axes))


def _output_shape(memory: Memory, linear: Map, x: Tensor) -> Size:
    return linear(memory.constant(0).expand(1, *x.shape[1:])).shape[1:]


def _per_channel(memory: Memory, values: Tensor | None, default: float, shape: Size) -> Tensor:
    return memory.constant(default if values is None else values).view(-1, *[1] * (len(shape) - 1)).expand(shape)


RULES: dict[str, Callable[[Memory, Arguments], Node]] = {
    "relu": lambda memory, given: Relu(given["self"].shape[1:], memory.node_of(given["self"])),
    "add": _add,
    "sub": lambda memory, given: _add(memory, given, -1),
    "rsub": _subtract_from,
    "neg": lambda memory, given: _weighted_sum(memory, (given["self"], -1)),
    "mul": _multiply,
    "div": _divide,
    "_to_copy": lambda memory, given: _weighted_sum(memory, (given["self"], 1)),  # a change of type may round
    "mm": _linear,
    "addmm": _linear,
    "convolution": _convolution,
    "_convolution": _convolution,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "miopen_batch_norm": _batch_norm,
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": _adaptive_pool,
    "mean": _mean,
}
