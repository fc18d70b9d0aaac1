"""The one form in which a model runs on some images at all: their channels, their axes, and gradients on or off."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.model import are_alike
from rvbench.core.progress import say
from rvbench.data.image_files import FileImages
from rvbench.data.images import Dataset, InColour
from rvbench.evaluation.trials import Trials
from rvbench.models.adapters import WithGradients, adapted, layouts
from rvbench.models.named import NamedModel


class Fitted(NamedTuple):
    named: NamedModel
    dataset: Dataset
    outputs: int | None  # None for a model that fails in every form


class _Form(NamedTuple):
    model: nn.Module
    takes: str
    scores: Tensor


def fitted(named: NamedModel, dataset: Dataset, trials: Trials) -> Fitted:
    """It depends on the model and the images' shape alone, so saved examples reach the model as their sources did."""
    x = dataset.test[:1][0].repeat(2, 1, 1, 1)
    forms = _working_forms(named.model, x, trials)
    if not forms and x.shape[1] == 1 and (forms := _working_forms(named.model, x.repeat(1, 3, 1, 1), trials)):
        if not isinstance(grey := dataset.test, FileImages):
            raise UserError(
                f"{named.name} takes 3 channels, but the images have 1. Convert them to RGB, as with "
                "x.repeat(1, 3, 1, 1), and an attack may change each channel. To keep its changes grey, repeat the "
                "channel at the start of forward instead."
            )
        dataset = replace(dataset, load_test=lambda: InColour(grey))
    if not forms:
        return Fitted(named, dataset, None)
    first = forms[0]
    for other in forms[1:]:
        if other.scores.shape != first.scores.shape or not are_alike(first.scores, other.scores, 1e-3):
            raise UserError(
                f"{named.name} fails on (N, C, H, W), and could take either {first.takes}, or {other.takes}. "
                "Rearrange the axes at the start of forward."
            )
    if first.takes:
        say(f"{named.name} takes {first.takes}, so it is given that.")
    return Fitted(replace(named, model=first.model), dataset, first.scores.shape[1])


def _working_forms(model: nn.Module, x: Tensor, trials: Trials) -> list[_Form]:
    """Those that work, of the first group in which any does."""
    for group in _groups_of_forms(model, x.shape[1]):
        tried = ((form, takes, trials.scores(form, x)) for form, takes in group)
        if forms := [_Form(form, takes, scores) for form, takes, scores in tried if scores is not None]:
            return forms
    return []


def _groups_of_forms(model: nn.Module, channels: int) -> Iterator[list[tuple[nn.Module, str]]]:
    both = model, adapted(model, WithGradients(model))
    yield from ([(each, "")] for each in both)
    yield from ([(adapted(each, layout), layout.takes) for layout in layouts(channels)] for each in both)
