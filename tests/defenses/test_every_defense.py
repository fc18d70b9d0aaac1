"""What holds for each registered defense, so that a new one is tested on arrival."""

import pytest
import torch

import rvbench
from helpers import cli_json
from rvbench.catalogue.methods import recipe_for
from rvbench.core.method import PROFILES
from rvbench.data import open_dataset
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer

NAMES, CPU, CIFAR = defenses.names(), torch.device("cpu"), Task(3, 32, 32, 10)


def millions(*modules):
    return sum(weights.numel() for module in modules for weights in module.parameters()) / 1e6


def shortened(name, profile, **settings):
    """With the fewest epochs and attack steps that still run every part."""
    usual = defenses[name].create(profile).settings()
    fewest = {key: 2 for key, count in usual.items() if key.endswith("epochs") or (key.endswith("steps") and count > 2)}
    return defenses[name].create(profile, **fewest | settings)


def images(count, side):
    generator = torch.Generator().manual_seed(0)
    return Split(torch.rand(count, 3, side, side, generator=generator), torch.arange(count) % 10)


@pytest.mark.parametrize("name", NAMES)
def test_builds_at_every_profile_for_every_dataset(name):
    for profile in PROFILES:
        for task in (Task(1, 28, 28, 10), Task(3, 64, 64, 200)):
            with torch.device("meta"):
                model = defenses[name].create(profile).build(task)
            assert millions(model) > 0.01
    model = defenses[name].create("small").build(Task(3, 20, 30, 100)).eval()
    assert model(torch.rand(2, 3, 20, 30)).shape == (2, 100)


def test_sizes_that_the_papers_state():
    def built(name, family=""):
        with torch.device("meta"):
            return defenses[name].create("paper", family).build(CIFAR)

    mae = built("mae_ens")
    assert round(millions(mae.detector, mae.clean_encoder, mae.adversarial_encoder, mae.decoder), 1) == 54.0
    for name in ("pgd_at", "trades", "fat", "sub_at", "las_awp", "eat"):
        assert 85.6 <= millions(built(name)) < 85.7
    for name in ("acn", "vanilla", "acn_advt", "vanilla_advt"):
        assert [round(millions(member), 2) for member in built(name).members] == [11.17] * 3  # ResNet-18
        assert [round(millions(member), 2) for member in built(name, "fashion").members] == [0.27] * 3  # ResNet-20


@pytest.mark.parametrize("name", NAMES)
def test_the_paper_profile_takes_a_training_step(name, tmp_path):
    defense = defenses[name].create("paper")
    # A transformer takes as long as it has patches, while its size hardly depends on them.
    side = 1 if getattr(defense, "arch", "") == "vit_base" else 16
    if side == 1 and name != "pgd_at":  # they share its ViT-B, which takes seconds to build
        defense = defenses[name].create("paper", arch="vit_tiny")
    trainer = Trainer(defense, Task(3, side, side, 10), images(10, side), tmp_path, CPU)
    for stage in trainer.stages if name == "mae_ens" else trainer.stages[:1]:
        watched = list(stage.trains.parameters())[-2]  # the last, a bias, can get opposite pulls that cancel
        before = watched.clone()
        loss = trainer.step(stage, trainer.enter(stage), trainer.batch(stage, torch.arange(2), 1, 1))
        assert loss.isfinite() and not torch.equal(watched, before)


@pytest.mark.parametrize("name", NAMES)
def test_the_same_seed_gives_the_same_weights(name, tmp_path):
    def weights(folder, seed):
        defense = shortened(name, "quick", train_seed=seed, batch_size=8)
        model = Trainer(defense, Task(3, 16, 16, 10), images(20, 16), tmp_path / folder, CPU).train()
        return torch.cat([tensor.flatten().float() for tensor in model.state_dict().values()])

    first = weights("first", 0)
    assert torch.equal(first, weights("again", 0))
    assert not torch.equal(first, weights("other", 1))


@pytest.mark.parametrize("name", NAMES)
def test_shipped_weights_give_their_recorded_accuracy(name):
    model = rvbench.load_defense(name, no_train=True)
    recorded = rvbench.train(name)[0]["clean_accuracy"]
    x, y = open_dataset("fashion-mini").test[:]
    accuracy = (torch.cat([model(part) for part in x.split(200)]).argmax(1) == y).float().mean().item()
    # One draw of a randomised model; otherwise room for a few images that another processor rounds differently.
    assert accuracy == pytest.approx(recorded, abs=0.02 if getattr(model, "randomized", False) else 0.003)
    assert recorded >= (0.85 if name in ("standard", "vanilla", "acn") else 0.75)


def test_every_method_is_listed_with_its_source():
    for kind in ("defenses", "detectors", "attacks"):
        assert all(record["citation"] and record["summary"] for record in cli_json("list", kind))
    assert [record["name"] for record in cli_json("list", "defenses")] == NAMES


def test_the_recorded_accuracy_of_a_randomised_defense_takes_one_draw_for_each_image():
    """The judge's 64 would cost half as much as the training of `medium`, before the weights are saved."""
    data, model, seen = open_dataset("fashion-mini"), rvbench.load_defense("mae_ens", no_train=True), []
    model.head.register_forward_hook(lambda module, inputs, logits: seen.append(len(logits)))
    measured = recipe_for("mae_ens", data, "quick", {}).test_accuracy(model)
    assert measured["n"] <= sum(seen) < 2 * measured["n"]
    assert measured["clean_accuracy"] == pytest.approx(rvbench.train("mae_ens")[0]["clean_accuracy"], abs=0.02)
