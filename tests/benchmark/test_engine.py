"""Every measuring command is planned, sharded, stored, resumed and sent to workers in the same way."""

import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch

import rvbench
from helpers import Linear, cli, cli_json, linear_problem
from rvbench.attacks.gradients.fast_copy import drop_fast_copy, fast_copy
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data.images import TensorImages
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.models import Model, Subject
from rvbench.evaluation.engine.task import Job, Task
from rvbench.evaluation.measures.certification import Certification
from rvbench.evaluation.measures.corruptions import CorruptedAccuracy
from rvbench.evaluation.measures.per_image import PerImage
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.shards import Shard
from rvbench.execution.processes import Processes
from rvbench.execution.remote import run_request
from rvbench.models.named import NamedModel
from rvbench.records.store import Store

OWN = "--model", "helpers:Linear", "--dataset", "set.npz"
COMMANDS = {
    "runs": ("run", *OWN, "--attack", "pgd", "--eps", 0.02),
    "transfers": ("transfer", "--ensemble", "vanilla", "--attack", "fgsm", "--n", 6),
    "detections": ("detect", "--detector", "mae_det", "--attack", "fgsm", "--eps", 0, "--n", 4),
    "distances": ("distances", *OWN, "--steps", 4),
    "certificates": ("certify", *OWN, "--eps", 0.02, "--n", 40),
    "corruptions": ("corruptions", "corrupted", *OWN[:2]),
}


@pytest.fixture(autouse=True)
def images():
    _, x, y = linear_problem(n=300)
    np.savez("set.npz", x=x.numpy(), y=y.numpy())
    Path("corrupted").mkdir()
    np.save("corrupted/labels.npy", y[:8].repeat(5).numpy())
    np.save("corrupted/fog.npy", x[:8].repeat(5, 1, 1, 1).mul(255).byte().permute(0, 2, 3, 1).numpy())


@pytest.fixture
def computed(monkeypatch):
    shards, call = [], Shard.__call__
    monkeypatch.setattr(Shard, "__call__", lambda shard, on_pass: shards.append(shard) or call(shard, on_pass))
    return shards


def figures(records):
    return [record | {"seconds": 0, "forward_passes": 0, "cached": False} for record in records]


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_command_is_planned_stored_resumed_and_sent(kind, computed, monkeypatch):
    command = COMMANDS[kind]
    plan = cli_json(*command, "--dry-run")
    assert not Path("results").exists() and not computed and not any(row["jobs_done"] for row in plan)

    records = cli_json(*command)
    assert len(computed) == sum(row["jobs"] for row in plan) > 1
    assert " 0 job(s) left" in cli(*command, "--dry-run").stdout

    shutil.rmtree(Path("results", kind))
    sorted(Path("results/shards").glob("*.json"))[-1].unlink()
    assert " 1 job(s) left" in cli(*command, "--dry-run").stdout
    computed.clear()
    assert figures(cli_json(*command)) == figures(records) and len(computed) == 1

    def send(pool, request, reused):  # packed and opened as for a worker, which would take seconds to start
        result = run_request(request, reused)
        return lambda: result

    monkeypatch.setattr(Processes, "send", send)
    assert figures(cli_json(*command, "--workers", 1, "--results", "sent")) == figures(records)


def test_an_untrained_ensemble_and_an_audit_have_a_plan():
    plan = rvbench.transfer("vanilla", "fgsm", n=300, settings={"epochs": 1, "train_size": 64}, dry_run=True)
    assert [(row["job"], row["n"], row["jobs"]) for row in plan] == [("train", 300, 1), ("transfer", 300, 3 * 2)]
    assert {"fgsm", "cascade"} <= {row["attack"] for row in cli_json("audit", *OWN, "--dry-run")}


def test_a_measure_keeps_its_notes(monkeypatch):
    values = CorruptedAccuracy.values

    def noting(measure, target, *batch):
        target.note("seen", "A remark.")
        return values(measure, target, *batch)

    monkeypatch.setattr(CorruptedAccuracy, "values", noting)
    for _ in ("computed", "stored"):
        assert cli_json(*COMMANDS["corruptions"])[0]["notes"] == [{"code": "seen", "message": "A remark."}]


