"""NumPy archives with `x` and `y`, or with `x_test`, `y_test`, `x_train` and `y_train`."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from numpy.lib.npyio import NpzFile

from rvbench.core.errors import UserError
from rvbench.data.arrays import array_images
from rvbench.data.image_files import Scaling
from rvbench.data.images import Dataset, Images, own_dataset
from rvbench.data.limits import STREAM, check_archive_size
from rvbench.data.saved_examples import refuse_training


def open_npz(path: Path, scaling: Scaling | None = None) -> Dataset:
    """Arrays are never scaled. Saved examples take the `scaling` that they were made with, so that flags can stay."""
    with opened(path) as archive:
        keys = set(archive.files)
    test = next((suffix for suffix in ("_test", "_val", "") if {f"x{suffix}", f"y{suffix}"} <= keys), None)
    if test is None:
        raise UserError(
            f"{path} holds {', '.join(sorted(keys)) or 'nothing'}, but test images and labels must be named x and y, "
            "or x_test and y_test. Save it with np.savez(file, x=images, y=labels)."
        )

    def load(suffix: str) -> Images:
        with opened(path) as archive:
            x, y = archive[f"x{suffix}"], archive[f"y{suffix}"]
        is_ours = "adversarial" in keys and x.dtype == "float32"  # a tensor is taken as NCHW where it could be either
        return array_images(torch.from_numpy(x) if is_ours else x, y, str(path))

    load_train = partial(load, "_train") if {"x_train", "y_train"} <= keys else None
    source = f"the arrays x{test} and y{test} of {path}"
    training = partial(refuse_training, path) if "adversarial" in keys else load_train
    dataset = own_dataset(path.stem, partial(load, test), training, source=source, adversarial="adversarial" in keys)
    if scaling and not ("adversarial" in keys and dataset.test.shape[1:] == scaling.size):
        raise UserError(f"--resize is for class folders and CSVs. For {dataset.name}, resize inside the model.")
    return dataset


@contextmanager
def opened(path: Path, if_too_large: str = STREAM) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip is not None
            check_archive_size(sum(member.file_size for member in archive.zip.infolist()), path, if_too_large)
            yield archive
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{path} does not fit in memory. Save fewer images, or use class folders.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path} as an .npz of numbers ({error}). Copy it again if it is incomplete, or save it with "
            "np.savez(file, x=images, y=labels), with images of one size."
        ) from None
