"""The choice between the three ways to run."""

from dataclasses import dataclass

import torch

from rvbench.core.errors import UserError
from rvbench.execution.pool import Pool


@dataclass(frozen=True, kw_only=True)
class Workers:
    count: int | None = None  # of local processes
    ray_address: str | None = None
    device: torch.device | None = None  # that jobs use; without an index, local workers spread over all GPUs

    def __post_init__(self) -> None:
        if self.count and self.ray_address:
            raise UserError("Give --workers or --ray-address, not both: Ray decides how many jobs run at once.")

    def pool(self, import_path: list[str]) -> Pool:
        """`import_path` is `sys.path` without the folders of the user's models."""
        device = self.device or torch.device("cpu")
        if self.ray_address:
            from rvbench.execution.cluster import Cluster

            return Cluster(self.ray_address, device)
        if self.count:
            from rvbench.execution.processes import Processes

            return Processes(self.count, device, import_path)
        return Pool()


IN_PROCESS = Workers()
