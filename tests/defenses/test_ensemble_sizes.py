from dataclasses import replace

import pytest
import torch

from rvbench.defenses import defenses
from rvbench.defenses.ensembles.ecoc_network import BitNetwork
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer

TASKS = [Task(1, 28, 28, 10), Task(3, 32, 32, 100), Task(3, 64, 64, 200)]


@pytest.mark.parametrize("name", ["adp", "dverge", "trs", "ecoc", "empir"])
@pytest.mark.parametrize(("task", "members"), list(zip(TASKS, [5, 3, 2], strict=True)))
def test_trains_every_member_and_gives_attacks_a_gradient(name, task, members, tmp_path):
    images = Split(torch.rand(10, task.channels, task.height, task.width), torch.randint(task.classes, (10,)))
    trainer = Trainer(defenses[name].create("quick", members=members), task, images, tmp_path, torch.device("cpu"))
    stage, model = trainer.stages[-1], trainer.model
    assert trainer.step(stage, trainer.enter(stage), trainer.batch(stage, torch.arange(4), 0, 0)).isfinite()
    assert [bool(next(member.parameters()).grad.any()) for member in model.members] == [True] * members

    x = images.x[:2].requires_grad_()
    for route in (model.eval(), getattr(model, "surrogate", model)):
        scores = route(x)
        assert scores.shape == (2, task.classes)
        assert torch.autograd.grad(scores[:, 0].sum(), x)[0].flatten(1).norm(dim=1).gt(0).all()


@pytest.mark.parametrize("task", TASKS)
def test_the_published_network_of_ecoc_fits_each_size(task):
    member = BitNetwork(replace(task, classes=3))
    assert member(torch.rand(2, task.channels, task.height, task.width)).shape == (2, 3)
