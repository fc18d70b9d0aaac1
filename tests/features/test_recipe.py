"""Extra images and TensorBoard, at toy size."""

from pathlib import Path

import numpy as np
import pytest

import rvbench
from helpers import cli_json, refusal

TRAIN = "train", "--defense", "trades", "--dataset", "data.npz", "--profile", "quick", "--batch-size", 10


@pytest.fixture(autouse=True)
def images():
    """The dataset's images are dark, and the extra ones bright but for a copy of each test image."""
    random = np.random.default_rng(0)
    dark, bright = (random.integers(low, low + 100, (60, 8, 8, 3), dtype=np.uint8) for low in (0, 150))
    y = np.arange(60) % 2
    dark[50:] = dark[50:] // 2 + 100
    np.savez("data.npz", x_train=dark[:50], y_train=y[:50], x_test=dark[50:], y_test=y[50:])
    np.savez("extra.npz", image=np.concatenate([bright[:20], dark[50:]]), label=y[:30])


def test_each_batch_has_its_share_of_extra_images_and_no_test_image():

    class Watched(rvbench.get_defense("trades")):
        def loss(self, model, batch):
            level = 255 * batch.x.mean((1, 2, 3))
            assert ((level < 100).sum(), (level > 150).sum()) == (7, 3)
            return super().loss(model, batch)

    settings = {"epochs": 2, "batch_size": 10, "extra_share": 0.3}
    rvbench.train(Watched, dataset="data.npz", profile="quick", settings=settings | {"extra_data": "extra.npz"})
    with pytest.raises(AssertionError):
        rvbench.train(Watched, dataset="data.npz", profile="quick", settings={"epochs": 2, "batch_size": 10})


def test_weights_follow_the_files_contents_and_each_epoch_reaches_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train = *TRAIN, "--set", "epochs=3", "--set", "average_decay=0.9", "--tensorboard", "logs", "--set"
    (first,) = cli_json(*train, "extra_data=extra.npz")
    Path("extra.npz").rename("moved.npz")
    assert cli_json(*train, "extra_data=moved.npz")[0]["cached"] and "70% extra" in first["training"]["schedule"]
    run = events.EventAccumulator(f"logs/{Path(first['weights']).stem}").Reload()
    assert [each.step for each in run.Scalars("train/loss")] == [1, 2, 3] and run.Scalars("train/validation")
    np.savez("moved.npz", x=np.zeros((4, 8, 8, 3), np.uint8), y=[0, 1, 0, 1])
    assert cli_json(*train, "extra_data=moved.npz")[0]["weights"] != first["weights"]


@pytest.mark.parametrize(("side", "label", "cause"), [(9, 1, "9 x 9"), (8, 2, "0 to 1"), (0, 0, "Cannot read")])
def test_a_file_that_does_not_fit_is_refused(side, label, cause):
    if side:
        np.savez("bad.npz", x=np.full((2, side, side, 3), 200, np.uint8), y=[0, label])
    assert cause in refusal(*TRAIN, "--set", "extra_data=bad.npz")
