"""No registered method mixes tensors of the CPU with those of the device that it runs on."""

from types import SimpleNamespace

import pytest
import torch
from second_device import second_device
from torch import nn
from torch.nn.utils import prune

import rvbench
from helpers import linear_problem
from rvbench.attacks import attacks
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import Images
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.defenses.detectors.fitting import DetectorRecipe
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer
from rvbench.evaluation.prepared import Conditions

EFFORT = ("steps", "epochs", "restarts", "rounds", "queries", "trials", "draws")


@pytest.fixture
def device():
    with second_device() as device:
        yield device


def briefly(method, **settings):
    fewest = {name: 1 for name in method.setting_names() if name.endswith(EFFORT)}
    return method.create("quick", **fewest | settings)


def images(count, classes, side=8):
    y = torch.arange(count) % classes
    return Split((torch.rand(count, 1, side, side) + y.view(-1, 1, 1, 1)) / classes, y)


def test_the_second_device_refuses_what_a_gpu_refuses(device):
    there, here = torch.ones(3, device=device), torch.ones(3)
    for mixed in (lambda: there + here, lambda: torch.cat([there, here]), lambda: here[there.long()], there.numpy):
        with pytest.raises(RuntimeError):
            mixed()
    assert (there[here.long()] * here.sum() + here.to(device)).cpu().tolist() == [4, 4, 4]


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 4))


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 0.01 * torch.randn_like(x))


MODELS = {
    "plain": linear,
    "ensemble": lambda: rvbench.Ensemble([linear(), linear()]),
    "random": lambda: Noisy(linear()),
    "guarded": lambda: rvbench.RejectClass(nn.Sequential(nn.Flatten(), nn.Linear(16, 5))),
}
CASES = [(name, "plain", "linf") for name in attacks.names()]
CASES += [("cascade", kind, "linf") for kind in ("ensemble", "random", "guarded")]
CASES += [("mora", "ensemble", "linf"), ("orthogonal_pgd", "guarded", "linf")]
CASES += [("pgd", "plain", norm) for norm in ("l2", "l1", "l0")]


@pytest.mark.parametrize(("name", "kind", "norm"), CASES)
def test_attacks(name, kind, norm, device):
    model, x = MODELS[kind]().eval().requires_grad_(False).to(device), torch.rand(3, 1, 4, 4, device=device)
    target, threat = (
        Target(model, num_classes=4, randomized=kind == "random"),
        Threat(norm, 0.9 if norm == "linf" else 2),
    )
    assert briefly(attacks[name])(target, x, model(x).argmax(1), threat).device == device


@pytest.mark.parametrize("name", defenses.names())
def test_defenses(name, device, tmp_path):
    defense = briefly(defenses[name], shift=1, flip=True, precision="float32")
    side = 15 if name == "empir" else 8
    trainer = Trainer(defense, Task(1, side, side, 10), images(20, 10, side), tmp_path, device)
    model = trainer.train().eval()
    assert model(torch.rand(2, 1, side, side, device=device)).device == device


@pytest.mark.parametrize("name", detectors.names())
def test_detectors(name, device):
    task, data = Task(1, 8, 8, 2), images(100, 2)
    classifier = network("resnet_mini", task).eval().requires_grad_(False)
    list(classifier.parameters())[-1].sub_(classifier(data.x).mean(0))  # so that it predicts both classes
    origin = {"task": task, "training_digest": "", "dataset": "tiny", "profile": "quick", "unseen": 1000}
    detector = briefly(detectors[name])
    recipe = DetectorRecipe(name=name, detector=detector, classifier=classifier, training_images=lambda: data, **origin)
    guard, x = recipe.make(device).to(device), data.x[:2].to(device)
    assert guard.guarded(x)[1].device == guard.guarded_surrogate(x)[1].device == device


def test_a_users_model_is_moved_and_handed_back(device):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.scales, self.dropout = torch.zeros(1, 6, 6), [torch.ones(6)], nn.Dropout()

        def forward(self, x):
            return self.dropout(x * self.scales[0] + self.shift)

    linear, x, y = linear_problem(2, n=16)
    expected = linear.exactly_robust(x, y, 0.02)
    net = nn.Sequential(Shifted(), prune.identity(linear, "weight"))
    result = rvbench.evaluate(lambda x: net(x), (x, y), "fgsm", 0.02, device=device, results="store")
    assert torch.equal(result.robust, expected) and not result.warnings
    assert net.training and {each.device.index for each in (*net.parameters(), net[0].shift, linear.weight)} == {None}


@pytest.mark.parametrize(
    ("device", "gib", "batch", "shard"), [("cpu", 0, 5, 55), ("cuda", 15.8, 80, 445), ("cuda", 79.6, 320, 445)]
)
def test_batches_and_shards_of_large_images_follow_the_device(device, gib, batch, shard, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * 2**30))
    images = Images(torch.zeros(1000, dtype=torch.int64), (3, 224, 224))
    conditions = Conditions(images=images, dataset="", profile="", seed=0, device=torch.device(device))
    assert (conditions.starting_batch_size(), conditions.shard_slices(1024)[0].stop) == (batch, shard)
