"""Messages and progress bars, all on stderr. The library is silent until `show_progress` turns them on."""

import sys
import warnings

from tqdm import tqdm

_visible = False


def show_progress(visible: bool = True) -> None:
    global _visible
    _visible = visible


def say(message: str) -> None:
    if _visible:
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    """For what may change a figure. Unlike `say`, it also reaches a caller of the silent library."""
    if _visible:
        say(message)
    else:
        warnings.warn(message, stacklevel=2)


def progress_bar(label: str, total: float, initial: float = 0) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 5.0  # a log file keeps every update
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        disable=not _visible,
        leave=False,
        mininterval=interval,
        miniters=0,
        smoothing=0,
        bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, ETA {remaining}{postfix}",
    )
