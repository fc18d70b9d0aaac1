from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers import cli_json, refusal
from rvbench.defenses import defenses, weight_files
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.standard import Standard
from rvbench.defenses.training import checkpoints
from rvbench.defenses.training.collapse import collapsed_since
from rvbench.defenses.training.data import Split, augment, hold_out
from rvbench.defenses.training.optimizers import OptimizerConfig
from rvbench.defenses.training.trainer import Trainer, TrainingDiverged

TINY = ("--set", "epochs=1", "--set", "train_size=64", "--set", "validation_size=10")


@pytest.fixture(autouse=True)
def a_checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(checkpoints, "PATIENCE", 0)


def trainer_of(defense, folder):
    generator = torch.Generator().manual_seed(0)
    images = Split(torch.rand(40, 1, 8, 8, generator=generator), torch.arange(40) % 4)
    return Trainer(defense, Task(1, 8, 8, 4), images, folder, torch.device("cpu"))


@pytest.mark.parametrize("name", ["acn", "acn_advt"])
def test_logging_the_ratio_of_gradients_leaves_the_weights_alone(name, tmp_path):
    defense = defenses[name].create("quick", epochs=2, batch_size=8, validation_size=8)
    logging, silent = (trainer_of(defense, tmp_path / folder) for folder in "ab")
    silent.stages = [replace(stage, before_step=None) for stage in silent.stages]
    torch.testing.assert_close(logging.train().state_dict(), silent.train().state_dict(), rtol=0, atol=0)
    assert all(epoch["gradient_ratio"] > 0 for epoch in logging.position.history)


def test_augmentation_is_a_shift_or_mirror_of_each_image():
    x = torch.rand(200, 2, 5, 6)
    padded, seen = torch.nn.functional.pad(torch.stack([x, x.flip(3)], 1), (1, 1, 1, 1)), set()
    for options, image in zip(padded, augment(x, 1, True), strict=True):
        moves = [(f, t, s) for f in range(2) for t in range(3) for s in range(3)]
        (move,) = [(f, t, s) for f, t, s in moves if torch.equal(options[f, :, t : t + 5, s : s + 6], image)]
        seen.add(move)
    assert len(seen) == 18


def test_validation_images_are_never_trained_on():
    training, validation = hold_out(Split(torch.zeros(100, 1, 1, 1), torch.arange(100)), 10)
    assert (len(validation), sorted([*training.y.tolist(), *validation.y.tolist()])) == (10, list(range(100)))


