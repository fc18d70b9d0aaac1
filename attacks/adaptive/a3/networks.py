"""Networks that stand in for a defense while it is attacked: BPDA, layer removal and the model's own surrogate."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.devices import is_out_of_memory
from rvbench.core.target import Target

_PROBED_IMAGES = 64
_FITTING_PIXELS, _FITTING_STEPS = 1024, 780  # as many steps as the published 5 epochs
_EXACTNESS = 0.1  # more than a tie-break, so that a changed forward pass must cause more errors to be chosen


@dataclass(frozen=True)
class SearchNetwork:
    target: Target  # shares the defense's ledger
    changes: str = ""
    exact: bool = True  # its forward pass is the defense's own


@dataclass(frozen=True)
class ModelPart:
    name: str
    module: nn.Module
    removable: bool
    substitutes: Mapping[str, nn.Module]  # for the backward pass; none if the stage has a gradient of its own


class BPDA(nn.Module):
    """The stage's own output, with the gradient of a substitute (Athalye et al., 2018)."""

    def __init__(self, stage: nn.Module, substitute: nn.Module) -> None:
        super().__init__()
        self.stage, self.substitute = stage, substitute

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            output = self.stage(x.detach().clone())
        if not x.requires_grad:
            return output
        smooth = self.substitute(x)
        return output + (smooth - smooth.detach())


class CycledChannels(nn.Module):
    """The identity, with channels repeated or dropped to give `channels` of them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        return x[:, torch.arange(self.channels, device=x.device) % x.shape[1]]


class SurrogateOf(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.surrogate(x)


def choose_networks(target: Target, x: Tensor, score: Callable[[SearchNetwork], float]) -> list[SearchNetwork]:
    """The networks worth attacking, the best first. One of them always has the defense's own forward pass."""
    stages, scores = stages_of(target, x), dict[str, float]()

    def scored(network: SearchNetwork) -> float:
        if network.changes not in scores:
            scores[network.changes] = score(network) + _EXACTNESS * network.exact
        return scores[network.changes]

    def improved(edits: dict[str, str], stage: ModelPart, options: list[str]) -> dict[str, str]:
        variants = [edits, *(edits | {stage.name: option} for option in options)]
        return max(variants, key=lambda variant: scored(assemble(target, stages, variant)))

    edits = {stage.name: "identity" for stage in stages if stage.substitutes}
    for stage in stages:
        if len(stage.substitutes) > 1:
            edits = improved(edits, stage, list(stage.substitutes))
    exact = assemble(target, stages, edits)
    for stage in stages:
        if stage.removable:
            edits = improved(edits, stage, ["removed"])
    reduced = assemble(target, stages, edits)
    networks = [exact] if reduced.exact else [exact, reduced]
    if hasattr(target.model, "surrogate"):
        networks.append(SearchNetwork(replace(target, model=SurrogateOf(target.model)), "its surrogate", exact=False))
    return sorted(networks, key=scored, reverse=True) if len(networks) > 1 else networks


def assemble(target: Target, stages: list[ModelPart], edits: Mapping[str, str]) -> SearchNetwork:
    """`edits` maps a stage's name to that of a substitute, or to "removed"."""
    if not edits:
        return SearchNetwork(target)
    modules, changes = [], []
    for stage in stages:
        if (edit := edits.get(stage.name)) is None:
            modules.append(stage.module)
        elif edit == "removed":
            changes.append(f"{stage.name} removed")
        else:
            modules.append(BPDA(stage.module, stage.substitutes[edit]))
            changes.append(f"BPDA by {edit} for {stage.name}")
    # Without its last stage, a model no longer ends in a softmax.
    probabilities = target.probabilities and edits.get(stages[-1].name) != "removed"
    network = replace(target, model=nn.Sequential(*modules), probabilities=probabilities)
    return SearchNetwork(network, ", ".join(changes), exact="removed" not in edits.values())


def stages_of(target: Target, x: Tensor) -> list[ModelPart]:
    """The parts of a model that is a plain nn.Sequential, as probed on some of `x`."""
    if not _is_sequence(target.model):
        return []
    x = x[: min(_PROBED_IMAGES, target.batch_size)]
    target.count(x.new_zeros(()), x)
    return list(_probe(target.model, x.to(target.dtype), ""))


def _is_sequence(module: nn.Module) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward and not hooked


def _probe(sequence: Any, inputs: Any, prefix: str) -> Iterator[ModelPart]:
    for index, module in enumerate(sequence):
        name = f"stage {prefix}{index} ({type(module).__name__})"
        with torch.no_grad():
            outputs = module(inputs.clone() if isinstance(inputs, Tensor) else inputs)
        if not all(isinstance(each, Tensor) and each.is_floating_point() for each in (inputs, outputs)):
            yield ModelPart(name, module, False, {})
        elif _has_gradient(module, inputs):
            yield ModelPart(name, module, inputs.shape == outputs.shape, {})
        elif _is_sequence(module):
            yield from _probe(module, inputs, f"{prefix}{index}.")
        else:
            yield ModelPart(name, module, inputs.shape == outputs.shape, _substitutes(inputs, outputs))
        inputs = outputs


@torch.enable_grad()
def _has_gradient(module: nn.Module, inputs: Tensor) -> bool:
    inputs = inputs.detach().requires_grad_()
    try:
        outputs = module(inputs.clone())
        (gradient,) = torch.autograd.grad(outputs, inputs, torch.randn_like(outputs))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return bool(gradient.isfinite().all() and gradient.any())


def _substitutes(inputs: Tensor, outputs: Tensor) -> dict[str, nn.Module]:
    if not inputs.ndim == outputs.ndim == 4 or inputs.shape[2:] != outputs.shape[2:]:
        return {"identity": nn.Identity()} if inputs.shape == outputs.shape else {}
    before, after = inputs.shape[1], outputs.shape[1]
    hidden = max(before, after, 8)
    two_layers = nn.Sequential(nn.Conv2d(before, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, after, 1))
    return {
        "identity": CycledChannels(after),
        "a fitted convolution": _fitted(nn.Conv2d(before, after, 1), inputs, outputs),
        "two fitted convolutions": _fitted(two_layers, inputs, outputs),
    }


@torch.enable_grad()
def _fitted(substitute: nn.Module, inputs: Tensor, outputs: Tensor) -> nn.Module:
    """A 1 x 1 convolution sees pixels one by one, so a sample of them is enough."""
    pixels = torch.randint(inputs[:, 0].numel(), (_FITTING_PIXELS,), device=inputs.device)
    given, wanted = (each.transpose(0, 1).flatten(1)[None, :, pixels, None].float() for each in (inputs, outputs))
    optimizer = torch.optim.Adam(substitute.to(inputs.device).parameters(), lr=0.01)
    for _ in range(_FITTING_STEPS):
        optimizer.zero_grad()
        functional.mse_loss(substitute(given), wanted).backward()
        optimizer.step()
    return substitute.to(inputs.dtype).requires_grad_(False)
