"""Several outputs, masked classes and batch statistics give the right figure, or a refusal whose cure does."""

import numpy as np
import pytest
import torch
from torch import nn

import rvbench
from helpers import Linear, linear_problem

EPS = 0.02
MODEL, X, Y = linear_problem(5)
ROBUST = MODEL.exactly_robust(X, Y, EPS)
OTHER, NARROW = Linear(5, seed=7), Linear(3, seed=7)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: (OTHER(x), MODEL(x)),
        lambda x: [MODEL(x) + 0.01 * OTHER(x), MODEL(x)],
        lambda x: (OTHER(x), [x, MODEL(x)]),
        lambda x: (x.flatten(1), MODEL(x)),
        lambda x: (NARROW(x), MODEL(x)),
    ],
)
def test_two_outputs_that_could_be_the_logits_are_refused_until_one_is_picked(forward):
    for model in (forward, rvbench.RejectClass(forward)):
        with pytest.raises(rvbench.UserError, match="could each be the logits"):
            rvbench.evaluate(model, (X, Y), eps=EPS)

    def named(x):
        first, last = forward(x)
        return {"early": first, "logits": last[-1] if isinstance(last, list) else last}

    assert torch.equal(rvbench.evaluate(named, (X, Y), eps=EPS).robust, ROBUST)


def test_two_single_logits_are_refused():
    model, x, y = linear_problem(2)
    with pytest.raises(rvbench.UserError, match="could each be the logits"):
        rvbench.evaluate(lambda x: (x.mean((1, 2, 3)) - 0.5, model(x).diff()), (x, y))
    result = rvbench.evaluate(lambda x: (model(x).diff(), model(x).diff().sigmoid()), (x, y), "fgsm", EPS)
    assert torch.equal(result.robust, model.exactly_robust(x, y, EPS))


@pytest.mark.parametrize(
    "beside",
    [lambda x, _: x.flatten(1), lambda _, z: z.softmax(1), lambda _, z: z.log_softmax(1), lambda _, z: z.sum()],
)
def test_features_or_probabilities_may_follow_the_logits(beside):
    result = rvbench.evaluate(lambda x: (MODEL(x), beside(x, MODEL(x))), (X, Y), eps=EPS)
    assert torch.equal(result.robust, ROBUST) and not result.warnings


def masked(x):
    """The five classes at the even places of ten."""
    return MODEL(x).repeat_interleave(2, 1).masked_fill(torch.arange(10) % 2 == 1, -torch.inf)


def test_classes_may_be_masked_with_minus_infinity():
    result = rvbench.evaluate(masked, (X, 2 * Y), eps=EPS, results="store")
    assert torch.equal(result.robust, ROBUST) and not result.warnings
    np.savez("even.npz", x=X.numpy(), y=2 * Y.numpy())
    np.savez("all.npz", x=X.numpy(), y=Y.numpy())
    driven, expected = (
        rvbench.run(model=model, dataset=file, eps=0.04, target=target)[0]["success_rate"]
        for model, file, target in ((masked, "even.npz", 2), (MODEL, "all.npz", 1))
    )
    assert 0 < driven == expected < 1


def test_an_image_whose_classes_are_all_masked_is_an_error():
    with pytest.raises(rvbench.UserError, match="NaN or infinite"):
        rvbench.evaluate(lambda x: masked(x).masked_fill(x[:, 0, 0, :1] > 0.7, -torch.inf), (X, 2 * Y), "fgsm")


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(MODEL, nn.BatchNorm1d(5, track_running_stats=False)),
        lambda x: MODEL(0.5 + x - x.mean((0, 3), keepdim=True)),
    ],
)
def test_under_batch_statistics_the_figure_is_that_of_the_returned_batch(model):
    y = model(X).argmax(1)
    result = rvbench.evaluate(model, (X, y), "pgd", EPS)
    assert [warning.code for warning in result.warnings] == ["batch_dependent"] and result.clean_accuracy == 1
    assert torch.equal(result.robust, model(result.x_adv).argmax(1) == y) and 0 < result.robust_accuracy < 1


@pytest.mark.parametrize("size", [100, 300])
def test_under_batch_statistics_no_shard_cuts_a_batch(size):
    _, x, _ = linear_problem(5, n=300)
    model = nn.Sequential(MODEL, nn.BatchNorm1d(5, track_running_stats=False))

    def answers(images):
        return torch.cat([model(batch).argmax(1) for batch in images.split(size)])

    result = rvbench.evaluate(model, (x, answers(x)), "fgsm", EPS, batch_size=size)
    assert torch.equal(result.robust, answers(result.x_adv) == answers(x)) and 0 < result.robust_accuracy < 1


def test_batch_statistics_are_noticed_where_all_batches_are_much_alike():
    x = torch.rand(32, 1, 24, 24, generator=torch.Generator().manual_seed(0)) * torch.tensor([0.5, 1] * 16).view(
        -1, 1, 1, 1
    )
    model = nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), Linear(5, (1, 24, 24)))
    result = rvbench.evaluate(model, (x, model(x).argmax(1)), "fgsm", 0, batch_size=16)
    assert "batches of 16" in result.warnings[0].message


def test_a_stored_figure_under_batch_statistics_is_for_its_batch_size_alone():
    np.savez("set.npz", x=X.numpy(), y=Y.numpy())
    model = nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), Linear(5))
    model[0].weight.data.fill_(X.std()), model[0].bias.data.fill_(0.5)
    flags = {"model": model, "dataset": "set.npz", "attack": "fgsm", "eps": EPS, "results": "store"}
    assert [rvbench.run(batch_size=size, **flags)[0]["cached"] for size in (64, 32, 64)] == [False, False, True]


def test_under_batch_statistics_an_image_has_no_distance():
    with pytest.raises(rvbench.UserError, match="no distance of its own"):
        rvbench.distances(nn.Sequential(MODEL, nn.BatchNorm1d(5, track_running_stats=False)), (X, Y))


def test_a_certificate_needs_a_finite_mask():
    layer = nn.Linear(5, 6)
    layer.weight.data, layer.bias.data = torch.eye(6, 5), torch.tensor([0, 0, 0, 0, 0, -torch.inf])
    with pytest.raises(rvbench.UserError, match="finite mask like -1e4"):
        rvbench.certify(nn.Sequential(MODEL, layer), (X, Y), eps=EPS)
    layer.bias.data[5] = -1e4
    assert rvbench.certify(nn.Sequential(MODEL, layer), (X, Y), eps=EPS).certified_accuracy == ROBUST.double().mean()
