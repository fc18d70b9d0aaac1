"""The largest inputs that are read. Both are checked from headers, before anything is decoded."""

from rvbench.core.errors import UserError

MAX_PIXELS = 80_000_000
MAX_ARCHIVE_BYTES = 32 * 2**30

STREAM = "Give fewer images, or class folders, which are read as they are needed."


def check_image_size(height: int, width: int, source: object) -> None:
    if height * width > MAX_PIXELS:
        raise image_too_large(source)


def image_too_large(source: object) -> UserError:
    return UserError(f"{source} is over the limit of {MAX_PIXELS // 10**6} megapixels an image. Scale it down first.")


def check_archive_size(unpacked_bytes: int, source: object, cure: str = STREAM) -> None:
    if unpacked_bytes > MAX_ARCHIVE_BYTES:
        size, limit = unpacked_bytes / 2**30, MAX_ARCHIVE_BYTES // 2**30
        raise UserError(f"{source} unpacks to {size:,.1f} GiB, over the limit of {limit} GiB. {cure}")
