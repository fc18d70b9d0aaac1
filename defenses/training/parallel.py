"""A stage whose batches are divided among processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from rvbench.core.distributed import averaged, processes
from rvbench.core.errors import UserError
from rvbench.defenses.training.stage import Batch, Stage


def require_divisible(stage: Stage, images: int) -> None:
    """Hooks and extras hold state that DDP would not keep equal in all processes."""
    if processes() == 1:
        return
    has_own_state = stage.extras is not stage.trains and stage.extras.state_dict()
    if not stage.divisible or has_own_state or stage.setup or stage.before_step or stage.after_step:
        raise UserError(
            f"The stage {stage.name!r} of this defense would train another method if its batches were divided among "
            "processes. Run it without torchrun."
        )
    if (batch := min(stage.batch_size, images)) % processes():
        raise UserError(
            f"A batch of {batch} images cannot be divided among {processes()} processes. Change --nproc-per-node "
            "or --batch-size."
        )


@contextmanager
def divided(stage: Stage) -> Iterator[Stage]:
    """The stage with gradients averaged over processes, and with batch norm taken over the whole batch."""
    if processes() == 1:
        yield stage
        return
    norms = [layer for layer in stage.trains.modules() if isinstance(layer, _BatchNorm)]
    for layer in norms:
        vars(layer)["forward"] = partial(_whole_batch_norm, layer)
    try:
        parallel = DistributedDataParallel(_Loss(stage))
        yield replace(stage, loss=parallel)
    finally:
        for layer in norms:
            del vars(layer)["forward"]


class _Loss(nn.Module):
    """DDP wants one forward call a step, while a loss calls its networks as it likes."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.trains, self.stage = stage.trains, stage

    def forward(self, batch: Batch) -> Tensor:
        return self.stage.loss(batch)


def _whole_batch_norm(layer: _BatchNorm, x: Tensor) -> Tensor:
    """What SyncBatchNorm computes, on the CPU as well."""
    if not layer.training:
        return type(layer).forward(layer, x)
    over, values = [0, *range(2, x.ndim)], x.to(torch.promote_types(x.dtype, torch.float32))
    mean = averaged(values.mean(over, keepdim=True))
    centred = values - mean
    variance = averaged(centred.square().mean(over, keepdim=True))
    if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
        count = processes() * x.numel() // x.shape[1]
        layer.num_batches_tracked += 1
        share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        # Through .data, as in torch's own kernel: an earlier pass in evaluation mode may have saved these tensors.
        layer.running_mean.data.lerp_(mean.detach().flatten(), share)
        layer.running_var.data.lerp_(variance.detach().flatten() * count / (count - 1), share)
    normalised = centred * (variance + layer.eps).rsqrt()
    if layer.affine:
        normalised = normalised * layer.weight.view_as(mean) + layer.bias.view_as(mean)
    return normalised.to(x.dtype)
