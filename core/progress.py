"""Messages and progress bars, all on stderr. The library is silent until `show_progress` turns them on."""

import io
import sys
import time
import warnings

from tqdm import tqdm

_visible = False


def show_progress(visible: bool = True) -> None:
    global _visible
    _visible = visible


def shows_progress() -> bool:
    return _visible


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
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        disable=not _visible,
        leave=False,
        file=sys.stderr if is_terminal else _PlainLines(),
        mininterval=0.2,
        miniters=0,
        smoothing=0,
        bar_format="{desc} {percentage:3.0f}%" + "|{bar:20}|" * is_terminal + " {elapsed}, ETA {remaining}{postfix}",
    )


class _PlainLines(io.StringIO):
    """A log file keeps every update, so it gets a line after half a minute, and then ever less often."""

    def __init__(self) -> None:
        super().__init__()
        self.started, self.due = time.monotonic(), 30.0

    def write(self, text: str) -> int:
        line, elapsed = text.replace("\x1b[A", "").strip(), time.monotonic() - self.started
        if line and elapsed >= self.due:
            self.due = elapsed + min(elapsed, 1800)
            print(line, file=sys.stderr, flush=True)
        return len(text)
