"""What the options of a command stand for: its methods, threats, images, device and store."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import torch

from rvbench.attacks import attacks
from rvbench.catalogue.inputs import Inputs
from rvbench.catalogue.methods import Chosen, configure
from rvbench.catalogue.plugins import registered_names
from rvbench.core.devices import pick_device
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.method import PROFILES
from rvbench.core.norms import NORMS
from rvbench.core.progress import say
from rvbench.core.radius import parse_eps, parse_norm, parse_number
from rvbench.core.threat import Threat
from rvbench.data import Dataset
from rvbench.defaults import default_profile
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.defenses.recipes import BaseRecipe
from rvbench.defenses.weight_files import read_weights
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.models import Model, Weights
from rvbench.evaluation.goals import Goal
from rvbench.evaluation.prepared import Conditions
from rvbench.execution.workers import Workers
from rvbench.models.named import NamedModel
from rvbench.models.series import weight_files
from rvbench.options import DEFAULTS, Names, Options, Radii
from rvbench.records.store import Store


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def name_list(values: Any) -> list[Any]:
    """Text is split at commas. Repeats are dropped."""
    parts = (part for value in as_list(values) for part in (value.split(",") if isinstance(value, str) else [value]))
    return list(dict.fromkeys(part.strip() if isinstance(part, str) else part for part in parts if str(part).strip()))


def threats_of(eps: Radii | None, norm: str) -> list[Threat]:
    norm = parse_norm(norm)
    typed = [NORMS[norm].default_eps] if eps is None else name_list(eps)
    if not typed:
        raise UserError("No radius was given. Write --eps like 8/255 or 0.031.")
    return [Threat(norm, radius) for radius in sorted({parse_eps(value, norm) for value in typed})]


def _threats(threat: Names | Mapping[str, str | float] | None, eps: Radii | None, norm: str) -> list[Threat]:
    if threat is None:
        return threats_of(eps, norm)
    if eps is not None or norm != "linf":
        raise UserError("--threat gives both the norms and the radii. Leave out --norm and --eps.")
    threats = []
    typed = [f"{norm}:{eps}" for norm, eps in threat.items()] if isinstance(threat, Mapping) else threat
    for text in name_list(typed) or [""]:
        norm, _, radius = (part.strip() for part in str(text).partition(":"))
        if not radius:
            raise UserError(f"--threat takes norms with their radii, like linf:8/255,l2:0.5, not {text!r}.")
        threats.append(Threat(norm, parse_eps(radius, norm)))
    return list(dict.fromkeys(threats))


def channel_values(flag: str, given: Any) -> Any:
    """Numbers from text such as 125.3/255,0.48. Anything but text is left as it is."""
    parts = given.strip("()[] ").replace(",", " ").replace(" / ", "/").split() if isinstance(given, str) else given
    if not isinstance(parts, list | tuple):
        return given
    try:
        return [parse_number(part) if isinstance(part, str) else part for part in parts]
    except (ValueError, ZeroDivisionError):
        raise UserError(
            f"{flag} takes a number or a fraction for each channel, like 0.49,0.48,0.45 or 125.3/255, not {given!r}."
        ) from None


class Setup:
    """`further_attacks` are those that the command runs besides the user's, which --set reaches too."""

    def __init__(self, further_attacks: Sequence[str] = (), /, **options: Unpack[Options]) -> None:
        self.options: Options = DEFAULTS | options
        given = self.options
        self.dataset_text = str(given["dataset"]) if isinstance(given["dataset"], str | os.PathLike) else ""
        self.profile = given["profile"] or default_profile(self.dataset_text)
        if self.profile not in PROFILES:
            raise unknown_name("profile", self.profile, PROFILES)
        self.mean, self.std = channel_values("--mean", given["mean"]), channel_values("--std", given["std"])
        self.goal = Goal.parse(given["target"], given["eight_bit"], given["queries"])
        self.models = as_list(given["model"])
        typed = [Path(str(file)).expanduser() for file in as_list(given["weights"])]
        self.weight_files = [file for each in typed for file in weight_files(each)]
        # Whether they are the checkpoints of one training.
        self.is_series = len(self.weight_files) > len(typed) and len(self.models) == 1 and not given["defense"]
        self.store = Store(Path(given["results"]).expanduser() if given["results"] else None)
        self.threats = _threats(given["threat"], given["eps"], given["norm"])
        self.inputs = Inputs(
            source=given["dataset"],
            data_dir=given["data_dir"],
            resize=given["resize"],
            classes=given["classes"],
            prompts=as_list(given["prompt"]),
            # A radius of 0 only asks for the clean accuracy.
            allow_low_accuracy=given["allow_low_accuracy"] or not any(threat.eps for threat in self.threats),
        )
        self._further_attacks, self._said = further_attacks, set[str]()

    @cached_property
    def defenses(self) -> list[str]:
        """The names of those that are measured."""
        return list(dict.fromkeys(registered_names(defenses, name_list(self.options["defense"]))))

    @cached_property
    def source_defense(self) -> str | None:
        source = self.options["source"]
        return source if source and (":" not in source or source in defenses.names()) else None

    @cached_property
    def methods(self) -> Chosen:
        given = self.options
        if given["attack"] is not None and not name_list(given["attack"]):
            raise UserError("No attack was given. See `rvbench list attacks`.")
        methods: dict[Any, list[Any]] = {
            defenses: [*name_list(given["defense"]), *as_list(self.source_defense)],
            detectors: name_list(given["detector"]),
            attacks: [*name_list(given["attack"]), *self._further_attacks],
        }
        return configure(methods, self.profile, given["settings"])

    @cached_property
    def defense_weights(self) -> Path | None:
        """The file that --weights gives for a defense, where there is no --model to take it."""
        if self.models:
            return None
        if self.options["model_args"] or self.mean is not None or self.std is not None:
            raise UserError("--model-arg, --mean and --std apply to --model. A defense normalises by itself.")
        if self.weight_files and (len(self.weight_files), len(self.defenses)) != (1, 1):
            raise UserError("Without --model, --weights takes one file from `rvbench train`, for one defense.")
        return next(iter(self.weight_files), None)

    @cached_property
    def whole_data(self) -> Dataset:
        return self.inputs.dataset()

    @cached_property
    def data(self) -> Dataset:
        """As a defense gets it, which must not be tested on images that it trained on."""
        weights, parted = self.defense_weights, self.whole_data.with_training_set()
        is_trained_elsewhere = parted is not self.whole_data and weights and _dataset_of(weights) != parted.name
        return self.whole_data if is_trained_elsewhere else parted

    @cached_property
    def device(self) -> torch.device:
        return pick_device(self.options["device"] or "auto")

    def engine(self) -> Engine:
        any_gpu = self.device.type == "cuda" and str(self.options["device"] or "auto") in ("auto", "cuda")
        device = torch.device("cuda") if any_gpu else self.device
        workers = Workers(count=self.options["workers"], ray_address=self.options["ray_address"], device=device)
        return Engine(self.store, workers, is_dry=self.options["dry_run"])

    def weights(self, recipe: BaseRecipe, named: Callable[[Any], NamedModel]) -> Weights:
        return Weights(recipe, named, self.device, may_train=not self.options["no_train"])

    def loaded(self, models: Sequence[Model]) -> NamedModel:
        """The only one of them, trained now if it has to be."""
        if len(models) != 1:
            raise UserError("This function takes one name. Call it once for each.")
        if failures := self.engine().run(models):
            raise failures[0].error
        return models[0].named

    def announce(self, data: Dataset) -> None:
        if (summary := data.summary()) not in self._said:
            self._said.add(summary)
            say(summary)

    def conditions(self, counts: Mapping[str, int] | None, data: Dataset | None = None) -> Conditions:
        """Where --n is not given, `counts` has the number of images by profile. Without it, all are used."""
        data, n = data or self.data, self.options["n"]
        self.announce(data)
        usual = min(counts[self.profile], len(data.test)) if counts else len(data.test)
        return Conditions(
            images=data.test.first(usual if n is None else n),
            dataset=data.name,
            named_classes=data.named_classes,
            profile=self.profile,
            seed=self.options["seed"] or 0,
            device=self.device,
            batch_size=self.options["batch_size"],
        ).with_goal(self.goal)


def _dataset_of(weights: Path) -> str:
    return read_weights(weights)[1]["dataset"]
