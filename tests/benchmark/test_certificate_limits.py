"""Models on which a proof would be unsound, or would not end."""

import pytest
import torch
from masking import Wrapped
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rvbench
from helpers import linear_problem


@pytest.mark.parametrize("is_other", [lambda size: size > 16, lambda size: size > 200, lambda size: 50 < size < 100])
def test_another_path_for_some_batch_sizes_is_refused(is_other):
    model, x, y = linear_problem(n=8)
    branching = Wrapped(model, lambda model, x: model(x) * 1.01 if is_other(len(x)) else model(x))
    with pytest.raises(rvbench.UserError, match="a branch on the batch size"):
        rvbench.certify(branching, (x, y), eps=0.02)


def test_many_classes_are_proven_exactly_without_a_square_of_them():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **keywords or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, x, y = linear_problem(2000, n=6)
    with Largest() as largest:
        certified = rvbench.certify(model, (x, y), eps=0.005).certified
    assert torch.equal(certified, model.exactly_robust(x, y, 0.005)) and 0 < certified.sum() < 6
    assert largest.size < 1000 * 2000


def test_a_first_layer_that_would_take_hours_is_refused():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(rvbench.UserError, match="too large to certify"):
        rvbench.certify(model, (torch.rand(1, 3, 224, 224), torch.tensor([0])), eps=0.001)
