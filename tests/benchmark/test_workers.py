"""Local workers give the verdicts of a single process, and their deaths cost nothing but time."""

import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch
from processes import Command, Script, is_running, own_problem, verdicts, wait_until

from helpers import Linear, cli, cli_json, refusal
from rvbench.core.errors import UserError
from rvbench.core.target import Target
from rvbench.data.images import TensorImages
from rvbench.defenses import LossDefense, defenses
from rvbench.execution import processes
from rvbench.execution.payloads import pack
from rvbench.execution.remote import run_request
from rvbench.models.loading import load_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")


@pytest.fixture
def script(tmp_path, monkeypatch):
    return Script(tmp_path / "script", monkeypatch)


@pytest.fixture
def run(tmp_path):
    data, model = own_problem(tmp_path / "own")
    return ["run", *data, "--model", model, "--attack", "scripted", "--eps", "0.02,0.04"]


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


class PlugIn(LossDefense):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


def test_one_worker_trains_and_attacks_as_this_process_does(script, run, monkeypatch):
    monkeypatch.setitem(defenses._entries, "plug_in", PlugIn)
    run = [*run, "--defense", "plug_in", "--set", "epochs=1"]
    cli_json(*run, "--workers", 1)
    (worker,) = {worker for worker, _, _ in script.shards()}
    assert not is_running(worker)

    monkeypatch.setenv("RVBENCH_CACHE", "other-cache")
    cli_json(*run, "--results", "here")
    assert len(verdicts("here")) == 4
    assert verdicts("results") == verdicts("here")  # the keys cover the weights


def test_trainings_on_one_dataset_share_one_copy_of_its_images(monkeypatch):
    orders, shared = [], []

    def watched(self, order, reused):
        if "images" in reused:
            orders.append(order)
            shared.append(reused["images"])
        result = run_request(order, reused)  # here, since a worker would take seconds to start
        return lambda: result

    monkeypatch.setattr(processes.Processes, "send", watched)
    brief = "--set", "epochs=1", "--set", "train_size=64", "--set", "validation_size=8"
    records = cli_json("run", "--defense", "standard,fat", *brief, "--attack", "fgsm", "--n", 8, "--workers", 1)
    assert len(records) == len(orders) == 2
    assert shared[0] is shared[1]
    assert all(len(order.work.contents) < 10_000 * 28 * 28 < len(shared[0].contents) for order in orders)


def test_two_workers_and_ctrl_c(script, run):
    """While one worker hangs in the first shard, the other finishes the rest of its cell."""
    script.order("hang-1")
    command = Command(*run, "--workers", 2)
    wait_until(lambda: len(list(Path("results").glob("shards/*.json"))) == 3)
    workers = {worker for worker, _, _ in script.shards()}
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait() == 130
    assert "Traceback" not in command.stderr
    assert len(workers) == 2
    assert not any(map(is_running, workers))

    script.order()
    cli_json(*run)
    assert len(script.shards()) == 5
    cli_json(*run, "--results", "here")
    assert verdicts("results") == verdicts("here")


def test_a_dead_worker_is_replaced_and_a_dead_driver_leaves_none(script, run):
    script.order("die-2", "hang-6")
    command = Command(*run, "--workers", 1)
    wait_until(lambda: len(script.shards()) == 6)
    os.kill(command.process.pid, signal.SIGKILL)
    assert command.wait() == -9
    assert "A worker died" in command.stderr
    wait_until(lambda: not is_running(script.shards()[-1][0]))

    assert [record["cached"] for record in cli_json(*run)] == [True, False]
    cli_json(*run, "--results", "here")
    assert verdicts("results") == verdicts("here")


def test_a_cell_that_kills_its_workers_fails_alone(script, run, two_threads, monkeypatch):
    monkeypatch.setattr(processes, "RETRIES", 0)
    script.order("die-always")
    result = cli(*run[:-1], "0.02", "--attack", "fgsm", "--n", 8, "--workers", 1, "--json")
    assert result.exit_code == 3
    assert "scripted, linf 0.02: its worker died" in result.stderr
    assert [record["attack"] for record in json.loads(result.stdout)] == ["fgsm"]
    assert script.shards()[0][1] == "2"  # the driver's thread count, though the worker's OMP_NUM_THREADS is 1


def test_a_parcel_holds_a_views_own_images_and_no_memo():
    whole = TensorImages(torch.rand(1000, 1, 8, 8), torch.arange(1000))
    target = Target(Linear(), num_classes=10, memo={"lock": threading.Lock()})
    parcel = pack((whole.subset(torch.tensor([5, 3])), target))
    images, sent = parcel.open()
    assert len(parcel.contents) < whole.x.nbytes / 10
    assert torch.equal(images[:][0], whole.x[[5, 3]])
    assert images.labels.tolist() == [5, 3]
    assert (sent.memo, sent.num_classes, list(target.memo)) == ({}, 10, ["lock"])


def test_an_exported_model_travels():
    model, x = Linear(), torch.rand(5, 1, 6, 6)
    program = torch.export.export(model, (x[:2],))
    torch.testing.assert_close(pack(load_model(program).model).open()(x), model(x))


def test_what_cannot_travel_is_refused():
    model = Linear()
    model.lock = threading.Lock()
    with pytest.raises(UserError, match=r"cannot be sent to a worker.*lock"):
        pack(model)


def test_bad_flags(script, run):
    assert "at least 1" in refusal(*run, "--workers", 0)
    assert "not both" in refusal(*run, "--workers", 2, "--ray-address", "auto")
    pytest.importorskip("ray")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "ray start --head" in refusal(*run, "--ray-address", f"127.0.0.1:{silent.getsockname()[1]}")
