"""What only a GPU can show. tests/speed/gpu.py runs these too."""

import pytest
import torch
from processes import own_problem, verdicts
from torch import nn

import rvbench
from helpers import cli_json, linear_problem
from rvbench.core.devices import has_fast_bfloat16, pick_device
from rvbench.core.target import Target
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training import trainer as training
from rvbench.defenses.training.data import Split
from rvbench.evaluation.judge import judge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def trainer_of(name, folder, **settings):
    """On images whose class is their brightness."""
    y = torch.arange(1000) % 4
    images = Split((y.view(-1, 1, 1, 1) + torch.rand(1000, 1, 16, 16)) / 4, y)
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


@pytest.mark.parametrize("name", ["standard", "pgd_at"])
def test_compiled_training_learns(name, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "COMPILE_FROM", 0)
    trainer = trainer_of(name, tmp_path, epochs=10, train_eps=0.01)
    trainer.enter(trainer.stages[0])
    with trainer.compiled(trainer.stages[0]) as is_compiled:
        assert is_compiled
    trainer.train()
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


def test_workers_give_the_verdicts_of_one_process(tmp_path):
    data, model = own_problem(tmp_path / "own")
    run = ["run", *data, "--device", "cuda", "--model", model, "--attack", "fgsm,pgd", "--eps", "0.02"]
    cli_json(*run, "--workers", 2)
    cli_json(*run, "--results", "here")
    assert verdicts("results") == verdicts("here")
