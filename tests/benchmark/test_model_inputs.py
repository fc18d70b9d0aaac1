"""A model gets its images in the form that it takes, or a refusal whose cure gives the right figure."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rvbench
from helpers import Linear, cli_json, linear_problem, refusal

EPS, SHAPE = 0.02, (3, 4, 6)
MODEL, X, Y = linear_problem(4, shape=SHAPE)
ROBUST = MODEL.exactly_robust(X, Y, EPS)
GREY = (255 * X[:, :1]).byte()


def robust(model, data, **options):
    result = rvbench.evaluate(model, data, eps=EPS, **options)
    assert not result.warnings
    return result.robust


def write_folders(pixels, names):
    for row, (image, name) in enumerate(zip(pixels, names, strict=True)):
        Path("set", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(f"set/{name}/{row:02}.png")
    return "set"


def convolution(kind, model, shape):
    """The linear model as a layer that insists on its axes."""
    layer = kind(shape[0], len(model.weight), shape[1:])
    layer.weight.data, layer.bias.data = model.weight.data.view(-1, *shape), -0.5 * model.weight.data.sum(1)
    return nn.Sequential(layer, nn.Flatten())


def test_a_model_that_takes_its_channels_last_gets_them_so_also_from_saved_examples():
    network = convolution(nn.Conv2d, MODEL, SHAPE)
    np.savez("set.npz", x=X.permute(0, 2, 3, 1).numpy(), y=Y.numpy())
    flags = {"model": lambda x: network(x.permute(0, 3, 1, 2) / 2), "mean": [0, 0, 0], "std": 0.5}
    [attacked] = rvbench.run(dataset="set.npz", eps=EPS, save_adv="adv.npz", **flags)
    [again] = rvbench.run(dataset="adv.npz", eps=0, **flags)
    assert attacked["robust_accuracy"] == again["clean_accuracy"] == ROBUST.double().mean()


def test_a_model_that_runs_on_mixed_up_pixels_is_refused():
    def dense(x):
        return MODEL(x.reshape(-1, 4, 6, 3).permute(0, 3, 1, 2))

    arrays = X.permute(0, 2, 3, 1).numpy(), Y.numpy()
    with pytest.raises(rvbench.UserError, match=r"channels last.*x = x\.permute\(0, 2, 3, 1\)"):
        rvbench.evaluate(dense, arrays, n=2)
    assert torch.equal(robust(lambda x: dense(x.permute(0, 2, 3, 1)), arrays), ROBUST)


def test_signals_and_rows_of_values_reach_the_model_without_an_added_axis():
    signals, layer = X.flatten(2), nn.Linear(72, 4)
    layer.weight.data, layer.bias.data = MODEL.weight.data, -0.5 * MODEL.weight.data.sum(1)
    assert torch.equal(robust(convolution(nn.Conv1d, MODEL, (3, 24)), (signals, Y)), ROBUST)
    assert torch.equal(robust(layer, (signals, Y)), ROBUST)


def test_a_model_that_fails_in_every_form_is_told_the_axes():
    with pytest.raises(rvbench.UserError, match=r"\(N, C, H, W\) = \(32, 1, 3, 24\).*other axes"):
        rvbench.evaluate(nn.Conv3d(2, 4, 3), (X.flatten(2), Y))


@pytest.mark.parametrize("normalization", [{}, {"mean": [0, 0, 0], "std": [1, 1, 1]}])
def test_grey_files_reach_a_colour_model_as_rgb(normalization):
    x = GREY.repeat(1, 3, 1, 1) / 255
    y = MODEL(x).argmax(1)
    found = robust(MODEL, write_folders(GREY, map(str, y.tolist())), **normalization)
    assert torch.equal(found, MODEL.exactly_robust(x, y, EPS)[y.argsort(stable=True)])


def test_grey_corruptions_reach_a_colour_model_as_rgb():
    y = MODEL(GREY[:8].repeat(1, 3, 1, 1) / 255).argmax(1)
    Path("grey/fog").mkdir(parents=True)
    for severity in range(1, 6):
        Path(write_folders(GREY[:8], map(str, y.tolist()))).rename(f"grey/fog/{severity}")
    assert [record["accuracy"] for record in rvbench.corruptions(MODEL, "grey")[:5]] == [1] * 5


def test_grey_arrays_leave_the_choice_of_threat_to_the_user():
    x = GREY.repeat(1, 3, 1, 1) / 255
    y = MODEL(x).argmax(1)
    with pytest.raises(rvbench.UserError, match="Convert them to RGB"):
        rvbench.evaluate(MODEL, (GREY, y))
    summed = Linear(4, (1, 4, 6))
    summed.weight.data = MODEL.weight.data.view(4, 3, -1).sum(1)
    assert torch.equal(
        robust(lambda x: MODEL(x.repeat(1, 3, 1, 1)), (GREY, y)), summed.exactly_robust(x[:, :1], y, EPS)
    )


@pytest.mark.parametrize("grey_row", [0, 5])
@pytest.mark.parametrize("kind", [list, lambda items: torch.utils.data.Subset(items, range(len(items)))])
def test_a_grey_picture_among_colour_ones_is_converted(grey_row, kind):
    pictures = [Image.fromarray(image[0].numpy()) for image in GREY]
    items = [(picture if row == grey_row else picture.convert("RGB"), 0) for row, picture in enumerate(pictures)]
    assert torch.equal(rvbench.evaluate(MODEL, kind(items), "fgsm", 0).x_adv, GREY.repeat(1, 3, 1, 1) / 255)


class Differentiating(nn.Module):
    """It takes a gradient without switching gradients on, and halves its input by one that is always 2."""

    def __init__(self, by_weight):
        super().__init__()
        self.gain, self.by_weight = nn.Parameter(torch.ones(1)), by_weight

    def forward(self, x):
        leaf = self.gain if self.by_weight else x.requires_grad_()
        return MODEL(2 * x / torch.autograd.grad(2 * leaf.sum(), leaf)[0])


@pytest.mark.parametrize("by_weight", [False, True])
def test_a_model_may_need_gradients_in_order_to_run(by_weight):
    model = Differentiating(by_weight)
    assert torch.equal(robust(model, (X, Y), results="store"), ROBUST)
    assert model.gain.requires_grad and model.gain.grad is None


@pytest.mark.parametrize(("mean", "std"), [([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), (0.5, 0.5), (0, 1 / 255)])
def test_a_missing_normalisation_is_refused_until_one_is_stated(mean, std):
    def bare(z):
        return MODEL(z * torch.tensor(std).view(-1, 1, 1) + torch.tensor(mean).view(-1, 1, 1))

    with pytest.raises(rvbench.UserError, match=r"and 64 with mean=.*mean=0 std=1"):
        rvbench.evaluate(bare, (X, Y), n=4)
    assert torch.equal(robust(bare, (X, Y), mean=mean, std=std), ROBUST)
    stated = rvbench.evaluate(bare, (X, Y), "fgsm", 0, mean=0, std=1)
    assert stated.clean_accuracy == (bare(X).argmax(1) == Y).double().mean() < 0.6


def test_a_missing_normalisation_is_found_behind_a_sigmoid_too():
    model, x, y = linear_problem(2)
    with pytest.raises(rvbench.UserError, match=r"and 64 with mean=0\.5"):
        rvbench.evaluate(lambda z: model(z * 0.5 + 0.5).diff().sigmoid(), (x, y))


def test_adversarial_examples_are_not_taken_for_a_missing_normalisation():
    model, x, y = linear_problem(2)
    assert rvbench.evaluate(model, (rvbench.evaluate(model, (x, y), eps=0.1).x_adv, y), eps=0).clean_accuracy < 0.2


def test_a_librarys_network_needs_its_normalisation_stated_if_one_does_as_well():
    kind = type("ResNet", (Linear,), {"__module__": "torchvision.models.resnet", "fc": None})
    model, x, y = kind(2, SHAPE), torch.tensor([0.0, 1]).view(2, 1, 1, 1).expand(2, *SHAPE), torch.arange(2)
    model.weight.data = torch.tensor([[-1.0], [1]]).repeat(1, 72)
    with pytest.raises(rvbench.UserError, match="mean=0 std=1"):
        rvbench.evaluate(model, (x, y))
    assert robust(model, (x, y), mean=0, std=1).all()


def test_classes_in_another_order_than_their_names_are_refused_until_it_is_given():
    names, pixels = ["ant", "bee", "dog", "cat"], (255 * X).byte()
    folder = write_folders(pixels, [names[label] for label in MODEL(pixels / 255).argmax(1)])
    with pytest.raises(rvbench.UserError, match=r"and 64 if the classes are numbered in another order.*classes=FILE"):
        rvbench.evaluate(MODEL, folder)
    assert rvbench.evaluate(MODEL, folder, eps=0, classes=names).clean_accuracy == 1


def test_a_model_near_guessing_is_refused_until_that_is_allowed():
    y = torch.randint(4, (len(X),))
    with pytest.raises(rvbench.UserError, match=r"chance is 25.*allow_low_accuracy"):
        rvbench.evaluate(MODEL, (X, y), n=4)
    expected = (MODEL(X).argmax(1) == y).double().mean()
    for flags in ({"eps": 0}, {"eps": EPS, "allow_low_accuracy": True}):
        result = rvbench.evaluate(MODEL, (X, y), "fgsm", **flags)
        assert result.clean_accuracy == expected and [each.code for each in result.warnings] == ["near_chance"]


@pytest.mark.parametrize("command", ["run", "audit", "certify", "distances", "transfer"])
def test_every_command_refuses_a_model_near_guessing(command):
    models = ["--model", "helpers:Linear"] * (2 if command == "transfer" else 1)
    assert "--allow-low-accuracy" in refusal(command, *models, "--model-arg", "shape=1,28,28", "--mean", 0, "--std", 1)


def test_a_weak_model_is_accepted_where_more_images_show_that_it_does_not_guess():
    model, x, y = linear_problem(2, n=1000)
    y = torch.where(torch.arange(1000) % 20 < 8, 1 - y, y)
    y[:32] = torch.arange(32) % 2 ^ model(x[:32]).argmax(1)
    assert rvbench.evaluate(model, (x, y), "fgsm", EPS, n=32).clean_accuracy == 0.5


@pytest.mark.parametrize(("recorded", "is_refused"), [(95, True), (82, False), (50, False)])
def test_a_model_far_below_its_checkpoint_is_refused_whatever_n_is(recorded, is_refused):
    model, x, y = linear_problem(4, n=1000)
    np.savez("set.npz", x=x.numpy(), y=torch.where(torch.arange(1000) % 5 == 4, (y + 1) % 4, y).numpy())
    torch.save({"net": model.state_dict(), "acc": recorded}, "best.pt")
    run = "run", "--model", "helpers:Linear", "--model-arg", "classes=4", "--weights", "best.pt", "--n", 5
    run += "--dataset", "set.npz", "--attack", "fgsm"
    if is_refused:
        assert "--allow-low-accuracy" in refusal(*run)
    assert cli_json(*run, *["--allow-low-accuracy"] * is_refused)[0]["clean_accuracy"] == 0.8


TAGS = (MODEL(X) > 0).float()


@pytest.mark.parametrize(
    "labels", [TAGS, TAGS.bool(), (TAGS + 1e-9) / (TAGS + 1e-9).sum(1, True), MODEL(X).sigmoid(), MODEL(X).topk(2)[1]]
)
def test_several_labels_for_an_image_are_refused_without_advice_to_pick_one(labels):
    for data in ((X, labels), torch.utils.data.TensorDataset(X, labels)):
        with pytest.raises(rvbench.UserError, match="Several labels") as caught:
            rvbench.evaluate(MODEL, data)
        assert "argmax" not in str(caught.value)


def test_one_class_of_several_can_be_scored_by_its_own_logit():
    expected = MODEL(X)[:, 1].abs() > EPS * MODEL.weight[1].abs().sum()
    assert torch.equal(robust(lambda x: MODEL(x)[:, 1], (X, TAGS[:, 1])), expected)


@pytest.mark.parametrize("row", ["2.png,cat dog", "2.png,dog|cat", "2.png,\"['cat', 'dog']\"", "1.png,cat"])
def test_several_labels_in_a_csv_are_refused(row):
    for number in range(3):
        Image.fromarray(GREY[number, 0].numpy()).save(f"{number}.png")
    Path("list.csv").write_text(f"path,label\n0.png,cat\n1.png,dog\n{row}")
    with pytest.raises(rvbench.UserError, match=r"line 4.*Several labels"):
        rvbench.evaluate(Linear(3, (1, 4, 6)), "list.csv")


def test_photos_that_lie_in_several_class_folders_are_refused():
    write_folders(GREY[:4], ["cat", "cat", "dog", "dog"])
    write_folders(GREY[:2], ["dog", "dog"])
    with pytest.raises(rvbench.UserError, match=r"2 images.*Several labels"):
        rvbench.evaluate(Linear(2, (1, 4, 6)), "set")
