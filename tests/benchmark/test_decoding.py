"""Each image is decoded once, within one bound on memory, and neither that nor the threads change any result."""

import copy
import gc
import threading
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.datasets import ImageFolder

import rvbench
from helpers import Linear
from rvbench.data import as_images, open_dataset
from rvbench.execution.payloads import pack

SHAPE = (3, 64, 64)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 64, 64, 3), dtype=np.uint8)
X = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
MODEL = Linear(2, SHAPE)
GUESSING = {"allow_low_accuracy": True}


def write_set(root="set", pixels=PIXELS):
    files = [Path(root, str(row // 6), f"{row:02}.png").absolute() for row in range(12)]
    for file, image in zip(files, pixels, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return files


def before_each_decoding(monkeypatch, action):
    upright = ImageOps.exif_transpose
    monkeypatch.setattr(ImageOps, "exif_transpose", lambda picture: action(Path(picture.filename)) or upright(picture))


def room_for(count, monkeypatch):
    monkeypatch.setattr("rvbench.data.decoded.MAX_BYTES", int((count + 0.9) * PIXELS[0].nbytes))


@pytest.fixture
def decoded(monkeypatch):
    files = []
    before_each_decoding(monkeypatch, files.append)
    return files


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_a_command_decodes_each_file_once(decoded):
    files = write_set()
    rvbench.run(
        model=[MODEL, Linear(2, SHAPE, seed=1)],
        dataset="set",
        attack="fgsm,pgd",
        eps="0.001,0.002",
        results="r",
        **GUESSING,
    )
    assert sorted(decoded) == files


def test_past_the_bound_the_result_is_the_same(decoded, monkeypatch):
    files = write_set()
    expected = rvbench.evaluate(MODEL, "set", "fgsm", 0.001, results="all", **GUESSING)
    room_for(5, monkeypatch)
    decoded.clear()
    result = rvbench.evaluate(MODEL, "set", "fgsm", 0.001, results="some", **GUESSING)
    assert [decoded.count(file) == 1 for file in files] == [True] * 5 + [False] * 7
    assert torch.equal(result.x_adv, expected.x_adv) and torch.equal(result.robust, expected.robust)
    (first,), (second,) = (Path(store).glob("runs/*.json") for store in ("all", "some"))
    assert first.name == second.name


@pytest.mark.parametrize("room", [None, 5])
def test_all_corruptions_and_models_share_the_images_and_the_bound(room, decoded, monkeypatch):
    files = [file for kind in ("fog", "snow") for level in range(1, 6) for file in write_set(f"c/{kind}/{level}")]
    if room:
        room_for(room, monkeypatch)
    rvbench.corruptions([MODEL, Linear(2, SHAPE, seed=1)], "c", **GUESSING)
    counts = Counter(decoded)
    assert sorted(counts) == files and list(counts.values()).count(1) == (room or len(files))


def test_sets_share_the_bound_and_one_that_is_gone_frees_its_part(decoded, monkeypatch):
    files = write_set()
    room_for(5, monkeypatch)

    def kept_of(images):
        images[:]
        decoded.clear()
        assert torch.equal(images[:][0], X)
        return len(files) - len(decoded)

    first = open_dataset("set").test
    assert (kept_of(first), kept_of(open_dataset("set").test)) == (5, 0)
    gc.disable()
    try:
        first.cycle = first
        del first
        assert kept_of(open_dataset("set").test) == 5
    finally:
        gc.enable()


def test_a_later_command_sees_files_that_have_changed():
    for pixels, x in ((PIXELS, X), (PIXELS[::-1], X.flip(0))):
        write_set(pixels=pixels)
        assert torch.equal(rvbench.evaluate(MODEL, "set", "fgsm", 0).x_adv, x)


def test_writing_to_what_was_read_leaves_the_kept_images_alone():
    write_set()
    for images in (open_dataset("set").test, as_images(ImageFolder("set", transforms.ToTensor()))):
        images.read(torch.tensor([3])).zero_()
        assert torch.equal(images[torch.tensor([3, 0, 3])][0], X[[3, 0, 3]])


def test_neither_a_worker_nor_a_copy_gets_the_kept_images(decoded):
    write_set()
    images = open_dataset("set").test
    images[:]
    payload = pack(images.subset(torch.tensor([7])))
    assert len(payload.contents) < 2 * PIXELS[0].nbytes and torch.equal(payload.open()[:][0], X[7:8])
    assert len(decoded) == 12
    assert torch.equal(copy.deepcopy(images)[:][0], X) and len(decoded) == 24


def test_files_are_decoded_side_by_side_and_the_first_bad_one_is_named(monkeypatch):
    files, later_has_failed = write_set(), threading.Event()
    images, filters = open_dataset("set", resize=32).test, list(warnings.filters)

    def fail(file):
        if file == files[9]:
            later_has_failed.set()
            raise OSError("the later one")
        if file == files[2]:
            raise OSError("the earlier one" if later_has_failed.wait(60) else "there is no second thread")

    before_each_decoding(monkeypatch, fail)
    for _ in range(2):
        with pytest.raises(rvbench.UserError, match=r"02\.png: the earlier one"):
            images[:]
    assert warnings.filters == filters


def test_the_items_of_a_dataset_are_kept_too():
    files, opened = write_set(), []
    folder = ImageFolder("set", transforms.ToTensor(), loader=lambda file: opened.append(file) or Image.open(file))
    assert torch.equal(rvbench.evaluate(MODEL, folder, "fgsm", 0).x_adv, X)
    assert [opened.count(str(file.relative_to(Path.cwd()))) for file in files[1:]] == [1] * 11
