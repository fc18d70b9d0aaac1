"""A training's history as TensorBoard's scalars."""

from pathlib import Path
from typing import Any

from rvbench.core.errors import UserError


class HistoryWriter:
    """It starts its run afresh, so a resumed or repeated training shows each epoch once."""

    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter

            self._writer, self._written = SummaryWriter(folder, purge_step=0), 0
        except ImportError:
            raise UserError("--tensorboard needs an extra: pip install 'rvbench[tensorboard]'.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Give --tensorboard another folder.") from None

    def __call__(self, history: list[dict[str, Any]]) -> None:
        """Steps count the epochs of all stages, since TensorBoard takes a step that goes back for a restart."""
        for step, entry in enumerate(history[self._written :], self._written + 1):
            for name in entry.keys() - {"stage", "epoch", "constant", "processes"}:
                self._writer.add_scalar(f"{entry['stage']}/{name}", entry[name], step)
        self._written = len(history)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
