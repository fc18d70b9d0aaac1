"""A linear layer that is two to three times as fast on AMD's processors with AVX-512."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below either, oneDNN's cost of rearranging the weights outweighs the gain.
_LEAST_ROWS, _LEAST_MULTIPLY_ADDS = 128, 16_000_000


@cache
def mkl_is_slow() -> bool:
    """torch multiplies float32 matrices with MKL, which uses AVX-512 only on Intel's processors."""
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(features.get("avx512_f") and features.get("sse4a"))


class Linear(nn.Linear):
    """Runs as a convolution where that is faster, since torch gives convolutions to oneDNN."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.numel() // self.in_features
        is_large = rows >= _LEAST_ROWS and rows * self.weight.numel() >= _LEAST_MULTIPLY_ADDS
        is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (input.is_cpu and is_large and is_float32 and mkl_is_slow()):
            return super().forward(input)
        column = input.contiguous().view(1, rows, 1, -1).permute(0, 3, 1, 2)
        # Dilation does nothing to a kernel of one pixel, but keeps torch from handing that case back to MKL.
        output = functional.conv2d(column, self.weight[..., None, None], self.bias, dilation=(1, 2))
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
