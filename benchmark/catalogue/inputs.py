"""A source of images made to suit each model: scaled as it expects, and labelled in the order of its outputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch

from rvbench.core.errors import UserError
from rvbench.data import Dataset, as_dataset
from rvbench.data.class_lists import Classes, ClassList, read_classes
from rvbench.data.classes import is_class_number
from rvbench.data.image_files import FileImages, MixedSizes, Preprocessing
from rvbench.data.imagenet import WORDNET_ID, imagenet_classes, readable
from rvbench.evaluation.fitting import fitted
from rvbench.evaluation.labels import CLASSES_CURE, require_all_classes
from rvbench.evaluation.low_accuracy import require_plausible_accuracy
from rvbench.evaluation.misreadings import require_right_reading
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.trials import trials_of
from rvbench.models.adapters import FromLabels, adapted
from rvbench.models.named import NamedModel
from rvbench.models.traits import class_lists, is_from_hub, preprocessing_of
from rvbench.models.zero_shot import is_zero_shot, prompted


@dataclass(kw_only=True)
class Inputs:
    source: Any
    data_dir: Any = None
    resize: str | int | None = None
    classes: Classes | None = None
    n: int | None = None  # a long source in memory is read no further than this needs
    allow_low_accuracy: bool = False
    prompts: Sequence[str] = ()
    labels_suffice: bool = False  # no attack needs the model's scores
    _opened: dict[Any, Dataset] = field(default_factory=dict)

    def dataset(self) -> Dataset:
        """For rvbench's own defenses, which learn whatever labels they are given."""
        if self.resize == "model":
            raise UserError("--resize model is for --model. For a defense, give a size, like --resize 64.")
        dataset = self._open(self.resize)
        return _by_users_list(dataset, self._given) if self._given else _as_it_is(dataset)

    def suited_to(
        self, named: NamedModel, device: torch.device, batch_size: int | None = None
    ) -> tuple[NamedModel, Dataset]:
        """A user's model and its images, each in the form that the other needs."""
        dataset = self._scaled_for(named)
        if is_prompted := is_zero_shot(named.model):
            shape = dataset.test.shape  # first, since a named dataset learns its class names with its images
            names = self._given.readable_names() if self._given else list(map(readable, dataset.class_names))
            named = prompted(named, names, self.prompts, shape, device)
        sizing = Conditions(images=dataset.test, dataset="", profile="", seed=0, device=device, batch_size=batch_size)
        with trials_of(named, device, sizing.starting_batch_size(named.scaled_to)) as trials:
            named, dataset, outputs = fitted(named, dataset, trials)
            if not outputs and self.labels_suffice:
                classes = len(self._given or dataset.class_names) or int(dataset.test.labels.max()) + 1
                named = replace(named, model=adapted(named.model, FromLabels(classes)))
                named, dataset, outputs = fitted(named, dataset, trials)
            dataset = self._labelled_for(named, dataset, outputs)
            if outputs:
                require_all_classes(dataset.named_classes, outputs)
                if not is_prompted:  # its normalisation and its order of classes cannot be mistaken
                    require_right_reading(named, dataset, trials, has_classes=self._given is not None)
                if not (self.allow_low_accuracy or dataset.adversarial):
                    require_plausible_accuracy(named, dataset.test, outputs, trials)
        return named, dataset

    def _labelled_for(self, named: NamedModel, dataset: Dataset, outputs: int | None) -> Dataset:
        if self._given:
            if outputs and len(self._given) > outputs:
                raise UserError(
                    f"{self._given.source} numbers {len(self._given)} classes, but {named.name} has {outputs} "
                    "outputs. Give one name for each output, with no heading, and count from 0."
                )
            return _by_users_list(dataset, self._given)
        classes = next(_lists_of(named, dataset, outputs), None)
        if classes is None:
            return _as_it_is(dataset)
        written = dataset.written_labels()
        numbers = {name: classes.number_of(name) for name in written}
        unknown = [name for name, number in numbers.items() if number is None]
        if not unknown or _are_numbers(written):
            return _renumbered(dataset, classes, {} if unknown else numbers)
        if len(unknown) < len(written) == outputs and all(numbers[name] in (None, written[name]) for name in written):
            return _as_it_is(dataset)  # a few names are worded differently, and the others agree
        raise UserError(
            f"The images have the class {unknown[0]!r}, but {classes.source} does not, so the order of its outputs is "
            f"unknown. {CLASSES_CURE} Spell the names as the images do."
        )

    @cached_property
    def _given(self) -> ClassList | None:
        return None if self.classes is None else read_classes(self.classes)

    def _open(self, resize: str | int | Preprocessing | None) -> Dataset:
        if resize not in self._opened:
            self._opened[resize] = as_dataset(self.source, self.n, self.data_dir, resize)
        return self._opened[resize]

    def _scaled_for(self, named: NamedModel) -> Dataset:
        if self.resize != "model":
            dataset = self._open(self.resize)
            try:
                are_files = isinstance(dataset.test, FileImages)  # reads the sizes
                are_photos = are_files and not (dataset.family or dataset.adversarial)
                if not (are_photos and self.resize is None and is_zero_shot(named.model)):
                    return dataset
            except MixedSizes:
                if not is_from_hub(named.model):
                    raise
        return self._open(preprocessing_of(named))


