"""torch.compile for the blocks that make up nearly all of a network's work.

A loss as a whole is not compiled: it holds attacks, changes of mode and random choices.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from rvbench.core.progress import say
from rvbench.defenses.networks.resnet import ResidualBlock
from rvbench.defenses.networks.vit import Block
from rvbench.defenses.networks.wide_resnet import WideBlock

# Blocks share one function, compiled for each shape, mode and set of gradients. Past this limit it runs eagerly.
_VARIANTS = 128


@contextmanager
def compiled_blocks(modules: nn.Module, trial: Callable[[], object], backend: str = "inductor") -> Iterator[bool]:
    """Compile the blocks in `modules` if `trial`, a loss and its gradient, then works. Yields whether it does.

    It does not without a compiler, or for a loss with second derivatives. The trial leaves no trace in `modules`.
    """
    blocks = [layer for layer in modules.modules() if isinstance(layer, Block | ResidualBlock | WideBlock)]
    with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
        try:
            for block in blocks:
                block.compile(backend=backend, dynamic=False)
            if not (works := bool(blocks) and _survives(modules, trial)):
                _restore(blocks)
            yield works
        finally:
            _restore(blocks)


def _survives(modules: nn.Module, trial: Callable[[], object]) -> bool:
    before = copy.deepcopy(modules.state_dict())
    try:
        trial()
    except Exception as error:  # a real fault of the loss is raised again by the first step
        reason = str(error).strip().partition("\n")[0]
        say(f"Training without compilation ({reason}).")
        return False
    finally:
        modules.load_state_dict(before)
        modules.zero_grad()
    return True


def _restore(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        block._compiled_call_impl = None
