"""Compilation is used on CUDA alone. What surrounds it is tested here, with backends that need no compiler."""

import pytest
import torch
from torch import nn

from rvbench.core.fingerprint import tensor_digest
from rvbench.core.uncompiled import uncompiled
from rvbench.defenses.networks.resnet import ResidualBlock
from rvbench.defenses.training.compilation import compiled_blocks


@pytest.mark.parametrize("has_compiler", [True, False])
def test_blocks_are_compiled_for_the_block_only_and_the_trial_leaves_no_trace(has_compiler):
    model, x, calls = nn.Sequential(ResidualBlock(2, 2, 1)), torch.rand(4, 2, 3, 3), []

    def backend(graph, inputs):
        if not has_compiler:
            raise RuntimeError("no compiler")
        return lambda *arguments: calls.append(1) or graph(*arguments)

    torch.compiler.reset()
    before = tensor_digest(model.state_dict().values())
    with compiled_blocks(model, lambda: model(x).sum().backward(), backend) as is_compiled:
        assert is_compiled == has_compiler
        assert tensor_digest(model.state_dict().values()) == before
        assert all(weights.grad is None for weights in model.parameters())
        inside = model(x)
        with uncompiled(model):
            model(x[:3])
    assert torch.equal(model(x), inside)
    assert len(calls) == 2 * has_compiler