def _lists_of(named: NamedModel, dataset: Dataset, outputs: int | None) -> Iterator[ClassList]:
    """A list of another length belongs to a part of the model, such as a backbone under a new head."""
    for names in class_lists(named.model):
        with suppress(UserError):  # an attribute of that name may hold anything
            if len(classes := ClassList.of(names, f"the model {named.name}")) == outputs:
                yield classes
    ids = [WORDNET_ID.match(name) for name in dataset.written]
    if ids and all(found and found[0] in imagenet_classes() for found in ids) and outputs == 1000:
        yield ClassList.of(list(imagenet_classes()), "ImageNet's usual order")


def _by_users_list(dataset: Dataset, classes: ClassList) -> Dataset:
    written = dataset.written_labels()
    numbers = {name: classes.number_of(name) for name in written}
    unknown = [name for name, number in numbers.items() if number is None]
    known = [name for names in classes.names.values() for name in names]
    if unknown and (not _are_numbers(written) or all(map(is_class_number, known))):
        near = get_close_matches(unknown[0], known, n=1)
        hint = f"Its nearest name is {near[0]!r:.60}" if near else f"Its first name is {known[0]!r:.60}"
        raise UserError(
            f"The images have the class {unknown[0]!r}, but {classes.source} does not. {hint}. Give each class the "
            f"name that it has in {dataset.source}."
        )
    return _renumbered(dataset, classes, {} if unknown else numbers)


def _are_numbers(written: dict[str, int]) -> bool:
    return all(map(is_class_number, written))


def _renumbered(dataset: Dataset, classes: ClassList, numbers: dict[str, Any]) -> Dataset:
    """Without `numbers` the labels are numbers already, and the list only names them."""
    if not numbers:
        return replace(_as_it_is(dataset), load_test=lambda: dataset.test, class_names=classes.readable_names())
    seen: dict[int, str] = {}
    for name, number in numbers.items():
        other = seen.setdefault(number, name)
        if other != name and not {other, name} <= set(classes.names[number]):
            raise UserError(f"{other!r} and {name!r} are both class {number} of {classes.source}. Rename one.")
    return replace(
        dataset.relabelled(numbers),
        class_names=classes.readable_names(),
        named_classes=0 if classes.has_numbers else len(classes),
        numbering=f"The classes are numbered as in {classes.source}.",
    )


def _as_it_is(dataset: Dataset) -> Dataset:
    if dataset.doubt:
        raise UserError(dataset.doubt)
    return dataset
