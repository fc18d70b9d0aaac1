"""How saved adversarial examples are known. They are what the model was shown, so they are read back as they are."""

import re
from pathlib import Path
from typing import NoReturn

from rvbench.core.errors import UserError


def example_name(row: int) -> str:
    return f"adversarial-{row:06}.png"


def is_example(path: Path) -> bool:
    return bool(re.fullmatch(r"adversarial-\d{6,}\.png", path.name))


def refuse_training(source: Path) -> NoReturn:
    raise UserError(
        f"{source} holds adversarial examples, which are not for training. To score a defense on them, give as "
        "--weights the file that `rvbench train` names for it."
    )
