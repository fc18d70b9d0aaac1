from pathlib import Path

from rvbench.api.keywords import Location
from rvbench.core.errors import UserError

PICTURES = (".png", ".pdf", ".svg")


def picture_path(flag: str, file: Location | None) -> Path | None:
    """Call it before the work, so that a wrong name costs no time."""
    if file and Path(file).suffix.lower() not in PICTURES:
        raise UserError(f"{flag} writes {' or '.join(PICTURES)}, but the file is named {file}.")
    return Path(file) if file else None
