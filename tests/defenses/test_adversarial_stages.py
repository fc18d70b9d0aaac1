"""The subspace of sub_at, and the methods that keep state outside the model."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from rvbench.defenses import defenses
from rvbench.defenses.adversarial import subspace as subspace_module
from rvbench.defenses.adversarial.subspace import Subspace, write_array
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer

CPU = torch.device("cpu")
SETTINGS = {
    "sub_at": {"dimensions": 3, "subspace_epochs": 2, "subspace_lr": 0.1},
    "las_awp": {"strategy_every": 3, "strategy_lr": 0.5},
    "eat": {"source_epochs": 2},
}


class Killed(Exception):
    pass


def trainer_of(name, folder, **settings):
    """Two epochs of four steps in each stage."""
    generator = torch.Generator().manual_seed(0)
    images = Split(torch.rand(20, 1, 8, 8, generator=generator), torch.arange(20) % 3)
    tiny = {"arch": "resnet_mini", "epochs": 2, "batch_size": 4, "precision": "float32"}
    defense = defenses[name].create("quick", **tiny | SETTINGS[name] | settings)
    return Trainer(defense, Task(1, 8, 8, 3), images, folder, CPU)


def flat(model):
    return torch.cat([weights.detach().flatten() for weights in model.parameters()])


def rows_of(subspace):
    return torch.cat(list(subspace.blocks(CPU)), 1)


def fitted(points, dimensions, folder):
    files = [folder / f"point{index}.npy" for index in range(len(points))]
    for path, point in zip(files, points, strict=True):
        write_array(path, point)
    subspace = Subspace(folder / "basis", points.shape[1])
    return subspace, subspace.fit(files, dimensions)


@pytest.mark.parametrize(("block", "room"), [(1000, 2**30), (16, 2**30), (16, 0)])
def test_basis_is_the_pca_whatever_the_blocks_and_wherever_it_is_kept(block, room, tmp_path, monkeypatch):
    monkeypatch.setattr(subspace_module, "_BLOCK", block)
    monkeypatch.setattr(subspace_module, "_HOST_BYTES", room)
    walk, vector = 5 + torch.randn(12, 50).cumsum(0), torch.randn(50)
    subspace, count = fitted(walk, 4, tmp_path)
    directions = torch.linalg.svd(walk.double() - walk.double().mean(0)).Vh[:4].float()
    projected = subspace.project(vector)
    assert count == 4
    torch.testing.assert_close(rows_of(subspace) @ rows_of(subspace).T, torch.eye(4))
    torch.testing.assert_close(projected, directions.T @ directions @ vector)
    torch.testing.assert_close(subspace.project(projected), projected)


@pytest.mark.parametrize(("order", "spanned"), [([0, 1, 2, 3], 3), ([0, 1, 1, 0, 2], 2), ([0, 0], 0)])
def test_basis_has_no_more_directions_than_the_snapshots_span(order, spanned, tmp_path):
    subspace, count = fitted(torch.randn(4, 50)[order], 10, tmp_path)
    assert count == spanned
    torch.testing.assert_close(rows_of(subspace) @ rows_of(subspace).T, torch.eye(spanned))


@pytest.mark.parametrize("arch", ["vit_mini", "resnet_mini"])
def test_sub_at_restarts_from_the_initial_weights_and_stays_in_the_subspace(arch, tmp_path):
    trainer = trainer_of("sub_at", tmp_path, arch=arch)
    start = flat(trainer.model)
    moved = flat(trainer.train()) - start
    snapshots = sorted((tmp_path / "snapshots").iterdir())
    assert [int(path.stem) for path in snapshots] == [0, 2, 4, 6, 8]
    assert np.array_equal(np.load(snapshots[0]), start)
    basis = rows_of(Subspace(tmp_path / "basis", len(start)))
    assert len(basis) == 3 and moved.norm() > 0.01
    assert (moved - basis.T @ (basis @ moved)).norm() < 1e-3 * moved.norm()


def test_sub_at_retrains_against_the_larger_radius(tmp_path):
    trainer, inputs = trainer_of("sub_at", tmp_path, train_eps=0.1, subspace_radius=2), []
    trainer.model.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    for stage, radius in zip(trainer.stages, [0.1, 0.2], strict=True):
        batch = trainer.batch(stage, torch.arange(4), 0, 0)
        stage.loss(batch)
        assert (inputs[-1] - batch.x).abs().max().item() == pytest.approx(radius, abs=1e-6)


def test_eat_trains_each_source_apart_and_then_holds_it_fixed(tmp_path):
    trainer, states = trainer_of("eat", tmp_path, source_archs="resnet_mini,resnet_mini"), []
    *sources, last = trainer.stages
    networks, used = [stage.trains for stage in trainer.stages], set()

    def remember():
        states.append([flat(network) for network in networks])

    def watch_sources():
        remember()
        for network in networks:
            network.register_forward_pre_hook(lambda module, _: used.add(module))

    trainer.stages = [*(replace(stage, setup=remember) for stage in sources), replace(last, setup=watch_sources)]
    trainer.train()
    remember()
    changed = [[not torch.equal(*pair) for pair in zip(a, b, strict=True)] for a, b in itertools.pairwise(states)]
    assert changed == torch.eye(3, dtype=torch.bool).tolist()
    assert used == set(networks)


@pytest.mark.parametrize(
    ("name", "kills"),
    [
        ("sub_at", [(0, 0), (0, 1)]),
        ("sub_at", [(1, 0), (1, 1)]),
        ("las_awp", [(0, 1)]),
        ("eat", [(0, 1), (2, 1)]),
    ],
)
def test_killed_and_resumed_training_gives_the_same_weights(name, kills, tmp_path):
    expected = copy.deepcopy(trainer_of(name, tmp_path / "whole").train().state_dict())
    for index, epoch in kills:
        trainer = trainer_of(name, tmp_path / "killed")
        stage = trainer.stages[index]

        def dying(batch, loss=stage.loss, epoch=epoch):
            if (batch.epoch, batch.step) == (epoch, 3):
                raise Killed
            return loss(batch)

        trainer.stages[index] = replace(stage, loss=dying)
        with pytest.raises(Killed):
            trainer.train()
    resumed = trainer_of(name, tmp_path / "killed").train()
    torch.testing.assert_close(resumed.state_dict(), expected, rtol=0, atol=0)
