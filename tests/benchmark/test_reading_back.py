"""Saved examples give the same verdicts when they are read with the flags that made them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rvbench
from helpers import Linear, cli_json, linear_problem, refusal
from rvbench.data import open_dataset
from rvbench.data.image_files import Preprocessing, Resize


@pytest.fixture
def model():
    """It gets all of the folder photos right."""
    Path("unsorted/0").mkdir(parents=True)
    for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 11, 13), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"unsorted/0/{row:02}.png")
    model, images = Linear(2), open_dataset("unsorted", resize="9:6").test
    for path, label in zip(images.files(), model(images[:][0]).argmax(1).tolist(), strict=True):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        path.rename(f"photos/{label}/{path.name}")
    return model


@pytest.mark.parametrize("saved", ["out", "out.npz"])
def test_examples_are_not_resized_again(model, saved):
    flags = {"model": model, "attack": "fgsm", "resize": "9:6", "eight_bit": True}
    x, y = open_dataset("photos", resize="9:6").test[:]
    right = model.exactly_robust(x, y, 8 / 255)
    rvbench.run(dataset="photos", save_adv=saved, **flags)
    assert 0 < right.sum() < len(right)
    assert rvbench.run(dataset=saved, eps=0, **flags)[0]["clean_accuracy"] == right.double().mean()
    for scaling in ("9:6", Preprocessing("a model's own", Resize(9, 6), channels=1)):
        points, labels = open_dataset(saved, resize=scaling).test[:]
        assert torch.equal(model(points).argmax(1) == labels, right)


def test_another_size_is_not_ignored(model):
    rvbench.run(model=model, attack="fgsm", dataset="photos", resize="9:6", eight_bit=True, save_adv="out")
    rvbench.run(model=model, attack="fgsm", dataset="photos", resize="9:6", save_adv="out.npz")
    assert open_dataset("out", resize=4).test[:1][0].shape == (1, 1, 4, 4)
    with pytest.raises(rvbench.UserError, match="resize is for"):
        open_dataset("out.npz", resize=4)


def test_examples_whose_shape_could_be_either_layout_keep_theirs():
    model, x, y = linear_problem(2, n=8, shape=(3, 5, 3))
    rvbench.run(model=model, attack="fgsm", eps=0, dataset=(x, y), save_adv="out.npz")
    assert torch.equal(open_dataset("out.npz").test[:][0], x)


def test_a_defense_is_not_trained_on_a_folder_of_its_examples():
    flags = "run", "--defense", "standard", "--attack", "fgsm", "--n", 16, "--8bit"
    (made,) = cli_json(*flags, "--eps", "2/255", "--save-adv", "out")
    assert "--weights" in refusal(*flags, "--dataset", "out", "--eps", 0)
    (trained,) = cli_json("train", "--defense", "standard")
    (read,) = cli_json(*flags, "--dataset", "out", "--eps", 0, "--weights", trained["weights"])
    assert read["clean_accuracy"] == made["robust_accuracy"] < made["clean_accuracy"]
