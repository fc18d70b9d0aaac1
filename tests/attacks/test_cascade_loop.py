"""What the one loop promises for every model: its goals, its batches, its cost and its account of itself."""

import re
from dataclasses import replace

import pytest
import torch
from masking import MASKS, Noisy, Wrapped
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import rvbench
from helpers import Linear, codes, linear_problem
from rvbench.attacks.cascade.schedule import SCHEDULES
from rvbench.attacks.gradients.choices import Choices
from rvbench.attacks.gradients.goals import Goal
from rvbench.attacks.gradients.replay import Replayed
from rvbench.attacks.gradients.sources import Source
from rvbench.attacks.gradients.views import plain_view
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

RADII = {"linf": 0.02, "l2": 0.1, "l1": 0.25, "l0": 1}


def network(classes=10):
    with seeded("network"):
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 24), nn.ReLU(), Linear(classes, (24,))).eval()


def network_problem(n):
    model, x = network(), linear_problem(n=n)[1]
    return model, (x, model(x).argmax(1))


@pytest.mark.parametrize("norm", RADII)
def test_negligible_noise_changes_no_figure(norm):
    model, x, y = linear_problem(n=48)
    plain, noisy = (rvbench.evaluate(m, (x, y), eps=RADII[norm], norm=norm) for m in (model, Noisy(model, 1e-5)))
    assert plain.robust_accuracy < 0.9 and noisy.robust_accuracy == pytest.approx(plain.robust_accuracy, abs=0.005)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.08), ("l2", 0.4), ("l1", 1.0), ("l0", 2)])
def test_distances_agree_with_a_run_at_one_radius(norm, eps):
    model, data = network_problem(64)
    accuracy = rvbench.evaluate(model, data, eps=eps, norm=norm).robust_accuracy
    assert 0.02 < accuracy < 0.98
    assert rvbench.distances(model, data, norm=norm).accuracy_at(eps) == pytest.approx(accuracy, abs=0.02)


def driven(model, x, y, eps, **options):
    (record,) = rvbench.run(model=model, dataset=(x, y), eps=eps, **options)
    return record


@pytest.mark.parametrize("mask", ["one-hot", "saturated softmax", "no_grad"])
def test_a_targeted_figure_depends_on_the_decisions_alone(mask):
    model, x, y = linear_problem(n=48)
    right, masked = (driven(m, x, y, 0.04, target=3)["success_rate"] for m in (model, Wrapped(model, MASKS[mask])))
    assert 0.2 < right == masked < 0.9


def test_a_target_among_many_classes_costs_a_few_untargeted_runs():
    model, x, y = linear_problem(1000, n=64, shape=(1, 12, 12))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    costs = []
    for options in ({}, {"target": "random"}):
        calls.clear()
        record = driven(model, x, y, 0.02 if options else 0.002, **options)
        costs.append((len(calls), record["forward_passes"] + record["backward_passes"]))
    assert all(targeted < 4 * plain for plain, targeted in zip(*costs, strict=True))


@pytest.mark.parametrize("where", ["before the decision", "after it"])
def test_reordered_classes_change_no_figure(where):
    model, x, y = linear_problem(n=48)
    order, shuffled = torch.randperm(10, generator=torch.Generator().manual_seed(0)), Linear()
    shuffled.weight.data = model.weight.data[order]
    answers = {
        "before the decision": lambda logits: logits[:, order.argsort()].argmax(1),
        "after it": lambda logits: order[logits.argmax(1)],
    }[where]
    hard = Wrapped(shuffled, lambda m, x: functional.one_hot(answers(m(x)), 10).float())
    assert torch.equal(rvbench.evaluate(hard, (x, y), eps=0.02).robust, model.exactly_robust(x, y, 0.02))


def rows_of(x):
    return torch.arange(len(x))


def residual(h):
    for _ in range(3):
        h = h + 0.1 * h.tanh()
    return h


def assigned(out, mask, values):
    out[mask] = values[mask]
    return out


# Each takes the second branch where `gate` is above 0.
CHOICES = {
    "where": lambda gate, first, second: torch.where(gate[:, None] > 0, second, first),
    "mask": lambda gate, first, second: (mask := (gate > 0).float().unsqueeze(1)) * second + (1 - mask) * first,
    "then residual steps": lambda *given: residual(CHOICES["where"](*given)),
    "then in place": lambda *given: CHOICES["where"](*given).add_(1).relu_(),
    "topk": lambda gate, *both: torch.stack(both, 1)[
        rows_of(gate), torch.stack([0 * gate, gate, 0 * gate - 1], 1).topk(1).indices[:, 0] % 2
    ],
    "assignment": lambda gate, first, second: assigned(first.clone(), gate > 0, second),
    "first exit": lambda gate, *both: torch.stack(both, 1)[
        rows_of(gate), (torch.stack([gate, gate], 1) <= torch.tensor([0, torch.inf])).float().argmax(1)
    ],
    "router": lambda gate, *both: (
        torch.stack([*both, both[0]], 1)
        .gather(1, torch.stack([0 * gate, gate, 0 * gate - 1], 1).argmax(1).view(-1, 1, 1).expand(-1, 1, 2))
        .squeeze(1)
    ),
}


