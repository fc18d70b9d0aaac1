"""Certified bounds: exact where the truth is known, and never above what a point of the threat reaches."""

import random
import runpy

import pytest
import torch
from masking import MASKS, Wrapped
from torch import nn
from torch.nn import functional

import rvbench
from helpers import SHARED, Linear, linear_problem, needs_shared
from rvbench.attacks import attacks
from rvbench.core.errors import UserError
from rvbench.core.model import Guarded
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import open_dataset
from rvbench.evaluation.bounds import certified
from rvbench.evaluation.bounds.graph import evaluate
from rvbench.evaluation.bounds.prover import Prover
from rvbench.evaluation.bounds.tracing import trace
from rvbench.models.exported import Exported
from rvbench.models.named import FunctionModel
from rvbench.models.normalization import Normalize, normalized

CPU, SHAPE = torch.device("cpu"), (3, 6, 6)
THREATS = [Threat("linf", 0.02), Threat("l2", 0.1)]


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x).add_(x).relu_()


def random_network(seed):
    """A few layers of every supported kind, with 2 to 4 classes."""
    choices, _ = random.Random(seed), torch.manual_seed(seed)

    def batch_norm():
        layer = nn.BatchNorm2d(4)
        for values in (layer.weight, layer.bias, layer.running_mean):
            nn.init.normal_(values, std=0.7)
        nn.init.uniform_(layer.running_var, 0.3, 2)
        return layer

    blocks = [
        lambda: [nn.Conv2d(4, 4, 3, 2, 1, groups=2), nn.ReLU(inplace=True)],
        lambda: [nn.Conv2d(4, 4, 3, padding="same", dilation=2), batch_norm(), nn.ReLU()],
        lambda: [Residual(nn.Conv2d(4, 4, 3, 1, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), batch_norm())],
        lambda: [nn.ConstantPad2d((1, 0, 2, 0), -0.3), nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.ReLU()],
    ]
    layers = [Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25]), nn.Conv2d(3, 4, 3), nn.ReLU()]
    layers += [layer for block in choices.sample(blocks, 2) for layer in block()]
    side = choices.randint(1, 3)
    layers += [nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.Dropout(), nn.Linear(4 * side**2, 12), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Identity(), nn.Linear(12, choices.randint(2, 4))).eval().requires_grad_(False)
    model[-1].bias -= model(random_images(64)).mean(0)  # so that the classes meet among the images
    return model


def random_images(n):
    """Many pixels are 0 or 1, where the box matters."""
    return (1.4 * torch.rand(n, *SHAPE) - 0.2).clamp(0, 1)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_a_linear_model_gets_its_closed_form(threat, classes):
    model, x, y = linear_problem(classes, n=48)
    if threat.norm == "linf":
        x = (4 * x - 1.5).clamp(0, 1)
        y = model(x).argmax(1)
    y[0] = (y[0] + 1) % classes
    exact = model.exactly_robust(x, y, threat.eps, threat.norm)
    assert 2 < exact.sum() < 47
    assert torch.equal(certified(Target(model), x, y, threat), exact)


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_bounds_hold_at_sampled_and_at_searched_points(seed, threat):
    model, x = random_network(seed), random_images(1)
    threat = Threat(threat.norm, threat.eps * [0.1, 1, 5][seed % 3])
    graph = trace(model, x[0], CPU)
    prover, ball = Prover(graph, threat, CPU), threat.around(x.expand(64, *SHAPE))
    intervals, crown = prover.bounds(x.double(), most_units=0), prover.bounds(x.double())
    weights, points = torch.randn(64, *graph[-1].shape), threat.random_point(ball.x)
    lowest = torch.maximum(
        *(bound(prover.last, weights.double()) for bound in (crown.best_minimum, crown.tuned_minimum))
    )
    for _ in range(6):
        sums = (model(points.requires_grad_()) * weights).sum(1)
        assert (sums >= lowest).all()
        for index, value in enumerate(evaluate(graph, points.detach().double())):
            assert ((crown.low[index] <= value) & (value <= crown.high[index])).all()
        step = threat.direction(torch.autograd.grad(sums.sum(), points)[0])
        points = ball.project(points.detach() - 0.7 * threat.eps * step)
    assert (crown.low[-1] >= intervals.low[-1]).all()
    assert (crown.low[-1] <= model(points)).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_no_certified_image_is_broken_by_cascade(norm):
    proven = broken = 0
    for seed in range(2):
        model, x, eps = random_network(seed), random_images(10), {"linf": 0.025, "l2": 0.15}[norm]
        y = model(x).argmax(1)
        proofs = certified(Target(model), x, y, Threat(norm, eps))
        points = attacks["cascade"].create()(Target(model, len(model[-1].bias)), x, y, Threat(norm, eps))
        robust = model(points).argmax(1) == y
        assert not (proofs & ~robust).any()
        proven, broken = proven + proofs.sum(), broken + (~robust).sum()
    assert proven >= 4
    assert broken >= 4


