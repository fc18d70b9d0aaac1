"""What a CPU can show of the steps that a GPU records once and replays."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from rvbench.core.seeds import seeded
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.optimizers import OptimizerConfig
from rvbench.defenses.training.steps import Steps
from rvbench.defenses.training.trainer import Trainer

CHEAPER = {"pretrain_target": "classifier", "one_pass": True, "probe_every": 2, "whiten": True}
CASES = [(name, {}) for name in defenses.names() if defenses[name].replayable]
CASES += [("mae_ens", CHEAPER | {"detector_eps": 0.01, "detector_eps_range": True})]
READS_A_VALUE = "_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "lift_fresh"


def trainer_of(name, folder, **settings):
    images = Split(torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 4)
    epochs = {setting: 2 for setting in defenses[name].setting_names() if setting.endswith("epochs")}
    defense = defenses[name].create("quick", batch_size=8, shift=1, flip=True, **epochs, **settings)
    return Trainer(defense, Task(1, 8, 8, 4), images, folder, torch.device("cpu"))


class Operations(TorchDispatchMode):
    """Each with the shapes and the plain numbers that it is given, which is what a recording would freeze."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given = tree_map(lambda each: each.shape if isinstance(each, torch.Tensor) else each, (arguments, keywords))
        self.seen.append((operation.name(), repr(given)))
        return operation(*arguments, **keywords or {})


def operations(trainer, stage, epoch, step):
    trainer.enter(stage)
    rows = torch.arange(8) + 8 * step
    with Operations() as noted:
        stage.loss(trainer.batch(stage, rows, epoch, step)).backward()
    trainer.model.zero_grad()
    return noted.seen


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_every_step_has_the_same_operations_and_reads_no_value(name, settings, tmp_path):
    trainer = trainer_of(name, tmp_path, **settings)
    for stage in trainer.stages:
        first, later = operations(trainer, stage, 0, 0), operations(trainer, stage, 1, 2)
        assert stage.replayable and first == later
        assert [each for each, _ in first if any(word in each for word in READS_A_VALUE)] == []


def test_a_radius_that_rises_is_not_replayed(tmp_path):
    trainer = trainer_of("fat", tmp_path, eps_warmup=0.9)
    (stage,) = trainer.stages
    assert operations(trainer, stage, 0, 0) != operations(trainer, stage, 1, 2) and not stage.replayable


def test_a_subclass_does_not_inherit_the_promise():
    class Changed(defenses["acn"]):
        pass

    assert defenses["acn"].replayable and not Changed.replayable


def trained(name, folder, record, **settings):
    trainer, logs = trainer_of(name, folder, **settings), []
    for stage in trainer.stages:
        take = Steps(trainer, stage, trainer.enter(stage), record)
        with seeded("steps"):
            logs += [take(torch.arange(8) + 8 * step, epoch, step) for epoch in range(2) for step in range(4)]
    return trainer.model.state_dict(), logs, take


@pytest.fixture
def rates_in_float32(monkeypatch):
    rate = OptimizerConfig.rate
    monkeypatch.setattr(OptimizerConfig, "rate", lambda *arguments: float(np.float32(rate(*arguments))))


@pytest.mark.parametrize("name", ["acn", "vanilla", "fat", "mae_ens"])
def test_the_recorded_buffers_give_the_same_weights_and_logs(name, tmp_path, rates_in_float32):
    *ordinary, _ = trained(name, tmp_path, None)
    *replayed, take = trained(name, tmp_path, lambda work: work)
    torch.testing.assert_close(replayed, ordinary, rtol=0, atol=0)
    assert take.replayed and isinstance(take.optimizer.param_groups[0]["lr"], float)


def test_training_goes_on_if_the_recording_fails(tmp_path, monkeypatch, capsys):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr("rvbench.core.progress._visible", True)
    torch.testing.assert_close(trained("acn", tmp_path, refuse)[:2], trained("acn", tmp_path, None)[:2], rtol=0, atol=0)
    assert capsys.readouterr().err.count("without a CUDA graph, which is slower (operation not permitted") == 1


def test_a_stage_that_makes_no_promise_is_never_recorded(tmp_path):
    trainer = trainer_of("standard", tmp_path)
    stage = replace(trainer.stages[0], replayable=False)
    take = Steps(trainer, stage, trainer.enter(stage), lambda work: work)
    for step in range(4):
        take(torch.arange(8), 0, step)
    assert take.replayed is None
