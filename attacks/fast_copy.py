"""A faster copy of a model to search on. The judge never sees it.

Choices follow from the model and the hardware, never from a timing, so that a command repeats its verdicts.
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from rvbench.attacks.safe_backward import with_safe_backward
from rvbench.core.devices import has_fast_bfloat16, is_out_of_memory
from rvbench.core.model import are_same_answers
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target

Result = TypeVar("Result")

# Multiply-adds an image. Below this, casts cost more than bfloat16 saves.
_BFLOAT16_PAYS_FROM = 20_000_000


def fast_copy(target: Target, x: Tensor, *, safe_backward: bool = True) -> Target:
    """The target with batch norm folded and channels last, as far as that leaves its answers the same.

    With `safe_backward`, a model whose backward raises is wrapped so that it does not.
    """
    if "fast_copy" not in target.memo:
        with seeded("fast copy"):
            probe = torch.rand_like(x[:1].expand(4, -1, -1, -1), memory_format=torch.contiguous_format)
        model = target.model
        if any(isinstance(module, nn.Conv2d) for module in model.modules()):
            for change in (_fold_batch_norm, _use_channels_last):
                model = _if_equivalent(replace(target, model=model), change, probe)
        target.memo["fast_copy"] = model
    fast = replace(target, model=target.memo["fast_copy"])
    return with_safe_backward(fast, x) if safe_backward else fast


def bfloat16_copy(target: Target, x: Tensor) -> Target | None:
    """The fast copy in bfloat16, where that is faster still. Its logits are off by about a percent."""
    if "bfloat16_copy" not in target.memo:
        fast, halved = fast_copy(target, x, safe_backward=False), None
        if target.dtype == torch.float32 and has_fast_bfloat16(x.device):
            heavy = x.is_cuda or (attempt(lambda: _work(fast, x[:1])) or 0) >= _BFLOAT16_PAYS_FROM
            halved = attempt(lambda: _halve(fast, x[:2])) if heavy else None
        target.memo["bfloat16_copy"] = halved
    return None if target.memo["bfloat16_copy"] is None else replace(target, model=target.memo["bfloat16_copy"])


def attempt(work: Callable[[], Result]) -> Result | None:
    """Try an optional way of running a model, and return None if it does not work."""
    try:
        return work()
    except Exception as error:  # a user's model may refuse to be copied, rely on a layout, or lack a derivative
        if is_out_of_memory(error):
            raise
        return None


def uncounted_logits(target: Target, probe: Tensor) -> Tensor:
    with seeded("fast copy"), torch.no_grad():
        return replace(target, ledger=Ledger())(probe)


def _if_equivalent(target: Target, change: Callable[[Target, Tensor], None], probe: Tensor) -> nn.Module:
    def answers(model: nn.Module) -> tuple[Tensor, Tensor]:
        with seeded("fast copy"), torch.no_grad():
            return replace(target, model=model, ledger=Ledger()).guarded(probe)

    def build() -> nn.Module | None:
        changed = copy.deepcopy(target.model)
        change(replace(target, model=changed), probe)
        return changed if are_same_answers(answers(target.model), answers(changed), 1e-4) else None

    built = attempt(build)
    return target.model if built is None else built


def _calls(target: Target, probe: Tensor, kinds: tuple[type, ...]) -> list[tuple[nn.Module, Tensor, Tensor]]:
    """Each call of a layer of these kinds in one pass, with its input and output."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    handles = [
        module.register_forward_hook(lambda module, inputs, output: calls.append((module, inputs[0], output)))
        for module in target.model.modules()
        if isinstance(module, kinds)
    ]
    try:
        uncounted_logits(target, probe)
    finally:
        for handle in handles:
            handle.remove()
    return calls


def _fold_batch_norm(target: Target, probe: Tensor) -> None:
    calls = _calls(target, probe, (nn.Conv2d, nn.BatchNorm2d))
    uses = Counter(module for module, _, _ in calls)
    producers = {id(output): module for module, _, output in calls if type(module) is nn.Conv2d and uses[module] == 1}
    replacements: dict[nn.Module, nn.Module] = {}
    for norm, entering, _ in calls:
        convolution = producers.get(id(entering))
        if type(norm) is nn.BatchNorm2d and uses[norm] == 1 and norm.track_running_stats and convolution:
            replacements |= {convolution: fuse_conv_bn_eval(convolution, norm), norm: nn.Identity()}
    for parent in list(target.model.modules()):
        for name, child in parent.named_children():
            if child in replacements:
                setattr(parent, name, replacements[child].requires_grad_(False))


def _use_channels_last(target: Target, probe: Tensor) -> None:
    for module in target.model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


def _work(target: Target, image: Tensor) -> int:
    """Multiply-adds in convolutions, linear layers and the projections of attention."""
    calls = _calls(target, image, (nn.Conv2d, nn.Linear, nn.MultiheadAttention))
    return sum(
        4 * layer.embed_dim * entering.numel()
        if isinstance(layer, nn.MultiheadAttention)
        else output.numel() * cast(Tensor, layer.weight)[0].numel()
        for layer, entering, output in calls
    )


def _halve(target: Target, x: Tensor) -> nn.Module:
    halved = copy.deepcopy(target.model).bfloat16()
    uncounted_logits(replace(target, model=halved), x)
    return halved