class GivesUpItsCopy(rvbench.Attack):
    """Its points show whether it had the fast copy, and a batch size below 4."""

    shard_size, pooled = 4, True

    def __call__(self, target, x, y, threat):
        has_copy = fast_copy(target, x).model is not target.model
        drop_fast_copy(target)
        return x + has_copy * min(target.batch_size, 4) / 100


def brightened(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 6), torch.nn.BatchNorm2d(2), torch.nn.Flatten()).eval()
    x = torch.full((8, 1, 6, 6), 0.5)
    given = {"model": model, "dataset": (x, model(x).argmax(1)), "allow_low_accuracy": True, "results": "results"}
    rvbench.run(attack=GivesUpItsCopy, eps=0.1, **given, **options)
    return options.get("save_adv") and (np.load(options["save_adv"])["x"][:, 0, 0, 0] - 0.5).tolist()


def test_a_shard_does_not_depend_on_those_that_ran_before_it():
    assert brightened(save_adv="a.npz") == pytest.approx([0.04] * 8, abs=1e-6)


def test_saved_examples_are_those_of_the_search_that_gave_the_figure():
    brightened(save_adv="a.npz")
    for record in [*Path("results/runs").iterdir(), *Path("results/shards").glob("*.json")]:
        record.unlink()  # they no longer answer, as under another torch
    brightened(batch_size=2)
    assert brightened(batch_size=2, save_adv="a.npz") == pytest.approx([0.02] * 8, abs=1e-6)


def test_batches_are_halved_only_where_that_changes_no_answer():
    class Hungry(rvbench.Attack):
        def __call__(self, target, x, y, threat):
            if target.batch_size > 8:
                raise MemoryError
            return x

    model, x, y = linear_problem(n=16)
    assert rvbench.evaluate(model, (x, y), Hungry(), batch_size=16).robust_accuracy == 1
    with pytest.raises(rvbench.UserError, match="batch_size"):
        rvbench.evaluate(lambda x: model(x - x.mean(0) + 0.5), (x, y), Hungry(), batch_size=16)


@pytest.mark.parametrize(("device", "shards"), [("cpu", 20), ("cuda", 2)])
def test_a_measure_has_larger_shards_on_a_gpu(device, shards):
    images = TensorImages(torch.zeros(640, 1, 6, 6), torch.zeros(640).long())
    conditions = Conditions(images=images, dataset="", profile="quick", seed=0, device=torch.device(device))
    subject = Subject(Model.of(NamedModel("net", Linear())), conditions)
    subject.prepared = SimpleNamespace(target=Target(subject.model))
    assert len(PerImage(subject, Certification(Threat("linf", 0.1))).slices) == shards


@dataclass(frozen=True)
class Work:
    reused: ClassVar = ()
    fails: bool

    def __call__(self, on_pass):
        return 1 / (not self.fails)


@dataclass(eq=False)
class Node(Task):
    needs: list
    fails: bool
    log: list = field(default_factory=list)

    def steps(self, engine):
        yield self.needs
        assert all(need.log == ["worked", "kept"] for need in self.needs)
        yield [Job(work=Work(self.fails), save=lambda _: self.log.append("worked"))]

    def keep(self):
        self.log.append("kept")


@pytest.mark.parametrize("seed", range(20))
def test_each_task_runs_once_after_its_needs_and_a_failure_ends_only_what_needs_it(seed):
    generator, nodes, doomed, reported = random.Random(seed), [], set(), 0
    for _ in range(30):
        needs = generator.choices(nodes, k=generator.randrange(4)) if nodes else []
        nodes.append(node := Node(needs, fails=generator.random() < 0.1))
        reported += node.fails and doomed.isdisjoint(needs)
        doomed |= {node} if node.fails or not doomed.isdisjoint(needs) else set()
    failures = Engine(Store(None)).run(generator.sample(nodes, len(nodes)))
    assert [type(failure.error) for failure in failures] == [ZeroDivisionError] * reported
    assert [node.log for node in nodes] == [[] if node in doomed else ["worked", "kept"] for node in nodes]


def test_a_result_that_cannot_be_kept_ends_the_run(monkeypatch):
    first, second = Node([], fails=False), Node([], fails=False)
    monkeypatch.setattr(first, "keep", lambda: Path("missing/file").touch())
    with pytest.raises(FileNotFoundError):
        Engine(Store(None)).run([first, second])
    assert second.log == []
