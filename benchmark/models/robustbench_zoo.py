"""Models of RobustBench's zoo (Croce et al., 2021), loaded by that project's own package."""

import importlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.files import cache_folder
from rvbench.core.seeds import seeded
from rvbench.data.download import may_download, not_downloaded
from rvbench.models.hubs import hub_access, pillow_steps
from rvbench.models.model_files import read_file
from rvbench.models.named import NamedModel
from rvbench.models.sources import users_code
from rvbench.records.schema import RunRecord

PREFIX = "robustbench:"
ARGUMENTS = ("dataset", "threat_model", "model_dir")

_CURES = {
    "robustbench": "Install it from github.com/RobustBench/robustbench.",
    "pkg_resources": "It is installed, but needs an older setuptools: run `pip install 'setuptools<81'`.",
}

_IMAGENET_IMAGES = (
    "its own list of 5,000 validation images. A sample of the validation set holds other images; to test the same "
    "ones, give the package's helper_files/imagenet_test_image_ids.txt as the dataset"
)


def load_robustbench(name: str, arguments: Mapping[str, Any], dataset: str, norm: str) -> NamedModel:
    """One name can stand for several models. The command's `dataset` and `norm` choose, unless `arguments` do."""
    for key in arguments.keys() - set(ARGUMENTS):
        raise unknown_name(f"--model-arg of {PREFIX}{name}:", key, ARGUMENTS)
    try:
        zoo, utils, data = (importlib.import_module(f"robustbench.{part}") for part in ("model_zoo", "utils", "data"))
    except ImportError as error:
        missing = str(error.name).partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        cure = _CURES.get(missing, "It is installed, so install or mend what it imports.")
        raise UserError(
            f"{PREFIX} models need the package robustbench, which cannot be imported ({error}). {cure}"
        ) from None
    tables = {(on, threat): names for on, threats in zoo.model_dicts.items() for threat, names in threats.items()}
    places = [place for place, names in tables.items() if name in names]
    if not places:
        raise unknown_name("model of RobustBench", name, (known for names in tables.values() for known in names))
    trained_on, threat = _chosen(name, places, arguments, dataset, norm)
    # The package keeps its checkpoints in ./models, so a user of it may have them there already.
    own = Path("models") if Path("models", trained_on.value, threat.value).is_dir() else cache_folder() / "robustbench"
    folder = Path(arguments.get("model_dir", own)).expanduser()
    # Its two benchmarks of corruptions share their checkpoints.
    checkpoint = folder / trained_on.value / threat.value.removesuffix("_3d") / f"{name}.pt"
    for file in _checkpoint_files(checkpoint, tables[trained_on, threat][name]):
        if not may_download.get() and not file.is_file():
            raise not_downloaded(f"The checkpoint {file}")
    with users_code(f"Loading {PREFIX}{name}"), hub_access(f"{PREFIX}{name}"), seeded("build"):
        # The package may unpickle whatever it downloads or finds in ./models.
        with patch("torch.load", lambda f, *_, **__: read_file(Path(f))[0]):
            model = utils.load_model(name, model_dir=folder, dataset=trained_on.value, threat_model=threat.value)
        if trained_on.value == "imagenet":
            model.robustbench_preprocessing = pillow_steps(data.get_preprocessing(trained_on, threat, name, None))
    model.robustbench_figures = _published(name, trained_on.value, threat.value)
    label = f"{PREFIX}{name}({trained_on.value}, {threat.value})"
    return NamedModel(label, model)


def with_published_figures(records: list[RunRecord], models: Sequence[NamedModel]) -> list[RunRecord]:
    figures = {named.name: getattr(named.model, "robustbench_figures", None) for named in models}
    for record in records:
        if message := figures.get(record["defense"]):
            record["notes"] = [*record["notes"], {"code": "published", "message": message}]
    return records


def _checkpoint_files(checkpoint: Path, entry: Mapping[str, Any]) -> list[Path]:
    """Those that the package downloads itself. A model without any gets its weights through timm or torchvision."""
    ids = entry.get("gdrive_id")
    if isinstance(ids, list):
        return [checkpoint.with_name(f"{checkpoint.name}_m{index}.pt") for index in range(len(ids))]
    return [checkpoint] if ids else []


def _chosen(name: str, places: list[Any], arguments: Mapping[str, Any], dataset: str, norm: str) -> tuple[Any, Any]:
    known = ", ".join(f"{data.value} in {threat.value}" for data, threat in places)
    on_command = (dataset if dataset in ("cifar10", "cifar100") else None, None)
    for part, (key, preferred) in enumerate([("dataset", dataset), ("threat_model", norm)]):
        required = arguments.get(key, on_command[part])
        matching = [place for place in places if place[part].value.lower() == str(required or preferred).lower()]
        places = matching if required else matching or places
    if len(places) != 1:
        raise UserError(
            f"RobustBench has {name} for {known}. Choose one with --model-arg dataset=NAME and --model-arg "
            "threat_model=NAME."
        )
    return places[0]


def _published(name: str, dataset: str, threat: str) -> str:
    """The package has its figures only in the tables of its README, which is installed as its description."""
    readme, data, heading = "", "", ""
    with suppress(metadata.PackageNotFoundError):
        readme = str(metadata.metadata("robustbench").json.get("description", ""))
    for line in readme.splitlines():
        if line.startswith("### "):
            data = re.sub(r"\W", "", line).lower()
        elif line.startswith("#### "):
            heading = line.strip("# ")
        figures = re.findall(r">\s*(\d+\.?\d*%)\s*<", line) if f"**{name}**" in line else []
        if data == dataset and heading.startswith(f"{threat}, eps") and len(figures) == 2:
            return (
                f"RobustBench publishes {figures[0]} clean and {figures[1]} best known robust accuracy for this model "
                f"on {dataset} ({heading}). That can be lower than AutoAttack's. Both figures are for "
                f"{_IMAGENET_IMAGES if dataset == 'imagenet' else 'all test images'}."
            )
    return "The installed robustbench lists no Linf or L2 figure for this model. See robustbench.github.io."
