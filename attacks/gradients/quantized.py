"""The floating-point counterparts of torch's int8 operations, which have no derivative themselves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _linear(x: Tensor, packed: Any, *_: Any) -> Tensor:
    weight, bias = packed.unpack()
    return functional.linear(x, weight.dequantize(), None if bias is None else bias.detach())


def _convolution(x: Tensor, packed: Any, *_: Any) -> Tensor:
    weight, bias = packed.unpack()
    layout = packed.stride(), packed.padding(), packed.dilation(), packed.transpose(), packed.output_padding()
    return torch.convolution(x, weight.dequantize(), None if bias is None else bias.detach(), *layout, packed.groups())


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, *_: Any) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


# The arguments that are left over are the scale and the zero point of the output.
_COUNTERPARTS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "conv2d": _convolution,
    "conv_transpose2d": _convolution,
    "batch_norm2d": _batch_norm,
    "layer_norm": lambda x, shape, weight, bias, eps, *_: functional.layer_norm(x, shape, weight, bias, eps),
    "group_norm": lambda x, groups, weight, bias, eps, *_: functional.group_norm(x, groups, weight, bias, eps),
    "add": lambda a, b, *_: a + b,
    "mul": lambda a, b, *_: a * b,
    "matmul": lambda a, b, *_: a @ b,
    "cat": lambda tensors, dim, *_: torch.cat(tensors, dim),
    "softmax": lambda x, dim, *_: x.softmax(dim),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "relu6": lambda x, *_: functional.relu6(x),
    "hardswish": lambda x, *_: functional.hardswish(x),
    "leaky_relu": lambda x, slope, *_: functional.leaky_relu(x, slope),
    "elu": lambda x, _scale, _zero, alpha, *_: functional.elu(x, alpha),
    "dropout": lambda x, *_: x,
}


def is_quantized_operation(func: Callable) -> bool:
    return str(func).startswith("quantized.") if isinstance(func, torch._ops.OpOverloadPacket) else False


def in_floating_point(name: str, args: list, kwargs: dict) -> Tensor:
    """What `torch.ops.quantized.<name>` computes, from floating-point arguments and without rounding."""
    name = name.removesuffix("_fp16").removesuffix("_dynamic")
    has_relu = name.endswith("_relu") and name != "leaky_relu"
    name = name.removesuffix("_relu") if has_relu else name
    result = _COUNTERPARTS[name.removesuffix("_scalar")](*args, *kwargs.values())
    return result.relu() if has_relu else result
