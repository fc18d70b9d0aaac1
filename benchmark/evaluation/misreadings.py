"""A model that is far more accurate when its images are read in another way has been given them in the wrong one."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.data.images import Dataset
from rvbench.evaluation.adaptation import refuse_adaptation
from rvbench.evaluation.labels import CLASSES_CURE
from rvbench.evaluation.trials import Trials
from rvbench.models.adapters import adapted, layouts
from rvbench.models.named import NamedModel
from rvbench.models.normalization import (
    Normalize,
    is_normalized,
    normalized,
    usual_normalizations,
    watching_for_raw_pixels,
)

FIRST_LOOK = 32  # images on which another reading must do better, to be tried on the rest
FAR = 0.1  # the least gain that counts, as a share of the way from guessing to perfect
PLAINLY = 0.75  # the accuracy that another numbering needs, to overrule labels that were given as numbers
BY_CHANCE = 1e-3  # how rarely luck may give such a gain


class _Reading(NamedTuple):
    model: nn.Module
    how: str
    cure: str


def require_right_reading(named: NamedModel, dataset: Dataset, trials: Trials, *, has_classes: bool) -> None:
    """The images do not depend on --n, so a short run is checked as well as a long one."""
    if dataset.adversarial:  # they were made to fail as they are, so any change helps
        return
    images = dataset.test
    x, y = images.first(min(len(images), 128 if images.are_small else 64))[:]
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    x, y = x[order], y[order]

    def answers(model: nn.Module, rows: slice) -> Tensor:
        """-1 where the model fails. Outputs beyond the labels may mean a refusal, which larger inputs would avoid."""
        found = trials.answers(model, x[rows], int(images.labels.max()) + 1) if len(x[rows]) else None
        return torch.full_like(y[rows], -1) if found is None else found

    first, rest = slice(FIRST_LOOK), slice(FIRST_LOOK, None)
    with watching_for_raw_pixels(named.model) as raw_pixels:
        given = answers(named.model, first)
    # The weights of a library are known to want a normalisation, so there it is enough that one is not far worse.
    is_expected = bool(raw_pixels)
    if (given < 0).any() or ((given == y[first]).all() and not is_expected):
        return
    hopeful = [
        (reading, start)
        for reading in _readings(named, x, trials.device)
        if _count(start := answers(reading.model, first), y) > _count(given, y) or (is_expected and (start >= 0).all())
    ]
    # With two classes, every set of adversarial examples looks like one whose labels are swapped.
    is_poor = len(y.unique()) > 2 and _count(given, y) < len(given) / 2
    checks_labels = not has_classes and (dataset.guessed or is_poor)
    if not hopeful and not checks_labels:
        return
    probe = x[: min(FIRST_LOOK, trials.batch_size)].to(trials.device)
    with seeded("trial"):  # its answers would depend on the order of the readings
        refuse_adaptation(Target(named.model, writes_input=True), probe)
    given = torch.cat([given, answers(named.model, rest)])
    tried = [(reading, torch.cat([start, answers(reading.model, rest)])) for reading, start in hopeful]
    for reading, other in sorted(tried, key=lambda pair: -_count(pair[1], y)):
        could_be = is_expected and is_normalized(reading.model)
        if (could_be and not _beats(given, other, y)) or (_beats(other, given, y) and not _is_misled(given, y)):
            raise UserError(
                f"{named.name} gets {_count(given, y)} of {len(y)} images right as they are, and {_count(other, y)} "
                f"{reading.how}. {reading.cure}"
            )
    if checks_labels and (given >= 0).all():
        _require_right_numbering(named.name, given, y, is_guessed=dataset.guessed)


def _require_right_numbering(name: str, answers: Tensor, y: Tensor, *, is_guessed: bool) -> None:
    other = _renumbered(answers, y)
    if not _beats(other, answers, y) or not (is_guessed or _count(other, y) >= PLAINLY * len(y)):
        return
    cure = (
        "Make each label the number of the model's output for that class, counted from 0. If the labels are that "
        "already, confirm it with --classes FILE, which has a name for each output."
    )
    raise UserError(
        f"{name} gets {_count(answers, y)} of {len(y)} images right, and {_count(other, y)} if the classes are "
        f"numbered in another order. {CLASSES_CURE if is_guessed else cure}"
    )


def _readings(named: NamedModel, x: Tensor, device: torch.device) -> Iterator[_Reading]:
    for layout in layouts(x.shape[1]):
        cure = f"rvbench gives every source to a model as (N, C, H, W). Start forward with x = {layout.code}."
        yield _Reading(adapted(named.model, layout), f"if it takes {layout.takes}", cure)
    if is_normalized(named.model) or hasattr(named.model, "robustbench_figures"):
        return
    for mean, std in usual_normalizations(x):
        flags = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
        cure = (
            "Give the --mean and --std that it was trained with. If it takes pixels in [0, 1] as they are, say so "
            "with --mean 0 --std 1."
        )
        yield _Reading(normalized(named.model, Normalize(mean, std).to(device)), f"with {flags}", cure)


def _count(answers: Tensor, y: Tensor) -> int:
    return int((answers == y[: len(answers)]).sum())


def _chance(answers: Tensor, y: Tensor) -> float:
    """The accuracy of these answers in a random order. One answer for all images does no better than that."""
    return int((answers[:, None] == y).sum()) / len(y) ** 2


def _lead(answers: Tensor, y: Tensor) -> float:
    """The accuracy above chance, as a share of what the right answers would have above it."""
    return (_count(answers, y) / len(y) - _chance(answers, y)) / (1 - _chance(y, y) or 1)


def _beats(better: Tensor, worse: Tensor, y: Tensor) -> bool:
    """By a sign test on the images that only one of them gets right."""
    if _lead(better, y) - _lead(worse, y) < FAR:
        return False
    from scipy.special import bdtr

    gained, lost = int(((better == y) & (worse != y)).sum()), int(((better != y) & (worse == y)).sum())
    return bool(bdtr(lost, gained + lost, 0.5) < BY_CHANCE)


def _is_misled(answers: Tensor, y: Tensor) -> bool:
    """A wrong reading leaves a model guessing. To do worse takes adversarial examples, or wrong labels."""
    from scipy.special import bdtr

    return bool(bdtr(_count(answers, y), len(y), _chance(answers, y)) < BY_CHANCE)


def _renumbered(answers: Tensor, y: Tensor) -> Tensor:
    """Each half of the answers under the numbering that suits the other half best."""
    from scipy.optimize import linear_sum_assignment

    classes, places = torch.stack([answers, y]).unique(return_inverse=True)
    result, even = answers.clone(), torch.arange(len(y)) % 2 == 0
    for half in (even, ~even):
        counts = 0.5 * torch.eye(len(classes))  # a class keeps its number unless an image says otherwise
        counts.index_put_(tuple(places[:, ~half]), torch.ones(()), accumulate=True)
        numbers = classes[linear_sum_assignment(counts.numpy(), maximize=True)[1]]
        result[half] = numbers[places[0, half]]
    return result