def test_a_lead_that_float32_rounds_away_is_not_certified():
    """Exactly, class 1 leads by at least 0.02. In float32 the sum absorbs the pixel, and the tie goes to class 0."""
    model = FunctionModel(lambda x: torch.cat([0 * x + 1e3, (x + 2**20 - 2**20) + 1e3], 1).flatten(1))
    x, y, threat = torch.full((1, 1, 1, 1), 0.12), torch.tensor([1]), Threat("linf", 0.1)
    assert model(x).argmax(1) == 1
    assert model(x - 0.1).argmax(1) == 0
    assert not certified(Target(model), x, y, threat)


@pytest.mark.parametrize(("norm", "beyond"), [("linf", 8e-7), ("l2", 8e-6)])
def test_the_slack_of_the_judge_is_covered(norm, beyond):
    model = FunctionModel(lambda x: torch.cat([0 * x + 0.1 + beyond / 2, x], 1).flatten(1))
    x, y, threat = torch.zeros(1, 1, 1, 1), torch.tensor([0]), Threat(norm, 0.1)
    assert threat.contains(x + 0.1 + beyond, x)
    assert model(x + 0.1 + beyond).argmax(1) == 1
    assert not certified(Target(model), x, y, threat)
    assert certified(Target(model), x, y, Threat(norm, 0.0999))


def normalised_in_place(model, x):
    for channel in range(3):
        x[:, channel].sub_(0.1 * channel).div_(0.9)
    return model(x)


def written_through_a_view(model, x):
    shifted = x - 0.5
    shifted.view(len(x), -1)[:, ::2].relu_()
    return model(shifted)


def summed_into_zeros(model, x):
    total = torch.zeros_like(x)
    total += x
    total[:, :1] = 1 - x[:, 2:]
    return model(total)


def hooked(model):
    model[1].register_forward_hook(lambda module, inputs, output: -2 * output)
    return model


def exported(model, batch, dynamic=False):
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    return Exported(torch.export.export(model, (random_images(batch),), dynamic_shapes=shapes).module())


