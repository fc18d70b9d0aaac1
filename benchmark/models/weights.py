"""Putting a checkpoint's tensors into a model: all of them, or none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rvbench.core.errors import UserError
from rvbench.models.checkpoints import ACCURACY_KEYS, under_prefix
from rvbench.models.model_files import Unbuilt, runs_code
from rvbench.models.tracebacks import describe_error

WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to names


def load_strictly(model: nn.Module, saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Returns what was loaded, by the model's names."""
    state = model.state_dict(keep_vars=True)
    # Notes such as the epoch may sit among the tensors.
    saved = {
        str(key): value
        for key, value in saved.items()
        if key in state or (isinstance(value, Tensor) and key not in ACCURACY_KEYS) or str(key).endswith("_extra_state")
    }
    if "n_averaged" not in state:  # the counter of torch's AveragedModel
        saved.pop("n_averaged", None)
    found = _renamed(saved, state)
    # safetensors keeps one name of a tied tensor, and old checkpoints have no batch counter, which evaluation ignores.
    covered = {id(state[key]) for key in found if key in state}
    missing = [key for key in state if id(state[key]) not in covered and not key.endswith("num_batches_tracked")]
    unexpected = [key for key in found if key not in state]
    reshaped = [
        f"{key} is {tuple(value.shape)} in the file but {tuple(state[key].shape)} in the model"
        for key, value in found.items()
        if isinstance(state.get(key), Tensor)
        and isinstance(value, Tensor)
        and not is_lazy(state[key])
        and value.shape != state[key].shape
    ]
    faults = {"Missing from the file": missing, "Not in the model": unexpected, "Other shapes": reshaped}
    if any(faults.values()):
        lines = "".join(f"\n  {fault}: {_some(keys)}" for fault, keys in faults.items() if keys)
        if parts := _fitting_parts(saved, state):
            choices = " or ".join(f"--weights {path}:{part}" for part in parts)
            rest = [key for key in saved if not key.startswith(tuple(f"{part}." for part in parts))]
            cure = f" That leaves out {_some(rest)}. Any of these that act on images or logits belong in --model."
            raise UserError(f"{path} holds more than this model's weights. Choose with {choices}.{cure * bool(rest)}")
        raise UserError(f"{path} is for another architecture. Check --model and --model-arg.{lines}")
    if objects := [key for key, value in found.items() if _holds_objects(value)]:
        raise runs_code(path, f"keeps the model's {objects[0]} in a Python object")
    state.update(found)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the model: {describe_error(error)}. Check --model.") from None
    return found


def _holds_objects(value: Any) -> bool:
    parts = [*value.items()] if isinstance(value, Mapping) else value if isinstance(value, list | tuple | set) else ()
    return isinstance(value, Unbuilt) or any(map(_holds_objects, parts))


def _renamed(saved: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """The saved values under the model's names, where wrappers on either side are all that differs."""
    names, bare = {_bare(key): key for key in state}, {_bare(key): value for key, value in saved.items()}
    if len(names) < len(state) or len(bare) < len(saved):
        return saved
    # A trainer such as Lightning saves the network as one attribute of a larger module.
    inner = {key.partition(".")[2]: value for key, value in bare.items()}
    if (
        len({key.partition(".")[0] for key in bare}) == 1
        and inner.keys() <= names.keys()
        and not bare.keys() & names.keys()
    ):
        bare = inner
    return {names.get(key, key): value for key, value in bare.items()}


def _fitting_parts(saved: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    """The prefixes under which a larger module, such as one with a network and its average, has all of the model."""
    names = {_bare(key) for key in state if not key.endswith("num_batches_tracked")}
    prefixes = dict.fromkeys(key[:end] for key in saved for end, letter in enumerate(key) if letter == ".")
    fitting = [prefix for prefix in prefixes if names and names <= set(map(_bare, under_prefix(saved, prefix)))]
    return [prefix for prefix in fitting if prefix.rpartition(".")[0] not in fitting]


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
