"""`torchattacks:NAME`: that library's attacks, under our threat and our judge."""

import inspect
import math
import re
from difflib import get_close_matches
from functools import cache
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.external.adapters import MeanLogits, threat_arguments
from rvbench.attacks.gradients.safe_backward import with_safe_backward
from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.seeds import draw_seed, seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image

_SUPPLIED = {"model", "eps", "max_epsilon", "norm", "n_classes", "seed", "verbose"}
_REAL_NUMBERS = {"c", "kappa", "lam", "scale"}  # although their defaults are written as whole numbers
_USE_DLR = {"APGD", "APGDT", "AutoAttack"}  # which reads the fourth-highest logit
_LOOPS = (
    *("steps", "n_restarts", "eot_iter", "n_queries", "num_iter_set", "nb_iter", "nb_sample", "noise_batch_size"),
    *("binary_search_steps", "max_iterations", "restarts", "popsize", "m", "N"),
)


class LibraryAttack(Attack):
    """Subclasses are made on demand, with the library's own arguments as their settings."""

    citation = "Kim, Torchattacks, 2020"
    name: ClassVar[str]
    measure: ClassVar[str]  # the norms that the library says it works in, if it says

    draws: int = 10  # logits averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("draws", *(name for name in _LOOPS if name in self.setting_names()))

    def __reduce__(self) -> tuple:
        """A worker process cannot import a class that was made on demand."""
        return _rebuild, (self.name, self.settings())

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        original = getattr(_library(), self.name)
        self.require_norm(f"torchattacks:{self.name}", threat.norm)
        if self.measure and NORMS[threat.norm].label not in self.measure:
            message = f"torchattacks:{self.name} works in {self.measure}, so it is a weak test of {threat.norm}."
            target.warn("other_norm", message)
        model = MeanLogits(with_safe_backward(target, x), self.draws, x.device, 4 if self.name in _USE_DLR else 2)
        try:
            # Several of these attacks reseed the global generator.
            with seeded(draw_seed()):
                points = (
                    original(model, **self.arguments(threat, target.num_classes or 10))(x.clone(), y).detach().to(x)
                )
        except Exception as error:  # the library does not check its input, so anything can come back
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"torchattacks:{self.name} failed on images of shape {tuple(x.shape[1:])} with {type(error).__name__}: "
                f"{error} Check its settings; some of that library's attacks also need three colour channels."
            ) from error
        inside = threat.contains(points, x)
        if not inside.all():
            message = f"torchattacks:{self.name} left the threat ({threat}); such points were projected into it."
            target.note("projected", message)
        projected = threat.project(torch.where(points.isfinite(), points, x), around=x)
        return torch.where(per_image(inside), points, projected)

    def arguments(self, threat: Threat, classes: int) -> dict[str, Any]:
        """What the library's constructor is given, after the model."""
        values = self.settings()
        values.update(threat_arguments(threat), max_epsilon=threat.eps)
        values.update(n_classes=min(classes, 10), seed=draw_seed())  # n_classes sets the number of targets
        if "alpha" in values:
            values["alpha"] *= threat.eps
        accepted = inspect.signature(getattr(_library(), self.name)).parameters
        return {name: value for name, value in values.items() if name in accepted}

    def expected_passes(self, target: Target) -> int:
        passes = 5100 if self.name == "AutoAttack" else math.prod(getattr(self, name, 1) for name in _LOOPS)
        return passes * (self.draws if target.randomized else 1)


def _library() -> ModuleType:
    try:
        import torchattacks
    except ImportError as error:
        raise UserError("torchattacks:NAME needs an extra: pip install 'rvbench[torchattacks]'.") from error
    return torchattacks


@cache
def attack_class(name: str) -> type[LibraryAttack]:
    library = _library()
    known = {each.lower(): each for each in sorted(library.__all__) if each not in library.__wrapper__}
    if name not in known.values():
        near = [known[match] for match in get_close_matches(name.lower(), known, n=3, cutoff=0.5)]
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        raise UserError(f"torchattacks has no attack {name!r}.{hint} Known: {', '.join(known.values())}.")
    defaults = {key: each.default for key, each in inspect.signature(getattr(library, name)).parameters.items()}
    if "alpha" in defaults:
        defaults["alpha"] /= defaults["eps"]
    settings = {
        key: float(value) if key in _REAL_NUMBERS else value
        for key, value in defaults.items()
        if key not in _SUPPLIED and isinstance(value, bool | int | float | str)
    }
    annotations = {key: type(value) for key, value in settings.items()}
    described = {"__module__": __name__, "__doc__": f"{name} of the torchattacks library.", "name": name}
    measure = ", ".join(re.findall(r"Distance Measure : (.*)", getattr(library, name).__doc__ or ""))
    own = tuple(key for key, norm in NORMS.items() if norm.label in measure)
    # An attack in none of the usual norms may still be run in them, with a warning.
    norms = own if set(own) & set(Attack.norms) else own + Attack.norms
    return type(
        name,
        (LibraryAttack,),
        {**described, "measure": measure, "norms": norms, "__annotations__": annotations, **settings},
    )


def _rebuild(name: str, settings: dict[str, Any]) -> LibraryAttack:
    return attack_class(name)(**settings)


attacks.register_family("torchattacks", attack_class)