SPELLINGS = {
    "in place on the input": lambda model: Wrapped(model, normalised_in_place),
    "in place on a view": lambda model: Wrapped(model, written_through_a_view),
    "in place on a constant": lambda model: Wrapped(model, summed_into_zeros),
    "hook": hooked,
    "function": lambda model: FunctionModel(lambda x: {"logits": model(x).squeeze()}),
    "padded shortcut": lambda model: Wrapped(model, lambda m, x: m(functional.pad(x[:, 1:, ::2], (0, 0, 1, 2, 1, 0)))),
    "one channel": lambda model: Wrapped(model, lambda m, x: m(x.mean(1, keepdim=True))),
    "normalized": lambda model: normalized(model, Normalize([0.1, 0.2, 0.3], [0.9], reverse_channels=True)),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "float64": lambda model: model.double(),
    "training mode": lambda model: model.train(),
    "inference mode": lambda model: Wrapped(model, MASKS["inference_mode"]),
    "exported for 1": lambda model: exported(model, 1),
    "exported for 5": lambda model: exported(model, 5),
    "exported for any": lambda model: exported(model, 2, dynamic=True),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ways_of_writing_a_network(spelling):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    network = nn.Sequential(Normalize([0.5], [0.2]), *layers, nn.Linear(4, 3)).eval()
    if spelling == "one channel":
        network[1] = nn.Conv2d(1, 4, 3)
    model, x = SPELLINGS[spelling](network), random_images(3)
    was_training, before = model.training, x.clone()
    proofs = [certified(Target(model), x, torch.full((3,), label), Threat("linf", 1e-5)) for label in range(3)]
    assert model.training == was_training
    assert torch.equal(x, before)
    assert torch.equal(torch.stack(proofs, 1), functional.one_hot(Target(model.eval())(x).argmax(1), 3).bool())


@torch.inference_mode()
def certified_in_inference_mode(*arguments):
    return certified(*arguments)


def test_the_shipped_resnet():
    model, (x, y) = rvbench.load_defense("standard"), open_dataset("fashion-mini").test[:1]
    assert certified_in_inference_mode(Target(model), x, y, Threat("linf", 1e-4)).all()
    assert not certified(Target(model), x, y, Threat("linf", 0.1)).any()


def test_an_image_that_the_detector_rejects_is_not_certified():
    class Bright(Linear, Guarded):
        def guarded(self, x):
            return self(x), x.mean((1, 2, 3)) - 0.5

    (_, x, y), model = linear_problem(n=16), Bright()
    expected = model.exactly_robust(x, y, 0.001) & (x.mean((1, 2, 3)) <= 0.5)
    assert torch.equal(certified(Target(model), x, y, Threat("linf", 0.001)), expected)


def swallowing(model, x):
    try:
        return model(-x if x.max() > 2 else x)
    except ValueError:
        return model(x)


def counting(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return model(x) + model.calls


REFUSED = [
    ("max_pool2d", lambda model, x: model(functional.max_pool2d(x, 3, 1, 1))),
    ("gelu", lambda model, x: model(functional.gelu(x))),
    ("leaky_relu", lambda model, x: model(functional.leaky_relu_(x + 1))),
    ("hardtanh", lambda model, x: model(functional.relu6(x))),
    ("softmax", MASKS["softmax"]),
    ("log_softmax", lambda model, x: rvbench.Ensemble([model, model])(x)),
    ("round", MASKS["rounding in place"]),
    ("uint8", MASKS["uint8"]),
    ("bfloat16", lambda model, x: model(x.bfloat16().float())),
    ("view as torch.int32", lambda model, x: model((x.view(torch.int32) + 0).view(torch.float32))),
    ("div with rounding", lambda model, x: model(x.div(1e-6, rounding_mode="floor") * 1e-6)),
    ("add with out=", lambda model, x: model(torch.add(x, 1, out=torch.empty(x.shape)))),
    ("a product", lambda model, x: model(x * x)),
    ("conv_transpose2d", lambda model, x: model(functional.conv_transpose2d(x, torch.ones(1, 1, 1, 1)))),
    ("statistics of the batch", lambda model, x: model(functional.batch_norm(x, None, None, training=True))),
    ("mean over the images", lambda model, x: model(x - x.mean(0))),
    ("mixes the images", lambda model, x: model(x + 1e-9 * x.flip(0))),
    ("random numbers", lambda model, x: model(x + 1e-9 * torch.randn_like(x))),
    ("random numbers", lambda model, x: model(functional.dropout(x, 1e-9))),
    ("random numbers", lambda model, x: model(x if random.random() < 0.9999 else -x)),
    ("item, or an if", lambda model, x: model(-x if x[0, 0, 0, 0].item() > 2 else x)),
    ("tolist", lambda model, x: model(-x if max(x.flatten().tolist()) > 2 else x)),
    ("numpy", lambda model, x: model(-x if x.numpy().max() > 2 else x)),
    ("max", swallowing),
    ("outside torch", lambda model, x: torch.eye(10)[[0] * len(x)]),
    ("do not give its logits", counting),
    ("do not give its logits", lambda model, x: model(x if len(x) < 4 else 1 - x)),
]


@pytest.mark.parametrize(("cause", "forward"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_refusals_name_their_cause(cause, forward):
    model, x, y = linear_problem(n=4)
    with pytest.raises(UserError, match=f"cannot be certified.*{cause}"):
        certified(Target(Wrapped(model, forward)), x, y, THREATS[0])


def test_other_norms_and_randomised_targets_are_refused():
    model, x, y = linear_problem(n=4)
    with pytest.raises(UserError, match="linf and l2, but not in l1"):
        certified(Target(model), x, y, Threat("l1", 1))
    with pytest.raises(UserError, match="random numbers"):
        certified(Target(model, randomized=True), x, y, THREATS[0])


def test_a_single_logit_is_certified_and_a_single_probability_is_refused():
    model, x, y = linear_problem(2, n=32)
    single = Wrapped(model, lambda model, x: model(x)[:, 1] - model(x)[:, 0])
    assert torch.equal(certified(Target(single), x, y, THREATS[0]), model.exactly_robust(x, y, THREATS[0].eps))
    brightness = FunctionModel(lambda x: x.mean((1, 2, 3)))
    with pytest.raises(UserError, match="probabilities"):
        certified(Target(brightness, probabilities=True, sigmoid=True), x, y, THREATS[0])


@needs_shared
def test_the_verdicts_of_a_solver():
    published = runpy.run_path(SHARED / "models/published.py")
    x, y = open_dataset(str(SHARED / "data/mnist_test.npz")).test[:500]
    target, threat, solved = Target(published["mnist_wong_kolter"]()), Threat("linf", 0.1), published["SOLVED"]
    fooled, proven = solved["broken"], [0, 1, 2, 45]  # image 45 needs tuned slopes
    assert not certified(target, x[fooled], y[fooled], threat).any()
    assert certified(target, x[proven], y[proven], threat).all()
