from pathlib import Path

from rvbench.api.inputs_kept import named_inputs, require_no_input, require_outside_classes
from rvbench.api.keywords import Location
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.outputs import require_replaceable

PICTURES = (".png", ".pdf", ".svg")


def picture_path(flag: str, file: Location | None, setup: Setup) -> Path | None:
    """Call it before the work, so that a wrong name costs no time."""
    if not file:
        return None
    path = Path(file)
    if path.suffix.lower() not in PICTURES:
        raise UserError(f"{flag} writes {' or '.join(PICTURES)}, but the file is named {file}.")
    require_no_input([path], named_inputs(setup))
    if path.suffix.lower() == ".png":
        require_outside_classes([path], setup)
    require_replaceable(path)
    return path
