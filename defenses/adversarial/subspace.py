"""The principal directions of a training trajectory, built and applied a block of coordinates at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rvbench.core.files import atomic_write

_BLOCK = 2**18  # coordinates: 275 MB for 131 snapshots in float64
_HOST_BYTES = 2**30  # a larger basis is read from disk at each use
_NO_VARIANCE = 1e-12  # relative to the largest; below it a direction is rounding error


def write_array(path: Path, values: Tensor) -> None:
    with atomic_write(path) as file:
        np.save(file, values.detach().float().cpu().numpy())


class Subspace:
    """Orthonormal rows P over `size` coordinates. The files in `folder` are its whole state."""

    def __init__(self, folder: Path, size: int) -> None:
        self.columns = [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]
        self.files = [folder / f"{index}.npy" for index in range(len(self.columns))]
        self._resident: list[Tensor] = []

    def fit(self, snapshots: Sequence[Path], dimensions: int) -> int:
        """Keep up to `dimensions` leading directions of the snapshots, and return how many there are.

        With centred snapshots W and W W' = U L U', the directions are L^(-1/2) U' W.
        """
        gram = torch.zeros(len(snapshots), len(snapshots), dtype=torch.float64)
        for block in self._centred(snapshots):
            gram.addmm_(block, block.T)
        variances, mixtures = torch.linalg.eigh(gram)
        count = min(dimensions, int((variances > _NO_VARIANCE * variances[-1]).sum()))
        leading = (mixtures / variances.sqrt()).T.flip(0)[:count]
        for path, block in zip(self.files, self._centred(snapshots), strict=True):
            write_array(path, leading @ block)
        self._resident = []
        return count

    def project(self, vector: Tensor) -> Tensor:
        """P' P vector."""
        if not self._resident and self._fits_on(vector.device):
            self._resident = list(self.blocks(vector.device))
        pairs = zip(self.blocks(vector.device), self.columns, strict=True)
        coordinates = torch.stack([block @ vector[columns] for block, columns in pairs]).sum(0)
        return torch.cat([coordinates @ block for block in self.blocks(vector.device)])

    def blocks(self, device: torch.device) -> Iterator[Tensor]:
        """The columns of P, from left to right."""
        yield from self._resident or (torch.from_numpy(np.load(path)).to(device) for path in self.files)

    def _centred(self, snapshots: Sequence[Path]) -> Iterator[Tensor]:
        for columns in self.columns:
            rows = [np.load(path, mmap_mode="r")[columns].astype(np.float64) for path in snapshots]
            block = torch.from_numpy(np.stack(rows))
            yield block.sub_(block.mean(0))

    def _fits_on(self, device: torch.device) -> bool:
        room = 0.8 * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _HOST_BYTES
        return sum(path.stat().st_size for path in self.files) <= room
