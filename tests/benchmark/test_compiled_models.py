"""A compiled model is attacked as its plain original, and is still compiled afterwards."""

from functools import wraps

import pytest
import torch
from torch import nn

import rvbench
from helpers import linear_problem
from rvbench.execution.payloads import pack
from rvbench.models.state import in_evaluation

_, X, _ = linear_problem(n=16)


def compiled(model):
    return torch.compile(model, backend="eager")


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.body(x - 0.5).flatten(1))


def inner_part(net):
    net.body = compiled(net.body)
    return net


def in_place(net):
    net.compile(backend="eager")
    return net


def its_forward(net):
    net.forward = compiled(net.forward)
    return net


def in_a_function(net):
    fast = compiled(net)
    return lambda x: fast(x)


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@pytest.mark.parametrize("form", [compiled, inner_part, in_place, its_forward, in_a_function])
def test_nothing_is_compiled_and_the_stored_result_is_that_of_the_original(form, tmp_path):
    net = Net().eval()
    data = X, net(X).argmax(1)
    expected = rvbench.evaluate((lambda x: net(x)) if form is in_a_function else net, data, eps=0.02, results="plain")
    model = form(net)
    result = rvbench.evaluate(model, data, eps=0.02, results="compiled")
    assert not graphs() and 0 < expected.robust_accuracy < 1 and torch.equal(result.x_adv, expected.x_adv)
    plain, ours = ([file.name for file in (tmp_path / store).glob("runs/*.json")] for store in ("plain", "compiled"))
    assert len(plain) == 1 and ours == plain
    model(X)
    assert graphs()


def test_a_worker_gets_the_model_uncompiled():
    model = compiled(inner_part(Net().eval()))
    with in_evaluation(model, torch.device("cpu")):
        sent, expected = pack(model).open(), model(X)
    assert torch.equal(sent(X), expected) and not graphs()


def test_hooks_and_decorators_around_compiled_code_still_count():
    net = Net().eval()
    expected, fast = 1 - net(X), compiled(net.forward)
    net.forward = wraps(fast)(lambda x: -fast(x))
    model = compiled(net)
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    with in_evaluation(model, torch.device("cpu")):
        torch.testing.assert_close(model(X), expected)


class Watched(rvbench.Guarded, Net):
    def guarded(self, x):
        logits = self(x)
        return logits, 0.05 - logits.topk(2).values.diff().abs()[:, 0]


class Deciding(Net):
    def forward(self, x):
        return self.surrogate(x).mul(20).round()

    def surrogate(self, x):
        return super().forward(x)


class Noisy(Net):
    randomized = True

    def forward(self, x):
        return super().forward(x + 0.01 * torch.randn_like(x))


@pytest.mark.parametrize("wrap", [compiled, nn.DataParallel, lambda net: compiled(nn.DataParallel(net))])
@pytest.mark.parametrize(
    ("build", "attack"),
    [(Watched, "pgd"), (lambda: rvbench.Ensemble([Net(), Net()]), "mora"), (Deciding, "cascade"), (Noisy, "fgsm")],
)
def test_a_wrapper_hides_nothing_that_a_model_declares(build, attack, wrap):
    net = build().eval()
    data = X[:4], net(X[:4]).argmax(1)
    plain, wrapped = (rvbench.evaluate(model, data, attack, 0.05, std=1, mean=0) for model in (net, wrap(net)))
    assert torch.equal(wrapped.robust, plain.robust) and torch.equal(wrapped.x_adv, plain.x_adv)
    assert (wrapped.warnings, wrapped.notes) == (plain.warnings, plain.notes) and not graphs()


def test_a_wrapper_that_cannot_be_taken_off_a_detector_is_refused():
    net = Watched().eval()
    data, model = (X, net(X).argmax(1)), compiled(net)
    hook = model.register_forward_hook(lambda *_: None)
    with pytest.raises(rvbench.UserError, match="Put those on the model inside"):
        rvbench.evaluate(model, data, "fgsm")
    hook.remove()
    net.register_forward_hook(lambda *_: None)
    assert torch.equal(rvbench.evaluate(model, data, "fgsm").robust, rvbench.evaluate(net, data, "fgsm").robust)