def test_schedules():
    def rates(**options):
        return [OptimizerConfig(optimizer="sgd", lr=1.0, **options).rate(progress) for progress in (0.1, 0.6, 0.8)]

    assert rates(schedule="steps") == pytest.approx([1, 0.1, 0.01])
    assert rates(schedule="cosine", warmup=0.2) == pytest.approx([0.5, 0.5, 0.14645], abs=1e-5)
    assert rates(schedule="linear", warmup=0.5) == pytest.approx([0.2, 0.8, 0.4])


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_a_parameter_may_get_its_first_gradient_late_on_cuda(name, monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    early, late = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = OptimizerConfig(optimizer=name, lr=0.5).build([early, late])
    for loss in (early, early + late):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert late.item() == pytest.approx(-0.5)


def test_the_best_validated_epoch_is_kept(tmp_path):
    biases = []

    class Scripted(Standard):
        def validate(self, model, x, y):
            biases.append(model.head.bias.clone())
            return torch.tensor([[0.1, 0.9, 0.5][len(biases) - 1]])

    model = trainer_of(Scripted.create("quick", epochs=3, keep_best=True), tmp_path).train()
    assert [torch.equal(model.head.bias, bias) for bias in biases] == [False, True, False]


def test_the_history_has_each_part_of_a_loss(tmp_path):
    trainer = trainer_of(defenses["acn"].create("quick", epochs=2, batch_size=8), tmp_path)
    trainer.train()
    for entry in trainer.position.history:
        parts = entry["classification_loss"], entry["contrastive_loss"], 0.075 * entry["diversity_loss"]
        assert min(parts) > 0 and entry["loss"] == pytest.approx(sum(parts), rel=1e-5)


@pytest.mark.parametrize(("steps_before_the_interruption", "decay"), [(3, 0), (5, 0), (10, 0.9), (13, 0.9), (15, 0)])
def test_resuming_in_any_stage_gives_the_same_weights(steps_before_the_interruption, decay, tmp_path):
    epochs = {f"{stage}_epochs": 2 for stage in ("guide", "detector", "pretrain", "finetune")}
    defense = defenses["mae_ens"].create("quick", batch_size=16, average_decay=decay, **epochs)
    interrupted, steps = trainer_of(defense, tmp_path / "twice"), iter(range(steps_before_the_interruption))
    take_step = interrupted.step

    def step_until_interrupted(*arguments, **keywords):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return take_step(*arguments, **keywords)

    interrupted.step = step_until_interrupted
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    assert interrupted.checkpoints.path.exists()
    resumed, whole = (trainer_of(defense, tmp_path / folder).train().state_dict() for folder in ("twice", "once"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_resumed_training_counts_the_time_before_the_interruption(tmp_path, monkeypatch):
    """The clock moves one second a step, and an hour between the two parts."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("rvbench.defenses.training.trainer.time", clock)

    def part(folder, stop=None):
        trainer = trainer_of(defenses["standard"].create("quick", epochs=3, batch_size=16), tmp_path / folder)
        take_step = trainer.step

        def step(stage, optimizer, batch, hooks):
            if batch.epoch == stop:
                raise KeyboardInterrupt
            clock.now += 1
            return take_step(stage, optimizer, batch)

        trainer.step = step
        trainer.train()
        return trainer.seconds

    with pytest.raises(KeyboardInterrupt):
        part("twice", stop=2)
    clock.now += 3600
    assert part("twice") == part("once") >= 3


def test_a_non_finite_loss_stops_training_and_keeps_the_last_good_checkpoint(tmp_path):
    class Exploding(Standard):
        def loss(self, model, batch):
            return super().loss(model, batch) * (torch.nan if batch.epoch == 2 else 1)

    trainer = trainer_of(Exploding.create("quick", epochs=4), tmp_path)
    with pytest.raises(TrainingDiverged, match=r"non-finite in epoch 3.*last good checkpoint"):
        trainer.train()
    saved = torch.load(trainer.checkpoints.path)
    assert saved["position"]["epoch"] == 2
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())


def collapsing(epochs):
    """From the first of `epochs` to the last, its answers are all 0."""

    class Collapsing(Standard):
        def loss(self, model, batch):
            model.head.bias.data[0] = 1e4 * (batch.epoch + 1 in epochs)
            return super().loss(model, batch)

    return Collapsing.create("quick", batch_size=2, epochs=40, lr=0.003)


def learnable(defense, folder):
    y = torch.arange(40) % 4
    images = Split((y.view(-1, 1, 1, 1) + torch.rand(40, 1, 4, 4)) / 4, y)
    return Trainer(defense, Task(1, 4, 4, 4), images, folder, torch.device("cpu"))


@pytest.mark.parametrize(("epochs", "stops"), [(range(5, 41), "From epoch 5 to 18"), ([40], "From epoch 40 to 40")])
def test_a_collapsed_training_stops_with_the_cause(epochs, stops, tmp_path):
    with pytest.raises(TrainingDiverged, match=f"{stops} .* one answer to all"):
        learnable(collapsing(epochs), tmp_path).train()


def test_a_short_collapse_is_waited_out(tmp_path):
    trainer = learnable(collapsing(range(1, 8)), tmp_path)
    trainer.train()
    assert [trainer.position.history[epoch]["constant"] for epoch in (6, -1)] == [True, False]


def test_a_collapse_after_the_best_epoch_loses_nothing():
    stage = SimpleNamespace(name="train", epochs=3, keep_best=True)
    history = [{"stage": "train", "epoch": n, "constant": n > 1, "validation": 1 / n} for n in (1, 2, 3)]
    assert collapsed_since(stage, history, 500) is None
    assert collapsed_since(stage, [entry | {"validation": entry["epoch"]} for entry in history], 500) == 2


def test_the_kept_weights_are_the_moving_average(tmp_path):
    seen = []

    class Watched(Standard):
        def stage(self, model):
            def note(batch):
                seen.append(model.head.weight.detach().clone())

            return replace(super().stage(model), after_step=note)

    trainer = trainer_of(Watched.create("quick", epochs=5, batch_size=8, average_decay=0.6), tmp_path / "averaged")
    average = trainer.model.head.weight.detach().clone()
    kept = trainer.train().head.weight
    for step, weights in enumerate(seen, 1):
        decay = min(0.6, step / (step + 9))
        average = decay * average + (1 - decay) * weights
    torch.testing.assert_close(kept, average)
    plain = trainer_of(Standard.create("quick", epochs=5, batch_size=8), tmp_path / "plain").train()
    assert torch.equal(seen[-1], plain.head.weight) and not torch.allclose(kept, seen[-1])


def test_checkpoints_wait_in_proportion_to_their_cost(tmp_path, monkeypatch):
    """An epoch takes 10 s, and a checkpoint 1 s."""
    clock, written, save = SimpleNamespace(now=0, monotonic=lambda: clock.now), [], torch.save

    class Slow(Standard):
        def loss(self, model, batch):
            clock.now += 10
            return super().loss(model, batch)

    def slow_save(state, file):
        clock.now += 1
        written.append(state["position"]["epoch"])
        save(state, file)

    monkeypatch.setattr(checkpoints, "PATIENCE", 50)
    monkeypatch.setattr(checkpoints, "time", clock)
    monkeypatch.setattr(torch, "save", slow_save)
    trainer_of(Slow.create("quick", epochs=13), tmp_path).train()
    assert written == [1, 6, 11, 13]


@pytest.mark.parametrize("arch", ["wrn28_10", "wrn28_10_silu"])
def test_the_wide_resnet_has_the_usual_size(arch):
    with torch.device("meta"):
        model = defenses["fat"].create("gpu", arch=arch).build(Task(3, 32, 32, 10))
        assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)
    assert sum(weights.numel() for weights in model.parameters()) == 36_479_194


def test_missing_weights_are_trained_once_and_never_silently():
    run = ("run", "--defense", "standard", "--attack", "fgsm", "--n", 16, *TINY)
    assert "--no-train" in refusal(*run, "--no-train")
    (first,), (second,) = (cli_json("train", "--defense", "standard", *TINY) for _ in range(2))
    assert (first["cached"], second["cached"]) == (False, True)
    (record,) = cli_json(*run, "--no-train")
    assert record["defense_changes"] == {"epochs": 1, "train_size": 64, "validation_size": 10}


def test_bad_weight_files_are_named_as_such(tmp_path):
    shipped = min(weight_files.SHIPPED.glob("standard-*"))
    whole = shipped.read_bytes()
    flipped = bytearray(whole)
    flipped[-100] ^= 1
    save_file({"weight": torch.zeros(2)}, tmp_path / "foreign")
    np.save(tmp_path / "array.npy", np.zeros(9))
    cases = {"cut": (whole[:-9], "truncated"), "stub": (whole[:40], "truncated"), "flipped": (flipped, "checksum")}
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    for name, cause in (
        {name: cause for name, (_, cause) in cases.items()} | {"foreign": "foreign", "array.npy": "foreign"}
    ).items():
        message = refusal("run", "--defense", "standard", "--weights", tmp_path / name)
        assert name in message and cause in message.replace(str(tmp_path / name), "")
    assert "holds the defense standard" in refusal("run", "--defense", "acn", "--weights", shipped)
