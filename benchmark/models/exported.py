"""A torch.export program as an ordinary module."""

import io
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.model import as_logits


def is_exported(model: object) -> bool:
    is_its_module = isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")
    return is_its_module or isinstance(model, torch.export.ExportedProgram)


class Exported(nn.Module):
    """Takes any batch size, whichever the program was fixed to, and has no training mode."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.program, self.training = program, False
        examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        if len(examples) != 1 or getattr(examples[0], "ndim", 0) != 4:
            raise UserError("An exported model must take one argument: images of shape (N, C, H, W). Export it so.")
        if layer := next(_layers_in_training_mode(program), None):
            raise UserError(
                f"The model was exported in training mode, which is now fixed in its {layer}. Call model.eval() and "
                "export it again."
            )
        batch, *sides = examples[0].shape
        self.image_shape = tuple(side if isinstance(side, int) else "any" for side in sides)
        self.smallest, self.largest = batch, batch
        if not isinstance(batch, int):
            bounds = program.range_constraints[batch.node.expr]
            self.smallest, self.largest = max(1, int(bounds.lower)), int(min(bounds.upper, 2**30))

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Tensor:
        if any(side not in (given, "any") for side, given in zip(self.image_shape, x.shape[1:], strict=True)):
            raise UserError(
                f"The model was exported for images of shape {self.image_shape}, but these have {tuple(x.shape[1:])}. "
                "Give it images of that channel count and size."
            )
        return torch.cat([self._padded(part) for part in x.split(self.largest)])

    def _padded(self, x: Tensor) -> Tensor:
        filler = x[:1].detach().expand(max(0, self.smallest - len(x)), -1, -1, -1)
        batch = torch.cat([x, filler]).contiguous()
        return as_logits(self.program(batch), len(batch))[: len(x)]


class Portable(Exported):
    """A program has its device written into it and cannot be pickled, so it moves and travels as an archive."""

    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        super().__init__(exported.module())
        self._exported = exported
        self._device = self.program.graph.find_nodes(op="placeholder")[0].meta["val"].device

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._archive(), self._device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := fn(torch.empty(0, device=self._device)).device) != self._device:
            self.program, self._device = _loaded(self._archive(), device).module().requires_grad_(False), device
        return self

    def _archive(self) -> bytes:
        torch.export.save(self._exported, file := io.BytesIO())
        return file.getvalue()


def _loaded(archive: bytes, device: torch.device) -> torch.export.ExportedProgram:
    from torch.export.passes import move_to_device_pass

    return move_to_device_pass(torch.export.load(io.BytesIO(archive)), device)


def _restored(archive: bytes, device: torch.device) -> Portable:
    return Portable(_loaded(archive, device)).requires_grad_(False)


def _layers_in_training_mode(program: nn.Module) -> Iterator[str]:
    graphs = (module.graph for module in program.modules() if isinstance(module, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if hasattr(node.target, "_schema")):
        names = (argument.name for argument in node.target._schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if given.get("training") and given.get("running_mean") is not None:
            yield "batch normalisation"
        if given.get("train") and given.get("p"):
            yield "dropout"