def if_any(gate, first, second):
    out = first.clone()
    if (is_hard := gate > 0).any():
        out[is_hard] = second[is_hard]
    return out


def by_expert(gate, *experts):
    weight, expert = torch.stack([0 * gate, gate]).softmax(0).max(0)
    out = torch.zeros_like(experts[0])
    for index in expert.unique().tolist():
        rows = (expert == index).nonzero()[:, 0]
        out = out.index_add(0, rows, weight[rows, None] * experts[index][rows])
    return out


def leaving_early(gate, first, second):
    """The second branch needs two choices in a row, and the index of a maximum is no choice at all."""
    out, rows = torch.zeros_like(first), rows_of(gate)
    assert gate.min() > -1
    for threshold in (-0.02, 0):
        level, _ = torch.stack([gate[rows], gate[rows] - 1], 1).max(1)
        is_done = level <= threshold
        out[rows[is_done]] = first[rows[is_done]]
        if not len(rows := rows[~is_done]):
            return out
    out[rows] = second[rows]
    return out


SKIPPING = {
    "if any": if_any,
    "by expert": by_expert,
    "leaving early": leaving_early,
    "loop": lambda gate, first, second: torch.stack([second[i] if gate[i] > 0 else first[i] for i in range(len(gate))]),
}


class Branches(nn.Module):
    """The first branch cannot be fooled, and its slope leads away from the gate. The second is always wrong."""

    def __init__(self, choose):
        super().__init__()
        self.choose, self.direction = choose, Linear(1, (1, 16, 16))

    def forward(self, x):
        along = self.direction(x)[:, 0] / self.direction.weight.abs().sum()
        first = torch.stack([torch.ones_like(along), -along], 1)
        return self.choose(along - 0.04, first, first.flip(1))


@pytest.mark.parametrize("kind", CHOICES | SKIPPING)
def test_reaches_a_branch_that_no_gradient_points_to(kind):
    model = Branches((CHOICES | SKIPPING)[kind])
    x = 0.5 + model.direction.weight.detach().sign().view(1, 1, 16, 16) * torch.linspace(-0.035, 0.025, 30).view(
        -1, 1, 1, 1
    )
    with Choices(len(x)) as choices:
        watched = model(x.clone().requires_grad_())
    assert (choices.count or choices.deciding) and torch.equal(watched, model(x))
    result = rvbench.evaluate(model, (x, torch.zeros(30, dtype=torch.long)), eps=0.04)
    assert "branches" in codes(result.notes)
    assert torch.equal(result.robust, torch.linspace(-0.035, 0.025, 30) < 0)


def test_a_loop_that_a_forced_choice_would_never_end_is_left_alone():
    linear, x, y = linear_problem(n=32)

    def refined(points):
        logits = linear(points)
        while not (logits.abs().sum(1) > 1e-3).all():
            logits = logits.tanh() + 1e-9
        return logits

    found, expected = (rvbench.evaluate(model, (x, y), eps=0.02).robust for model in (refined, linear))
    assert expected.any() and torch.equal(found, expected)


@pytest.mark.parametrize("trouble", ["undefined where not taken", "behind a choice without a gradient"])
def test_forcing_a_route_never_stops_a_run_that_would_work(trouble):
    linear, x, y = linear_problem(n=32)

    def model(points):
        logits = linear(points)
        rows, excess = rows_of(logits), logits[:, 0] - logits[:, 1]
        if trouble == "behind a choice without a gradient" and len(rows) > 4:
            rows = rows[excess.detach().abs() > 1e9]
        if len(rows := rows[excess[rows] > 0]):
            factor = excess[rows].sqrt() if trouble == "undefined where not taken" else excess[rows].abs()
            logits = logits.index_put((rows,), (1 + factor[:, None]) * logits[rows])
        return logits

    result = rvbench.evaluate(model, (x, y), eps=0.02)
    assert "branches" in codes(result.notes) and torch.equal(result.robust, linear.exactly_robust(x, y, 0.02))


