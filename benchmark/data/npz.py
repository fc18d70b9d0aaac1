"""NumPy archives with `x` and `y`, or with `x_test`, `y_test`, `x_train` and `y_train`."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from numpy.lib.npyio import NpzFile

from rvbench.core.errors import UserError
from rvbench.data.arrays import array_images
from rvbench.data.images import Dataset, Images, own_dataset
from rvbench.data.limits import check_archive_size


def open_npz(path: Path) -> Dataset:
    with _opened(path) as archive:
        assert archive.zip is not None
        check_archive_size(sum(member.file_size for member in archive.zip.infolist()), path)
        keys = set(archive.files)
    test = next((suffix for suffix in ("_test", "_val", "") if {f"x{suffix}", f"y{suffix}"} <= keys), None)
    if test is None:
        raise UserError(
            f"{path} holds {', '.join(sorted(keys)) or 'nothing'}, but test images and labels must be named x and y, "
            "or x_test and y_test. Save it with np.savez(file, x=images, y=labels)."
        )

    def load(suffix: str) -> Images:
        with _opened(path) as archive:
            x, y = archive[f"x{suffix}"], archive[f"y{suffix}"]
        return array_images(x, y, str(path))

    def refuse_training() -> Images:
        raise UserError(
            f"{path} holds adversarial examples, which are not for training. To score a defense on them, give as "
            "--weights the file that `rvbench train` names for it."
        )

    load_train = partial(load, "_train") if {"x_train", "y_train"} <= keys else None
    source = f"the arrays x{test} and y{test} of {path}"
    training = refuse_training if "adversarial" in keys else load_train
    return own_dataset(path.stem, partial(load, test), training, source=source)


@contextmanager
def _opened(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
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
