"""Where each number in a traced model's memory came from.

Every storage that holds numbers computed from the images has a twin that holds their serial numbers, with 0 for a
constant. A view of the storage is the same view of its twin, so views and writes in place need no rules of their own.
"""

import torch
from torch import Tensor

from rvbench.evaluation.bounds.graph import Affine, Input, Node, unsupported
from rvbench.evaluation.bounds.maps import Map, Reshape, Selection

MIXING = "an operation that mixes the images of a batch, or moves them off the first axis"
_PER_NODE = 2**40  # a serial number is (node + 1) * _PER_NODE + the place in that node's output


class Memory:
    def __init__(self, x: Tensor, device: torch.device) -> None:
        self.batch, self.device = len(x), device
        self.graph: list[Node] = []
        # Each tensor is kept alive, so that no other gets its address.
        self._twins: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}
        self.define(x, Input(x.shape[1:]))

    def holds(self, tensor: Tensor) -> bool:
        """Whether any part of the tensor's storage ever depended on the images."""
        return tensor.layout == torch.strided and _address(tensor) in self._twins

    def varies(self, value: object) -> bool:
        """Whether this is a tensor that depends on the images."""
        return isinstance(value, Tensor) and self.holds(value) and bool(self.serials(value).any())

    def serials(self, tensor: Tensor) -> Tensor:
        if not self.holds(tensor):
            return torch.zeros(tensor.shape, dtype=torch.int64, device=self.device)
        first, twin = self._twins[_address(tensor)]
        if tensor.dtype != first.dtype:
            raise unsupported(f"a view as {tensor.dtype}")
        return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def write(self, tensor: Tensor, serials: Tensor) -> None:
        if tensor.dtype not in (torch.float32, torch.float64):
            raise unsupported(f"numbers of the type {tensor.dtype} instead of float32 or float64")
        if tensor.layout != torch.strided:
            raise unsupported(f"the layout {tensor.layout}")
        if not self.holds(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._twins[_address(tensor)] = tensor, serials.new_zeros(size)
        self.serials(tensor).copy_(serials)

    def define(self, tensor: Tensor, node: Node) -> None:
        """Add a node, of which `tensor` is the output."""
        if tensor.shape != (self.batch, *node.shape):
            raise unsupported(MIXING)
        self.graph.append(node)
        places = torch.arange(tensor.numel(), device=self.device).view(tensor.shape)
        self.write(tensor, len(self.graph) * _PER_NODE + places)

    def constant(self, value: Tensor | float) -> Tensor:
        if self.varies(value):
            raise unsupported("a product or a quotient of two values that both depend on the image")
        if isinstance(value, Tensor):
            return value.detach().to(self.device).to(torch.float64, copy=True)
        return torch.tensor(value, dtype=torch.float64, device=self.device)

    def shared_row(self, rows: Tensor) -> Tensor:
        """The row that all images of the batch have in common."""
        if rows.ndim == 0 or len(rows) != self.batch or (rows != rows[:1]).any():
            raise unsupported(MIXING)
        return rows[0]

    def node_of(self, tensor: Tensor, *, new: bool = False) -> int:
        """The node whose output this is. If it was cut or joined from other outputs, a node is added for that."""
        serials, shape = self.serials(tensor), tensor.shape[1:]
        owners = self.shared_row(serials // _PER_NODE - 1).flatten()
        places = (serials % _PER_NODE).reshape(self.batch, -1)
        terms: list[tuple[int, Map]] = []
        for source in owners[owners >= 0].unique().tolist():
            placed, size = (owners == source).nonzero().flatten(), self.graph[source].shape.numel()
            taken = self.shared_row(places[:, placed] - size * torch.arange(self.batch, device=self.device)[:, None])
            whole = len(taken) == len(owners) == size and torch.equal(taken, placed)
            if whole and shape == self.graph[source].shape and not new:
                return source
            terms.append((source, Reshape(shape) if whole else Selection(taken, placed, shape)))
        constants = self.shared_row(tensor.detach().to(self.device).double().where(serials == 0, 0))
        self.graph.append(Affine(shape, terms, constants, roundings=0))
        return len(self.graph) - 1


def _address(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()
