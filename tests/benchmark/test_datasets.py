"""The named datasets. Downloads come from a server of the test's own."""

import gzip
import hashlib
import io
import pickle
import shutil
import socket
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100, FashionMNIST

from helpers import DEBIAN, SHARED, cli, needs_shared
from rvbench.catalogue.methods import recipe_for
from rvbench.core.errors import UserError
from rvbench.data import cifar, download, open_dataset, tiny_imagenet


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def point_downloads_at(url, monkeypatch):
    monkeypatch.setattr(FashionMNIST, "mirrors", [f"{url}/"])
    for reader in (CIFAR10, CIFAR100):
        monkeypatch.setattr(reader, "url", f"{url}/{reader.filename}")
    monkeypatch.setattr(tiny_imagenet, "ARCHIVE", download.Download(f"{url}/tiny-imagenet-200.zip", ""))


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """The folder that every download is answered from."""
    (folder := tmp_path / "served").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    point_downloads_at(f"http://127.0.0.1:{server.server_port}", monkeypatch)
    yield folder
    server.shutdown()
    server.server_close()


def write_fashion(folder, level=9, first_label=9):
    """The first 20 images of each part, as IDX files."""
    folder.mkdir(parents=True, exist_ok=True)
    mini = open_dataset("fashion-mini")
    for split, images in (("train", mini.train), ("t10k", mini.test)):
        x, y = images.read(torch.arange(20)).numpy(), bytes([first_label, *images.labels[1:20].tolist()])
        files = {"images-idx3": struct.pack(">4I", 0x803, 20, 28, 28) + x.tobytes()}
        files["labels-idx1"] = struct.pack(">2I", 0x801, 20) + y
        for kind, content in files.items():
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content, level))
    return mini.test.first(20).digest


def write_cifar(reader, folder, monkeypatch):
    """An archive in the real layout, with four images a batch."""
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    batch = pickle.dumps({"data": pixels, "labels" if reader is CIFAR10 else "fine_labels": [3, 0, 2, 1]})
    meta = pickle.dumps({reader.meta["key"]: list("abcd")})
    files = {name: batch for name, _ in reader.train_list + reader.test_list} | {reader.meta["filename"]: meta}
    with tarfile.open(folder / reader.filename, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{reader.base_folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    for part in ("train_list", "test_list"):
        monkeypatch.setattr(reader, part, [[name, hashlib.md5(batch).hexdigest()] for name, _ in getattr(reader, part)])
    monkeypatch.setattr(reader, "meta", {**reader.meta, "md5": hashlib.md5(meta).hexdigest()})
    monkeypatch.setattr(reader, "tgz_md5", md5(folder / reader.filename))
    return torch.from_numpy(pixels).view(4, 3, 32, 32) / 255


@pytest.mark.parametrize("inside", ["", "fashion-mnist", "FashionMNIST/raw"])
def test_recompressed_fashion_mnist_is_read_in_place(inside, tmp_path):
    digest = write_fashion(tmp_path / "data" / inside, level=1)
    before = sorted(tmp_path.rglob("*"))
    dataset = open_dataset("fashion-mnist", tmp_path / "data")
    assert (dataset.test.digest, dataset.family, len(dataset.train)) == (digest, "fashion", 20)
    assert sorted(tmp_path.rglob("*")) == before


def test_other_or_damaged_files_under_fashion_mnists_names_are_refused(tmp_path):
    write_fashion(tmp_path / "data", first_label=7)
    with pytest.raises(UserError, match="perhaps MNIST"):
        open_dataset("fashion-mnist", tmp_path / "data").load_test()
    write_fashion(tmp_path / "data")
    file = tmp_path / "data" / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(UserError, match=f"Cannot read .*{file.name}"):
        open_dataset("fashion-mnist", tmp_path / "data").load_test()


def test_fashion_mnist_is_downloaded_once(served, monkeypatch):
    digest = write_fashion(served)
    monkeypatch.setattr(FashionMNIST, "resources", [(file.name, md5(file)) for file in served.iterdir()])
    assert open_dataset("fashion-mnist").test.digest == digest
    shutil.rmtree(served)
    assert len(open_dataset("fashion-mnist").train) == 20


@pytest.mark.parametrize(("name", "reader", "training"), [("cifar10", CIFAR10, 20), ("cifar100", CIFAR100, 4)])
@pytest.mark.parametrize("by_hand", [False, True])
def test_cifar_comes_from_its_archive(name, reader, training, by_hand, served, tmp_path, monkeypatch):
    x = write_cifar(reader, tmp_path if by_hand else served, monkeypatch)
    dataset = open_dataset(name, tmp_path)
    assert torch.equal(dataset.test[:][0], x)
    assert (dataset.test.labels.tolist(), dataset.class_names) == ([3, 0, 2, 1], list("abcd"))
    assert len(dataset.train) == training
    assert not (tmp_path / reader.base_folder).exists()


def test_cifar_as_png_files_is_read_only_if_complete(tmp_path, monkeypatch):
    monkeypatch.setattr(cifar, "CLASSES", {"cifar100": 2})
    monkeypatch.setattr(cifar, "IMAGES", {"train": 6, "test": 4})
    for split, each in (("train", 3), ("test", 2)):
        for name, grey in (("bee", 255), ("bed", 0)):
            (folder := tmp_path / "cifar100" / split / name).mkdir(parents=True)
            for index in range(each):
                Image.new("L", (32, 32), grey).save(folder / f"{index}.png")
            (folder / "._0.png").write_text("left by macOS")
    dataset = open_dataset("cifar100", tmp_path)
    x, y = dataset.test[:]
    assert (y.tolist(), x.mean((1, 2, 3)).tolist(), x.shape[1:]) == ([0, 0, 1, 1], [0, 0, 1, 1], (3, 32, 32))
    assert (dataset.class_names, len(dataset.train)) == (["bed", "bee"], 6)
    (folder / "0.png").rename(folder.with_name("bee") / "moved.png")
    with pytest.raises(UserError, match="not 2 in each of 2"):
        open_dataset("cifar100", tmp_path).load_test()


def test_a_changed_cifar_batch_is_never_unpickled(served, tmp_path, monkeypatch):
    write_cifar(CIFAR10, served, monkeypatch)
    open_dataset("cifar10").load_test()
    folder = shutil.move(download.data_cache() / CIFAR10.base_folder, tmp_path / "any name")
    assert len(open_dataset("cifar10", folder).test) == 4
    (folder / "test_batch").write_bytes(pickle.dumps({}))
    with pytest.raises(UserError, match="intact copy of test_batch"):
        open_dataset("cifar10", folder).load_test()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("fashion-mnist", "t10k-labels-idx1-ubyte.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("tiny-imagenet", "200.zip"),
    ],
)
def test_a_failed_download_says_which_files_go_where(name, file):
    with pytest.raises(UserError, match="--data-dir") as refusal:
        open_dataset(name).load_test()
    assert file in str(refusal.value) and str(download.data_cache()) in str(refusal.value)


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--defense", "standard", "--dataset", "cifar10"],
        ["run", "--model", "helpers:Linear", "--dataset", "fashion-mnist"],
        ["detect", "--detector", "mae_det", "--dataset", "tiny-imagenet"],
        ["reproduce", "acn", "--profile", "paper"],
    ],
)
def test_a_dry_run_downloads_nothing(command, monkeypatch):
    asked = []
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_request", lambda handler, *_: asked.append(handler.path))
    result = cli(*command, "--dry-run")
    assert result.exit_code == 2 and "--dry-run downloads nothing" in result.stderr and not asked
    assert cli(*command).exit_code == 2 and asked


