"""A faster copy of a model to search on. The judge never sees it.

Choices follow from the model and the hardware, never from a timing, so that a command repeats its verdicts.
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from rvbench.attacks.gradients.safe_backward import with_safe_backward
from rvbench.core.devices import attempt, has_fast_bfloat16
from rvbench.core.linear import Linear, mkl_is_slow
from rvbench.core.model import Guarded, are_same_answers
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target

# Multiply-adds an image. Below this, casts cost more than bfloat16 saves.
_BFLOAT16_PAYS_FROM = 20_000_000


def fast_copy(target: Target, x: Tensor, *, safe_backward: bool = True) -> Target:
    """The target with batch norm folded, channels last and faster linear layers, if its answers stay the same.

    With `safe_backward`, a model whose backward raises is wrapped so that it does not.
    """
    if "fast_copy" not in target.memo:
        with seeded("fast copy"):
            probe = torch.rand_like(x[:1].expand(4, -1, -1, -1), memory_format=torch.contiguous_format)
        model, changes = target.model, list[Callable[[Target, Tensor], None]]()
        if any(isinstance(module, nn.Conv2d) for module in model.modules()):
            changes += [_fold_batch_norm, _use_channels_last]
        if x.is_cpu and mkl_is_slow() and any(map(_is_large_linear, model.modules())):
            changes += [_bypass_mkl]
        for change in changes:
            model = _if_equivalent(replace(target, model=model), change, probe)
        target.memo["fast_copy"] = model
    fast = replace(target, model=target.memo["fast_copy"])
    return with_safe_backward(fast, x) if safe_backward else fast


def half_types(target: Target, x: Tensor) -> list[torch.dtype]:
    """The types of 16 bits that would speed a search up, in the order to try them. float16 is finer, but overflows."""
    if target.dtype != torch.float32:
        return []
    if x.is_cuda:
        return [torch.bfloat16, torch.float16] if has_fast_bfloat16(x.device) else [torch.float16]
    if target.randomized or isinstance(target.model, Guarded) or not has_fast_bfloat16(x.device):
        return []
    if "work" not in target.memo:
        target.memo["work"] = attempt(lambda: _work(fast_copy(target, x, safe_backward=False), x[:1])) or 0
    return [torch.bfloat16] if target.memo["work"] >= _BFLOAT16_PAYS_FROM else []


def half_copy(target: Target, x: Tensor, dtype: torch.dtype) -> Target | None:
    """The fast copy in `dtype`, if it runs. In bfloat16 its logits are off by about a percent."""
    copies = target.memo.setdefault("half_copies", {})
    if dtype not in copies:
        copies[dtype] = attempt(lambda: _halve(fast_copy(target, x, safe_backward=False), x[:2], dtype))
    return None if copies[dtype] is None else replace(target, model=copies[dtype])


def drop_half_copies(target: Target) -> bool:
    """Keep the rest of the shard from the copies made so far. Returns whether there were any."""
    copies = target.memo.get("half_copies", {})
    target.memo |= {"half_copies": dict.fromkeys(copies), "has_choices": True}
    return any(model is not None for model in copies.values())


def drop_fast_copy(target: Target) -> bool:
    """Likewise for the fast copy, of which those are copies in turn."""
    copied, target.memo["fast_copy"] = target.memo.get("fast_copy", target.model), target.model
    return drop_half_copies(target) | (copied is not target.model)


def uncounted_logits(target: Target, probe: Tensor) -> Tensor:
    with seeded("fast copy"), torch.no_grad():
        return replace(target, ledger=Ledger())(probe)


def _if_equivalent(target: Target, change: Callable[[Target, Tensor], None], probe: Tensor) -> nn.Module:
    def answers(model: nn.Module) -> tuple[Tensor, Tensor]:
        with seeded("fast copy"), torch.no_grad(), true_float32(probe.device):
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


def _is_large_linear(module: nn.Module) -> bool:
    """A quantised layer may differ from a plain one only in the type of its weights."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and module.weight.numel() >= 1 << 15


def _bypass_mkl(target: Target, probe: Tensor) -> None:
    for module in filter(_is_large_linear, target.model.modules()):
        module.__class__ = Linear


def _work(target: Target, image: Tensor) -> int:
    """Multiply-adds in convolutions, linear layers and the projections of attention."""
    calls = _calls(target, image, (nn.Conv2d, nn.Linear, nn.MultiheadAttention))
    return sum(
        4 * layer.embed_dim * entering.numel()
        if isinstance(layer, nn.MultiheadAttention)
        else output.numel() * cast(Tensor, layer.weight)[0].numel()
        for layer, entering, output in calls
    )


def _halve(target: Target, x: Tensor, dtype: torch.dtype) -> nn.Module:
    halved = copy.deepcopy(target.model).to(dtype)
    uncounted_logits(replace(target, model=halved), x)
    return halved
