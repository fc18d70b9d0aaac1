"""Tiny ImageNet (Stanford CS231n). Its test images have no labels, so its validation images are the test set."""

from pathlib import Path

from rvbench.core.errors import UserError
from rvbench.data.download import Download, find_folder, unpacked
from rvbench.data.image_files import FileImages
from rvbench.data.images import Dataset, Images

ARCHIVE = Download("https://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de")
FOLDER = "tiny-imagenet-200"
SHAPE = (3, 64, 64)


def open_tiny_imagenet(data_dir: Path | None) -> Dataset:
    """Classes are numbered in the sorted order of their WordNet ids, as torchvision's ImageFolder would."""
    class_names: list[str] = []
    written: dict[str, int] = {}

    def load(train: bool) -> Images:
        folder = find_folder(data_dir, [FOLDER, "tiny-imagenet"], ["wnids.txt"])
        folder = folder or unpacked("tiny-imagenet", ARCHIVE, FOLDER, data_dir)
        try:
            ids = sorted((folder / "wnids.txt").read_text(encoding="utf-8").split())
            words = _first_two_columns(folder / "words.txt") if (folder / "words.txt").is_file() else {}
            class_names[:] = [words.get(wnid, wnid).partition(",")[0] for wnid in ids]
            written.update({wnid: label for label, wnid in enumerate(ids)})
            rows = _training_rows(folder, ids) if train else _validation_rows(folder / "val", ids)
        except (OSError, LookupError, ValueError) as error:
            raise UserError(
                f"{folder} is not a whole Tiny ImageNet (missing or wrong: {error}). Unpack {ARCHIVE.url} in its place."
            ) from None
        return FileImages(list(rows), list(rows.values()), SHAPE)

    name = "tiny-imagenet"
    return Dataset(name, lambda: load(False), lambda: load(True), name, class_names, written=written)


def _training_rows(folder: Path, ids: list[str]) -> dict[Path, int]:
    return {path: label for label, wnid in enumerate(ids) for path in _pictures(folder / "train" / wnid)}


def _validation_rows(folder: Path, ids: list[str]) -> dict[Path, int]:
    # Found by name, because many people have moved these files into class folders.
    paths = {path.name: path for path in _pictures(folder)}
    annotations = _first_two_columns(folder / "val_annotations.txt")
    return {paths[name]: ids.index(wnid) for name, wnid in annotations.items()}


def _pictures(folder: Path) -> list[Path]:
    if not (paths := sorted(folder.rglob("[!.]*.JPEG"))):
        raise LookupError(f"the images of {folder}")
    return paths


def _first_two_columns(path: Path) -> dict[str, str]:
    rows = (line.split("\t") for line in path.read_text(encoding="utf-8").splitlines() if line)
    return {row[0]: row[1] for row in rows}
