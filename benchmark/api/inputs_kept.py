"""No output may replace an input of its command, even where rvbench wrote that input."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.outputs import destination
from rvbench.data import listed_files
from rvbench.data.folders import TEST_NAMES, TRAIN_NAMES


def require_no_input(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    """Files are compared, and not names, so no link or spelling hides one. An input that is no path is passed over."""
    existing = {_file_of(destination(output)): output for output in outputs}
    existing.pop(None, None)
    for given in inputs if existing else ():
        if isinstance(given, str | os.PathLike) and (output := existing.get(_file_of(given))):
            raise UserError(f"{output} is an input of this command, and would be lost. Give the output another name.")


def named_inputs(setup: Setup) -> Iterator[object]:
    given = setup.options
    yield from (given["dataset"], given["classes"], *setup.weight_files, *given["model_args"].values())
    yield from (*given["settings"].values(), *listed_files(given["dataset"], given["data_dir"]))


def require_outside_classes(pictures: Iterable[Path], setup: Setup) -> None:
    """A picture among class folders is read as one of the images, and a new folder there renumbers the classes."""
    root = Path(setup.dataset_text).expanduser()
    if not (setup.dataset_text and root.is_dir()):
        return
    splits = [folder for folder in root.iterdir() if folder.name.lower() in (*TRAIN_NAMES, *TEST_NAMES)]
    tops = {folder.resolve() for folder in splits or [root]}
    for picture in pictures:
        if tops.intersection(destination(picture).parent.parents):
            raise UserError(f"{picture} would be among the images in {root}. Put the output outside that folder.")


def _file_of(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError, RuntimeError):
        return None
    return status.st_dev, status.st_ino
