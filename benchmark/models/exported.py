"""A torch.export program as an ordinary module."""

from collections.abc import Iterator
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


def _layers_in_training_mode(program: nn.Module) -> Iterator[str]:
    graphs = (module.graph for module in program.modules() if isinstance(module, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if hasattr(node.target, "_schema")):
        names = (argument.name for argument in node.target._schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if given.get("training") and given.get("running_mean") is not None:
            yield "batch normalisation"
        if given.get("train") and given.get("p"):
            yield "dropout"