def test_a_wrong_download_is_not_kept(served):
    (served / CIFAR10.filename).write_text("<html>Please log in</html>")
    with pytest.raises(UserError, match="wrong checksum"):
        open_dataset("cifar10").load_test()
    assert not list(download.data_cache().iterdir())


def test_a_silent_server_is_given_up_on(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_downloads_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        monkeypatch.setattr(download, "TIMEOUT", 0.05)
        with pytest.raises(UserError, match="timed out"):
            open_dataset("cifar10").load_test()


def test_a_mistyped_name_or_folder_is_named(tmp_path):
    with pytest.raises(UserError, match="Did you mean cifar10"):
        open_dataset("cifar-10")
    with pytest.raises(UserError, match="nowhere does not exist"):
        open_dataset("cifar10", tmp_path / "nowhere").load_test()


def test_tiny_imagenet_from_its_archive(served, tmp_path, monkeypatch):
    root = tmp_path / "made" / "tiny-imagenet-200"
    pictures = {
        "train/n02/images/a": "RGB",
        "train/n01/images/b": "L",
        "val/images/val_0": "L",
        "val/images/val_1": "RGB",
    }
    for name, mode in pictures.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (64, 64), "grey" if mode == "L" else "white").save(root / f"{name}.JPEG")
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "words.txt").write_text("n00\tentity\nn01\tfrog, toad\nn02\tcat\n")
    (root / "val" / "val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9\n")
    archive = Path(shutil.make_archive(served / root.name, "zip", root.parent))
    monkeypatch.setattr(tiny_imagenet, "ARCHIVE", download.Download(tiny_imagenet.ARCHIVE.url, md5(archive)))
    for dataset in (open_dataset("tiny-imagenet"), open_dataset("tiny-imagenet", root.parent), open_dataset(str(root))):
        x, y = dataset.test[:]
        assert torch.equal(x, torch.tensor([128, 255]).view(2, 1, 1, 1).expand(2, 3, 64, 64) / 255)
        assert (y.tolist(), dataset.train.labels.tolist(), dataset.class_names) == ([1, 0], [0, 1], ["frog", "cat"])
        assert recipe_for("fat", dataset, "small", {}).defense.warmup == 0.1
    (root / "val" / "images" / "val_1.JPEG").unlink()
    with pytest.raises(UserError, match="val_1"):
        open_dataset("tiny-imagenet", root).load_test()


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mini_is_the_start_of_debians_files():
    test = open_dataset("fashion-mnist", DEBIAN).test
    assert test.labels.bincount().tolist() == [1000] * 10
    assert test.first(2000).digest == open_dataset("fashion-mini").test.digest


@needs_shared
def test_real_files():
    ten = open_dataset("cifar10", SHARED / "data").test
    assert (len(ten), ten.labels[:5].tolist()) == (10_000, [3, 8, 8, 0, 6])
    assert ten.read(torch.tensor([0]))[0, :, 0, 0].tolist() == [158, 112, 49]
    tiny = open_dataset("tiny-imagenet", SHARED / "data" / "tiny-imagenet-200-sample")
    x = torch.cat([tiny.train[:][0], tiny.test[:][0]])
    assert x.shape == (250, 3, 64, 64) and (x == x[:, :1]).flatten(1).all(1).sum() == 5
    mnist = open_dataset(str(SHARED / "data" / "mnist_test.npz")).test
    assert (mnist.shape, mnist.labels[:5].tolist()) == ((1, 28, 28), [7, 2, 1, 0, 4])