def test_a_finite_mask_does_not_swamp_the_gradient():
    def gradient(fill):
        x = linear_problem(n=4)[1].flatten(1).requires_grad_()
        with Choices(4):
            weights = x.masked_fill(x < 0.5, fill).softmax(1)
        return torch.autograd.grad(weights[:, ::2].sum(), x)[0]

    torch.testing.assert_close(gradient(-1e9), gradient(-torch.inf))


def test_a_detector_keeps_its_orthogonal_steps_in_16_bits(monkeypatch):
    class Watched(Linear, rvbench.Guarded):
        def guarded(self, x):
            return Linear.forward(self, x), x.mean((1, 2, 3)) - 0.7

    monkeypatch.setattr("rvbench.attacks.gradients.views.half_types", lambda *_: [torch.float16])
    assert {"half_precision", "orthogonal"} <= codes(
        rvbench.evaluate(Watched(), linear_problem(n=32)[1:], eps=0.02).notes
    )


def test_noise_from_a_private_generator_is_not_taken_for_progress():
    linear, x, y = linear_problem(2, n=100)
    own = torch.Generator().manual_seed(0)
    model = Wrapped(linear, lambda m, x: m(x + 0.1 * torch.randn(x.shape, generator=own)))
    result = rvbench.evaluate(model, (x, y), eps=0.02)
    assert "unsettled" not in codes(result.warnings)
    assert result.robust_accuracy == pytest.approx(Noisy(linear, 0.1).exact_accuracy(x, y, 0.02), abs=0.03)


class Calls(TorchFunctionMode):
    """Notes the rows of each backward pass, and each read of a value that a device would have to wait for."""

    READS = frozenset(["item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "unique"])

    def __init__(self):
        super().__init__()
        self.rows, self.waits = [], 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        is_masked = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.waits += 64 in self.rows and (name in self.READS or is_masked)  # the probes come before the steps
        if name == "grad":
            self.rows.append(len(args[1][0]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.08), ("l2", 0.4)])
def test_gradient_calls_fill_the_batch_and_seldom_wait(norm, eps):
    model, (x, y) = network_problem(256)
    with Calls() as calls, seeded("calls"):
        rvbench.get_attack("cascade")()(Target(model, 10, batch_size=64), x, y, Threat(norm, eps))
    assert calls.rows.count(64) >= 0.9 * len(calls.rows) and calls.waits <= len(calls.rows) / 4


def test_a_few_easy_images_need_no_probe():
    model, (x, y) = network_problem(4)
    result = rvbench.evaluate(model, (x, y), eps=0.5)
    assert result.robust_accuracy == 0 and result.forward_passes + result.backward_passes < 8 * 4


def test_the_note_gives_the_images_left_against_the_passes():
    model, data = network_problem(200)
    result = rvbench.evaluate(model, data, eps=0.08)
    (note,) = result.notes
    *curve, idle = (int(number.replace(",", "")) for number in re.findall(r"\d+(?:,\d+)*", note.message))
    left, passes = curve[::2], curve[1::2]
    assert left == sorted(left, reverse=True) and passes == sorted(passes) and left[-1] == result.robust.sum()
    assert 0.8 < (passes[-1] + idle) / (result.forward_passes + result.backward_passes) <= 1


def test_a_search_that_the_budget_cuts_short_says_so(monkeypatch):
    monkeypatch.setitem(SCHEDULES, "standard", replace(SCHEDULES["standard"], budget=1, least_pay=0, price=torch.inf))
    assert "unsettled" in codes(rvbench.evaluate(*network_problem(32), eps=0.08).warnings)


@pytest.mark.parametrize("recorder", ["faithful", "stuck", "refusing"])
def test_a_recorded_gradient_is_used_only_if_it_is_right(recorder):
    def record(work):
        if recorder == "refusing":
            raise RuntimeError("this work waits for the device")
        work()
        outputs = replayed.outputs

        def replay():
            replays.append(1)
            if recorder == "faithful":
                work()
                for recorded, new in zip(outputs, replayed.outputs, strict=True):
                    recorded.copy_(new)
            replayed.outputs = outputs

        return replay

    model, (x, y) = network_problem(8)
    target, replays = Target(model), []
    replayed = Replayed(Source(plain_view(target), Goal()).computed, target.ledger, record)
    for _ in range(8):
        inputs = torch.rand_like(x), y, (y + 1) % 10, torch.ones(8)
        torch.testing.assert_close(
            list(replayed(*inputs)), list(Source(plain_view(Target(model)), Goal()).computed(*inputs))
        )
    assert len(replays) == {"faithful": 5, "stuck": 1, "refusing": 0}[recorder]
    assert target.ledger.forward == target.ledger.backward == 8 * (8 + bool(replays))
