"""Finding a public dataset on this machine, and fetching it to the cache if it is not there."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from rvbench.core.errors import UserError
from rvbench.core.files import cache_folder
from rvbench.core.progress import progress_bar

TIMEOUT = 10  # seconds of silence from the server

may_download = ContextVar("may_download", default=True)


@dataclass(frozen=True)
class Download:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@contextmanager
def downloads(allowed: bool) -> Iterator[None]:
    token = may_download.set(allowed)
    try:
        yield
    finally:
        may_download.reset(token)


def not_downloaded(what: str, cure: str = "") -> UserError:
    return UserError(f"{what} is not on this machine, and --dry-run downloads nothing. Run once without it{cure}.")


def data_cache() -> Path:
    return cache_folder() / "data"


def find_folder(data_dir: Path | None, names: Sequence[str], markers: Sequence[str]) -> Path | None:
    """The folder with one of the files `markers`: --data-dir itself, or one of `names` in it or in the cache."""
    if data_dir and not data_dir.is_dir():
        raise UserError(f"The data folder {data_dir} does not exist. Correct --data-dir or RVBENCH_DATA.")
    folders = [data_dir, *(data_dir / name for name in names)] if data_dir else []
    folders += [data_cache() / name for name in names]
    return next((folder for folder in folders if any((folder / marker).is_file() for marker in markers)), None)


def fetch(dataset: str, files: Sequence[Download], folder: Path) -> None:
    """Put into `folder` those of the files that it lacks."""
    import pooch

    for download in (each for each in files if not (folder / each.name).is_file()):
        if not may_download.get():
            raise not_downloaded(f"The dataset {dataset}", ", or give its folder as --data-dir")
        try:
            with progress_bar(download.name, 1) as bar:
                downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**18, timeout=TIMEOUT)
                pooch.retrieve(download.url, f"md5:{download.md5}", download.name, folder, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = error if isinstance(error, OSError) else f"{download.name} arrived with the wrong checksum"
            urls = "".join(f"\n  {wanted.url}" for wanted in files)
            raise UserError(
                f"Found no {dataset} on this machine, and could not download it ({cause}). Put these files in "
                f"{folder}, or in a folder that you give as --data-dir:{urls}"
            ) from None


def unpacked(dataset: str, download: Download, name: str, data_dir: Path | None) -> Path:
    """The archive's folder `name` in the cache. The archive comes from --data-dir, the cache or its server."""
    import pooch

    cache = data_cache()
    archive = (data_dir if data_dir and (data_dir / download.name).is_file() else cache) / download.name
    fetch(dataset, [download], archive.parent)
    unpacker = pooch.Unzip if archive.suffix == ".zip" else pooch.Untar
    try:
        if pooch.file_hash(archive, "md5") != download.md5:
            raise UserError(f"{archive} is incomplete or is not {download.url}. Delete it, or replace it with that.")
        cache.mkdir(parents=True, exist_ok=True)
        # pooch would take a half-unpacked folder for a whole one.
        with FileLock(cache / f".{name}.lock"), tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
            if not (cache / name).exists():
                unpacker(extract_dir=str(Path(scratch).absolute()))(str(archive), "download", None)
                Path(scratch, name).rename(cache / name)
    except OSError as error:
        raise UserError(f"Cannot unpack {archive} to {cache} ({error}). Free space, or set RVBENCH_CACHE.") from None
    return cache / name
