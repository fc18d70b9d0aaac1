"""What can be found inside a model: its logits, the network behind a purifier, and gradients meant for training."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from rvbench.attacks.gradients.fast_copy import uncounted_logits
from rvbench.core.devices import attempt
from rvbench.core.model import as_logits
from rvbench.core.seeds import seeded
from rvbench.core.target import Target


def by_image(heads: list[Tensor], images: int) -> Tensor | None:
    """Inner logits as (D, B, K), from D members or draws. None if their rows cannot be shared among the images.

    Draws may lie before the images, after them or both. In the right layout, an image's rows agree most.
    """
    if not heads:
        return None
    classes = heads[0].shape[-1]
    if all(head.shape == (images, classes) for head in heads):
        return torch.stack(heads).float()
    rows = torch.cat([head.reshape(-1, classes) for head in heads]).float()
    draws, spare = divmod(len(rows), images)
    if spare or not draws:
        return None
    runs = [run for run in range(1, draws + 1) if draws % run == 0]
    layouts = [rows.view(-1, images, run, classes).transpose(1, 2).reshape(draws, images, classes) for run in runs]
    return min(layouts, key=lambda layout: layout.detach().var(0, correction=0).sum().item())


def is_affine_in(scores: Tensor, head: Tensor) -> bool:
    """Whether the model's output is this head up to a scale, and a shift for each image or class."""

    def centred(values: Tensor) -> Tensor:
        values = values - values.mean(1, keepdim=True)
        return (values - values.mean(0) if len(values) > 1 else values).flatten()

    return scores.shape == head.shape and bool(torch.cosine_similarity(centred(scores), centred(head), dim=0) > 0.9999)


def inner_network(target: Target, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The classifier that a model calls on purified images or whose answer it changes, for plain images."""
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def note_call(module: nn.Module, inputs: tuple, output: object) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].shape == x.shape:
            logits = attempt(lambda: as_logits(output, len(x)))
            if logits is not None and logits.shape[1] == target.num_classes:
                calls[module] = inputs[0].detach().float().clone(), logits.detach().clone()

    parts = [part for part in target.model.modules() if not isinstance(part, torch.jit.ScriptModule)]
    handles = [part.register_forward_hook(note_call) for part in parts if part is not target.model]
    try:
        scores = uncounted_logits(target, x)
    finally:
        for handle in handles:
            handle.remove()

    def parts_of(module: nn.Module) -> list[nn.Module]:
        return [part for part in module.modules() if part is not module and part in calls]

    fits = {module: _normalisation(x, given) for module, (given, _) in calls.items()}
    # A network hands its own parts nothing but normalised images, where a purifier hands them changed ones.
    networks = [m for m in calls if all(_normalisation(calls[m][0], calls[part][0])[2] for part in parts_of(m))]
    purified = [network for network in networks if not fits[network][2]]
    chosen = [network for network in purified if not any(network in parts_of(other) for other in purified)]
    innermost = [module for module in calls if not parts_of(module)]
    if not chosen and len(innermost) == 1 and not is_affine_in(scores, calls[innermost[0]][1]):
        chosen = innermost
    if not chosen:
        return None

    def logits_of(module: nn.Module, points: Tensor) -> Tensor:
        scale, shift, _ = fits[module]
        return as_logits(module((points * scale + shift).to(points.dtype)), len(points))

    return lambda points: torch.stack([logits_of(module, points) for module in chosen])


def _normalisation(x: Tensor, given: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The scale and shift of each channel that turn `x` into about `given`, and whether they do so exactly."""
    axes = 0, 2, 3
    (x_spread, x_mean), (spread, mean) = (torch.std_mean(each, axes, keepdim=True) for each in (x, given))
    scale = spread / x_spread.clamp_min(1e-12)
    shift = mean - scale * x_mean
    is_exact = bool((x * scale + shift - given).abs().max() <= 1e-4 * spread.max())
    if not is_exact and (given - x).square().mean() < x.var():  # only purified, so the fit would copy its side effects
        return torch.ones_like(scale), torch.zeros_like(shift), False
    return scale, shift, is_exact


def training_copy(target: Target, x: Tensor) -> Target | None:
    """A copy whose own layers are in training mode, where a step often has a surrogate gradient.

    Layers stay in evaluation mode if they would draw random numbers or update their statistics, as dropout and batch
    norm do.
    """
    kinds = list(dict.fromkeys(type(module) for module in target.model.modules()))
    kinds = [kind for kind in kinds if _reads_training(kind)]
    twin = replace(target, model=copy.deepcopy(target.model)) if kinds else target
    for kind in kinds:
        modules = [module for module in twin.model.modules() if type(module) is kind]
        state = copy.deepcopy(dict(twin.model.named_buffers()))
        for module in modules:
            module.training = True
        if not attempt(lambda: _is_steady(twin, x, state)):  # noqa: B023
            twin.model.load_state_dict(state, strict=False)
            for module in modules:
                module.training = False
    return twin if any(module.training for module in twin.model.modules()) else None


def _reads_training(kind: type) -> bool:
    own = [parent for parent in kind.__mro__ if not parent.__module__.startswith("torch.")]
    functions = [value for parent in own for value in vars(parent).values() if inspect.isfunction(value)]
    return any("training" in inspect.unwrap(function).__code__.co_names for function in functions)


@torch.no_grad()
def _is_steady(twin: Target, x: Tensor, buffers: dict[str, Tensor]) -> bool:
    with seeded("training copy"):
        repeats = twin.randomized or torch.allclose(twin(x), twin(x), rtol=1e-4, atol=1e-5)
    return repeats and all(
        torch.equal(buffers[name], now) for name, now in twin.model.named_buffers() if name in buffers
    )
