"""What only a GPU can show. measurements/gpu.py runs these too."""

from dataclasses import replace

import pytest
import torch
from processes import own_problem, verdicts
from torch import nn

import rvbench
from helpers import cli_json, linear_problem
from rvbench.core.devices import has_fast_bfloat16, pick_device
from rvbench.core.graphs import cuda_graph
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training import trainer as training
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.steps import Steps
from rvbench.evaluation.judge import judge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def trainer_of(name, folder, **settings):
    """On images whose class is their brightness."""
    y = torch.arange(1000) % 4
    images = Split(
        (y.view(-1, 1, 1, 1) + torch.rand(1000, 1, 16, 16, generator=torch.Generator().manual_seed(0))) / 4, y
    )
    defense = defenses[name].create("quick", shift=1, flip=True, **settings)
    return training.Trainer(defense, Task(1, 16, 16, 4), images, folder, pick_device("cuda"))


def test_auto_picks_cuda():
    assert pick_device("auto").type == "cuda"


def test_training_is_in_bfloat16_with_a_fused_optimiser(tmp_path):
    trainer, types = trainer_of("standard", tmp_path), []
    (stage,) = trainer.stages
    trainer.model.head.register_forward_hook(lambda _, inputs, output: types.append(output.dtype))
    optimizer = trainer.enter(stage)
    trainer.step(stage, optimizer, trainer.batch(stage, torch.arange(64), 0, 0))
    assert types == [torch.bfloat16 if has_fast_bfloat16(trainer.device) else torch.float32]
    assert optimizer.defaults["fused"]


@pytest.mark.parametrize("name", ["standard", "pgd_at", "trades", "acn", "acn_advt", "mae_ens"])
def test_a_step_never_waits_for_the_gpu(name, tmp_path):
    trainer, rows = trainer_of(name, tmp_path), torch.arange(64, device="cuda")
    for stage in trainer.stages:
        optimizer = trainer.enter(stage)
        trainer.step(stage, optimizer, trainer.batch(stage, rows, 0, 0))
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = trainer.step(stage, optimizer, trainer.batch(stage, rows, 0, 1))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert loss.isfinite()


def stepped(name, folder, record, **settings):
    """How far six steps of each stage move its weights, and whether they were replayed."""
    trainer, moves, replayed = trainer_of(name, folder, precision="float32", **settings), [], []
    for stage in trainer.stages:
        take = Steps(trainer, stage, trainer.enter(stage), record)
        before = nn.utils.parameters_to_vector(p.contiguous() for p in stage.trains.parameters()).detach()
        with seeded("steps"), true_float32(trainer.device):
            for step in range(6):
                take(torch.arange(64, device="cuda") + 64 * step, 0, step)
        moves.append(nn.utils.parameters_to_vector(p.contiguous() for p in stage.trains.parameters()).detach() - before)
        replayed.append(take.replayed is not None)
    return moves, replayed


@pytest.mark.parametrize(
    ("name", "settings"),
    [("standard", {"optimizer": "sgd"}), *((name, {}) for name in defenses.names() if defenses[name].replayable)],
)
def test_replayed_steps_move_the_weights_as_ordinary_ones_do(name, settings, tmp_path):
    """Kernels sum in no fixed order, and Adam and an attack's signs magnify that. A stale batch would give about 1."""
    (plain, _), (moves, replayed) = (stepped(name, tmp_path, record, **settings) for record in (None, cuda_graph))
    assert all(replayed)
    assert max((first - second).norm() / first.norm() for first, second in zip(plain, moves, strict=True)) < 0.05


