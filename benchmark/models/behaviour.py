"""What a model does on a fixed probe: its outputs and input gradients, in a form that can be stored and compared."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rvbench.core.devices import is_out_of_memory
from rvbench.core.model import Ensemble, Guarded
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.data.images import Images

Behaviour = dict[str, list[list[float]]]  # for each kind of output or gradient, a row for each probe image

DIRECTIONS = 4  # each output and each gradient is stored as its length and this many projections
DRAWS = 32  # of a randomised model, so that a rare event shows too

# Float32 differs by about 1e-6 between processors. A gradient jumps where that moves a unit across its kink.
TOLERANCE = 1e-4
GRADIENT_TOLERANCE, KINK_TOLERANCE = 1e-3, 3e-2

Route = Callable[[Tensor], Tensor]


def probe_points(images: Images) -> Tensor:
    """Images from all over the set: clean, changed a little, more and much, and blended, which is near a boundary."""
    count = min(len(images), 16 if images.are_small else 4)
    x, _ = images[torch.arange(count) * len(images) // count]
    noise = _fixed(3, *x.shape)
    changed = x + noise[0] * 2 / 255, x + noise[1].sign() * 8 / 255, x + noise[2] * 0.3, (x + x.roll(1, 0)) / 2
    return torch.cat([x, *changed]).clamp(0, 1)


def observe(target: Target, points: Tensor) -> Behaviour:
    """Of every route through the model that the judge or an attack may take."""
    target = replace(target, ledger=Ledger())
    behaviour: Behaviour = {}
    for name, route in _routes(target).items():
        outputs, gradients = [], []
        for index, x in enumerate(points.split(min(8, target.batch_size))):
            with seeded("probe", index):
                draws = DRAWS if target.randomized and name in ("outputs", "guarded outputs") else 1
                with torch.no_grad():
                    outputs.append(_sketch(torch.stack([route(x) for _ in range(draws)], 1)))
                gradients.append(_sketch(_gradient(route, x)))
        behaviour[name], behaviour[f"gradients of the {name}"] = (
            [[float(f"{value:.7g}") for value in row] for row in torch.cat(rows).tolist()]
            for rows in (outputs, gradients)
        )
    return behaviour


def difference(one: Behaviour, other: Behaviour) -> str | None:
    """The first thing in which they differ by more than rounding."""
    for name in {**one, **other}:
        first, second = np.array(one.get(name, [])), np.array(other.get(name, []))
        if first.shape != second.shape:
            return name
        gaps, lengths = np.abs(first - second).max(1), np.maximum(first[:, 0], second[:, 0])
        if name.startswith("gradients"):
            same = (gaps <= KINK_TOLERANCE * lengths).all() and (gaps <= GRADIENT_TOLERANCE * lengths).mean() >= 0.9
        else:  # an output near 0 is still rounded like the terms that it is the sum of
            same = (gaps <= TOLERANCE * np.maximum(lengths, np.median(lengths))).all()
        if not same:
            return name
    return None


def _routes(target: Target) -> dict[str, Route]:
    def guarded(x: Tensor, column: int, surrogate: bool) -> Tensor:
        return target.guarded(x, surrogate=surrogate)[column]

    model = target.model
    routes: dict[str, Route] = {"outputs": target}
    if isinstance(model, Guarded):
        routes = {
            f"{'surrogate ' * surrogate}{name}": partial(guarded, column=column, surrogate=surrogate)
            for surrogate in (False, True)
            for column, name in enumerate(("guarded outputs", "alarms"))
        }
    if (stand_in := getattr(model, "surrogate", None)) is not None:
        routes["surrogate outputs"] = partial(target.through, stand_in)
    if target.randomized:
        routes["draws"] = lambda x: target.draws(x, 2).transpose(0, 1)
    if isinstance(model, Ensemble) and model.members_classify:
        routes["members' outputs"] = lambda x: model.member_logits(x.to(target.dtype, copy=True)).transpose(0, 1)
    return routes


def _gradient(route: Route, x: Tensor) -> Tensor:
    """Of a fixed mixture of the outputs, which no softmax can saturate. It is 0 where the model has none."""
    x = x.clone().requires_grad_()
    try:
        with torch.enable_grad():
            outputs = route(x).reshape(len(x), -1)
            return torch.autograd.grad((outputs * _fixed(outputs.shape[1]).to(outputs)).sum(), x)[0]
    except Exception as error:  # a user's backward can raise anything
        if is_out_of_memory(error):
            raise
        return torch.zeros_like(x)


def _sketch(values: Tensor) -> Tensor:
    rows = values.detach().reshape(len(values), -1).cpu().double().nan_to_num(0, 0, 0)
    return torch.cat([rows.norm(dim=1, keepdim=True), rows @ _fixed(rows.shape[1], DIRECTIONS).double()], 1)


def _fixed(*shape: int) -> Tensor:
    """Uniform in [-1, 1], from the one generator whose stream numpy promises never to change."""
    return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, shape)).float()
