import pytest
import torch
from torch import nn

from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.core.linear import Linear
from rvbench.core.target import Target


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    for module in ("core.linear", "attacks.gradients.fast_copy"):
        monkeypatch.setattr(f"rvbench.{module}.mkl_is_slow", lambda: True)


def convolutions(work):
    with torch.profiler.profile() as profile:
        work()
    return sum(event.name == "aten::conv2d" for event in profile.events())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(300,), (7, 50), (2, 9, 20)])
def test_the_convolution_has_the_values_and_gradients_of_a_linear_layer(shape, bias):
    layer, x = Linear(200, 400, bias), torch.randn(200, *shape).movedim(0, -1).requires_grad_()
    assert convolutions(lambda: layer(x)) == 1
    ours, theirs = layer(x), nn.Linear.forward(layer, x)
    assert ours.is_contiguous()
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(each.sin().mean(), [x, *layer.parameters()]) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-8)


def test_the_search_gets_the_faster_layers_and_the_users_model_keeps_its_own():
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 3)).eval()
    x = torch.rand(128, 1, 16, 16)
    fast = fast_copy(Target(model), x)
    assert (convolutions(lambda: fast(x)), convolutions(lambda: model(x))) == (1, 0)
    torch.testing.assert_close(fast(x), model(x))