def test_a_loss_that_cannot_be_recorded_is_trained_all_the_same(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rvbench.core.progress._visible", True)
    trainer = trainer_of("vanilla", tmp_path, epochs=10, train_eps=0.01)
    (stage,) = trainer.stages
    trainer.stages = [replace(stage, loss=lambda batch: stage.loss(batch) * (batch.x.sum().item() > 0))]
    trainer.train()
    assert "without a CUDA graph" in capsys.readouterr().err
    assert trainer.position.history[-1]["validation"] > 0.9


@pytest.mark.parametrize(("name", "settings"), [("acn", {"average_decay": 0.9}), ("pgd_at", {})])
def test_compiled_and_replayed_training_learns(name, settings, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rvbench.core.progress._visible", True)
    monkeypatch.setattr(training, "COMPILE_FROM", 0)
    trainer = trainer_of(name, tmp_path, epochs=10, train_eps=0.01, **settings)
    trainer.train()
    assert "Training without" not in capsys.readouterr().err
    assert trainer.position.history[-1]["validation"] > 0.9


def test_training_resumes_from_a_checkpoint(tmp_path):
    trainer_of("standard", tmp_path, epochs=1).train()
    resumed = trainer_of("standard", tmp_path, epochs=2)
    resumed.train()
    assert [epoch["epoch"] for epoch in resumed.position.history] == [1, 2]


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def test_the_judge_sees_a_margin_that_tf32_rounds_away(tf32):
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 256, bias=False)).cuda().requires_grad_(False)
    model[1].weight.fill_(1)[7] += 2**-13
    x, y = torch.ones(256, 1, 16, 16, device="cuda"), torch.full((256,), 7, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert judge(Target(model), x, y, clean=True).accuracy == 1


@pytest.mark.parametrize("attack", ["fgsm", "autoattack", "cascade"])
def test_attacks_break_exactly_the_breakable_images(attack):
    model, x, y = linear_problem(classes=2 if attack == "fgsm" else 10, n=16)
    result = rvbench.evaluate(model, (x, y), attack, 0.02, device="cuda")
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.02))


@pytest.mark.parametrize(("eps", "precision"), [(0.03, "bfloat16"), (0.002, "float16"), (1e-5, None)])
def test_the_precision_of_a_search_follows_the_radius(eps, precision):
    model, x, y = linear_problem(n=256)
    result = rvbench.evaluate(model, (x, y), eps=eps, device="cuda")
    said = [note.message for note in result.notes if note.code == "half_precision"]
    assert said == ([f"Most gradients were taken in {precision}."] if precision else [])
    assert torch.equal(result.robust, model.exactly_robust(x, y, eps))


def test_a_randomised_model_is_searched_in_16_bits():
    class Noisy(nn.Sequential):
        randomized = True

        def forward(self, x):
            return super().forward(x + 1e-4 * torch.randn_like(x))

    model, x, y = linear_problem(n=128)
    result = rvbench.evaluate(Noisy(model), (x, y), eps=0.03, device="cuda")
    assert "half_precision" in {note.code for note in result.notes}
    assert result.robust.sum() <= model.exactly_robust(x, y, 0.029).sum()


def relu_problem():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)).eval()
    x = linear_problem(n=64)[1]
    model[-1].bias.data -= model(x).mean(0).detach()
    return model, (x, model(x).argmax(1))


def test_proofs_are_those_of_the_cpu():
    model, data = relu_problem()
    on_gpu, on_cpu = (rvbench.certify(model, data, eps=0.004, device=device) for device in ("cuda", "cpu"))
    assert torch.equal(on_gpu.certified, on_cpu.certified) and 0 < on_gpu.certified_accuracy < 1


def test_an_audit_gives_the_exact_figure():
    model, x, y = linear_problem(2, n=8)
    *_, worst = rvbench.audit(model=model, dataset=(x, y), eps=0.02, nearest=1, device="cuda")
    assert worst["robust_accuracy"] == model.exactly_robust(x, y, 0.02).float().mean() and not worst["warnings"]


def test_workers_give_the_verdicts_of_one_process(tmp_path):
    data, model = own_problem(tmp_path / "own")
    run = ["run", *data, "--device", "cuda", "--model", model, "--attack", "fgsm,pgd", "--eps", "0.02"]
    cli_json(*run, "--workers", 2)
    cli_json(*run, "--results", "here")
    assert verdicts("results") == verdicts("here")


def test_cascade_replays_its_gradient_and_is_still_exact(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    model, x, y = linear_problem(n=512)
    exact = model.exactly_robust(x, y, 0.02)
    result = rvbench.evaluate(model, (x, y), eps=0.02, device="cuda", batch_size=128)
    assert torch.equal(result.robust, exact) and len(replays) > 20
