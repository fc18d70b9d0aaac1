"""The interface of Croce and Hein's AutoAttack class, so that a script changes only its import."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyautoattack
import torch
from pyautoattack import checks
from safetensors.torch import load_file, save
from torch import Tensor

from rvbench.attacks.external.autoattack_stages import square_fits
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.keys import digest
from rvbench.core.model import as_logits, eval_mode, frozen
from rvbench.core.norms import NORMS
from rvbench.core.outputs import require_replaceable, write_output
from rvbench.core.radius import parse_eps
from rvbench.core.seeds import seeded
from rvbench.core.threat import Threat
from rvbench.models.description import description_of
from rvbench.models.named import as_module, tensors_of
from rvbench.options import Location

VERSIONS = ("standard", "plus", "rand", "custom", "cascade")
# The part that runs each of the authors' stages, and what their driver sets on it.
STAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "apgd-ce": ("apgd", {"loss": "ce"}),
    "apgd-dlr": ("apgd", {"loss": "dlr"}),
    "apgd-t": ("apgd_targeted", {}),
    "fab": ("fab", {"targeted": False}),
    "fab-t": ("fab", {"targeted": True, "n_restarts": 1}),
    "square": ("square", {}),
}
LEAST_CLASSES = {"apgd-dlr": 3, "apgd-t": 4}
BUDGETS = ("n_restarts", "n_iter", "n_queries", "eot_iter", "n_target_classes", "use_largereps", "p_init")


class AutoAttack:
    """The authors' versions run their attacks, whose parts `apgd`, `apgd_targeted`, `fab` and `square` can be set.

    The version `cascade` runs rvbench's own attack. By default, `device` is that of the model.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        norm: str = "Linf",
        eps: float = 0.3,
        seed: int | None = None,
        verbose: bool = True,
        attacks_to_run: Sequence[str] = (),
        version: str = "standard",
        is_tf_model: bool = False,
        device: str | torch.device | None = None,
        log_path: Location | None = None,
    ) -> None:
        if version not in VERSIONS:
            raise unknown_name("version", version, VERSIONS)
        if attacks_to_run and version != "custom":
            raise UserError(f'The version {version} has its own attacks. Give version="custom" with attacks_to_run.')
        if is_tf_model:
            raise UserError("rvbench attacks PyTorch models only. Convert the model, or use the authors' package.")
        self._module, self._threat = as_module(model), Threat(norm, parse_eps(eps, norm))
        if self._threat.norm == "l0":
            raise UserError('AutoAttack works in Linf, L2 and L1. For L0, call rvbench.evaluate with norm="l0".')
        self.model, self.norm, self.epsilon = model, NORMS[self._threat.norm].label, self._threat.eps
        self.seed, self.verbose, self.version, self.log_path = seed, verbose, version, log_path
        self.device = device or next((tensor.device for tensor in tensors_of(self._module)), None)
        authors = pyautoattack.AutoAttack(
            self.get_logits, norm=self.norm, eps=self.epsilon, version="custom" if version == "cascade" else version
        )
        self.apgd, self.apgd_targeted = authors.apgd, authors.apgd_targeted
        self.fab, self.square = authors.fab, authors.square
        self.attacks_to_run = (
            ["cascade"] if version == "cascade" else list(attacks_to_run or authors.attacks_to_run or ())
        )
        self._warned: set[str] = set()
        self._logger = self.apgd.logger = self.apgd_targeted.logger = SimpleNamespace(warning=self._warn)

    def get_logits(self, x: Tensor) -> Tensor:
        return as_logits(self._module(x), len(x))

    def clean_accuracy(self, x_orig: Tensor, y_orig: Tensor, bs: int = 250) -> float:
        with self._borrowed():
            accuracy = _mean(self._logits(x_orig, bs).argmax(1).to(y_orig) == y_orig)
        self._log(f"clean accuracy: {accuracy:.2%}")
        return accuracy

    def run_standard_evaluation(
        self, x_orig: Tensor, y_orig: Tensor, bs: int = 250, return_labels: bool = False, state_path: Any = None
    ) -> Any:
        """Each broken image's example, and every other image as it is; with `return_labels`, the model's answers too.

        With `state_path`, the same call goes on after the last stage that ended.
        """
        x_adv, y_adv, _ = self._run(self.attacks_to_run, x_orig, y_orig, bs, state_path)
        return (x_adv, y_adv) if return_labels else x_adv

    def run_standard_evaluation_individual(
        self, x_orig: Tensor, y_orig: Tensor, bs: int = 250, return_labels: bool = False
    ) -> dict[str, Any]:
        """What each attack finds alone on all the images, by its name."""
        found = {}
        for stage in self.attacks_to_run:
            started = time.perf_counter()
            x_adv, y_adv, accuracy = self._run([stage], x_orig, y_orig, bs, None)
            found[stage], seconds = (x_adv, y_adv) if return_labels else x_adv, time.perf_counter() - started
            self._log(f"robust accuracy by {stage.upper()} \t {accuracy:.2%} \t (time attack: {seconds:.1f} s)")
        return found

    def _run(self, stages: list[str], x: Tensor, y: Tensor, bs: int, state_path: Any) -> tuple[Tensor, Tensor, float]:
        if x.ndim != 4 or y.shape != x.shape[:1] or not (x.is_floating_point() and x.min() >= 0 and x.max() <= 1):
            raise UserError("Give images (N, C, H, W) in [0, 1] and N labels. Normalise inside the model.")
        with self._borrowed():
            x, y, file = x.detach(), y.to(x.device, torch.int64), state_path and Path(state_path).expanduser()
            logits = self._logits(x, bs)
            self._fit(stages, x, y, logits.shape[1])
            key = self._key(stages, x, y) if file else ""
            right = (logits.argmax(1) == y).float()
            state = {"x_adv": x.clone(), "y_adv": logits.argmax(1), "robust": right, "accuracies": right.new_empty(0)}
            accuracies, started = {"clean": _mean(right)}, time.perf_counter()
            state = _resumed(file, key, state) if file else state
            self._log(f"using {self.version} version including {', '.join(stages)}.")
            if stages != ["cascade"]:
                self._check_model(*(part[:bs].to(self.device or x.device) for part in (x, y)))
            self._log(f"initial accuracy: {accuracies['clean']:.2%}")
            for place, stage in enumerate(stages):
                if place == len(state["accuracies"]):
                    if not state["robust"].any():
                        break
                    if stage == "cascade":
                        self._cascade(x, y, bs, state)
                    else:
                        self._authors_stage(stage, x, y, bs, state)
                    state["accuracies"] = torch.cat([state["accuracies"], state["robust"].mean()[None]])
                    if file:
                        with write_output(file) as output:
                            output.write(save({key + name: part.cpu().contiguous() for name, part in state.items()}))
                accuracies[stage], seconds = float(state["accuracies"][place]), time.perf_counter() - started
                self._log(
                    f"robust accuracy after {stage.upper()}: {accuracies[stage]:.2%} (total time {seconds:.1f} s)"
                )
        checks.check_square_sr(accuracies, logger=self._logger)
        x_adv, accuracy = state["x_adv"], _mean(state["robust"])
        self._log(
            f"max {self.norm} perturbation: {self._threat.distance(x_adv, x).max():.5f}, nan in tensor: "
            f"{x_adv.isnan().sum()}, max: {x_adv.max():.5f}, min: {x_adv.min():.5f}\nrobust accuracy: {accuracy:.2%}"
        )
        return x_adv, state["y_adv"], accuracy

    def _check_model(self, x: Tensor, y: Tensor) -> None:
        if self.version != "rand":
            checks.check_randomized(self.get_logits, x, y, logger=self._logger)
        checks.check_range_output(self.get_logits, x, logger=self._logger)
        checks.check_dynamic(self.get_logits, x, logger=self._logger)

    def _authors_stage(self, stage: str, x: Tensor, y: Tensor, bs: int, state: dict[str, Tensor]) -> None:
        """Their driver would first score the clean images again, and each such draw costs a randomised model more."""
        (name, settings), device = STAGES[stage], self.device or x.device
        part, batches = getattr(self, name), state["robust"].nonzero().flatten().split(bs)
        for number, rows in enumerate(batches, 1):
            vars(part).update(settings, device=device, seed=time.time() if self.seed is None else self.seed)
            points = part.perturb(x[rows].to(device), y[rows].to(device)).detach().to(x)
            answers = self._logits(points, bs).argmax(1)
            is_broken = answers != y[rows]
            broken = rows[is_broken]
            state["x_adv"][broken], state["y_adv"][broken] = points[is_broken], answers[is_broken]
            state["robust"][broken] = 0
            self._log(f"{stage} - {number}/{len(batches)} - {len(broken)} out of {len(rows)} successfully perturbed")

    def _cascade(self, x: Tensor, y: Tensor, bs: int, state: dict[str, Tensor]) -> None:
        """On the images that have no example yet. It scores a randomised model itself, on many draws."""
        from rvbench.api.evaluate import evaluate

        rows = (state["x_adv"] == x).flatten(1).all(1)
        x, y = x[rows], y[rows]
        # By the authors' contract the model takes pixels in [0, 1], so no other normalisation is tried.
        taken: Any = {"mean": 0, "std": 1, "allow_low_accuracy": True, "device": self.device or x.device}
        result = evaluate(
            self._module, (x, y), "cascade", self.epsilon, norm=self.norm, seed=self.seed, batch_size=bs, **taken
        )
        for warning in result.warnings:
            self._warn(warning.message)
        robust = result.robust.float().to(x.device)
        state["x_adv"][rows] = points = torch.where(robust.view(-1, 1, 1, 1) == 1, x, result.x_adv.to(x))
        state["y_adv"][rows], state["robust"][rows] = self._logits(points, bs).argmax(1), robust

    def _fit(self, stages: list[str], x: Tensor, y: Tensor, classes: int) -> None:
        """Refuse now what the authors' code would fail on after its first stages."""
        cure = 'Use version="cascade", or rvbench.evaluate with attack="autoattack", which adapts that stage.'
        if not stages:
            raise UserError('There is no attack to run. Set attacks_to_run, like ["apgd-ce", "fab"].')
        if y.min() < 0 or y.max() >= classes:
            raise UserError(f"The model has {classes} classes, so the labels must be between 0 and {classes - 1}.")
        for stage in stages:
            if stage not in (*STAGES, "cascade"):
                raise unknown_name("attack", stage, (*STAGES, "cascade"))
            if classes < LEAST_CLASSES.get(stage, 2):
                raise UserError(f"{stage} needs {LEAST_CLASSES[stage]} classes, but the model has {classes}. {cure}")
            if stage == "square" and not square_fits(self._threat, *x.shape[2:]):
                raise UserError(f"The authors' Square fails in {self.norm} on images of this size. {cure}")
        for part in (self.apgd_targeted, self.fab):
            part.n_target_classes = min(part.n_target_classes, classes - 1)

    def _key(self, stages: list[str], x: Tensor, y: Tensor) -> str:
        parts = self.apgd, self.apgd_targeted, self.fab, self.square
        budgets = [vars(part).get(name) for part in parts for name in BUDGETS]
        model = description_of(self._module), tensor_digest([*tensors_of(self._module), x, y])
        return digest(model, str(self._threat), stages, budgets, self.seed)

    def _logits(self, x: Tensor, bs: int) -> Tensor:
        return torch.cat([self.get_logits(part.to(self.device or x.device)) for part in x.split(bs)]).to(x.device)

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """The authors' attacks reseed the global generator, and FAB adds to the weights' gradients."""
        module = self._module
        with torch.inference_mode(False), torch.no_grad(), seeded(self.seed), eval_mode(module), frozen(module):
            yield

    def _log(self, line: str, always: bool = False) -> None:
        if self.verbose or always:
            print(line, flush=True)
            if self.log_path:
                with Path(self.log_path).open("a", encoding="utf-8") as file:
                    print(line, file=file)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._log(f"Warning: {message}", always=True)


def _resumed(file: Path, key: str, fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    require_replaceable(file)
    if not file.exists():
        return fresh
    stored = load_file(file)
    if key + "x_adv" not in stored:
        raise UserError(f"{file} is the state of another model, images or attack. Give another state_path.")
    return {name: stored[key + name].to(part) for name, part in fresh.items()}


def _mean(values: Tensor) -> float:
    return values.cpu().double().mean().item()
