"""Runs the CUDA tests, then measures training and attacks at the `paper` sizes beside plain PyTorch and pyautoattack.

python tests/speed/gpu.py          # on a GPU
python tests/speed/gpu.py --tiny   # checks this script on a CPU; its figures mean nothing

The plain loop has the same network and loss, but float32, no compilation, torch's default optimiser, batches copied
from the host and the loss read at each step. Images are noise: only speed is measured.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from tabulate import tabulate

import rvbench
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.stage import Batch
from rvbench.defenses.training.trainer import Trainer

CIFAR = Task(3, 32, 32, 10)


def seconds(work, device, warm_up, repeats):
    """Of one call, after `warm_up` calls that compile and choose kernels."""
    for count in (warm_up, repeats):
        started = time.perf_counter()
        for _ in range(count):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def training_rows(name, profile, device, size, steps):
    images = Split(torch.randint(256, (size, 3, 32, 32), dtype=torch.uint8), torch.arange(size) % 10)
    trainer = Trainer(defenses[name].create(profile), CIFAR, images, Path("unused"), device)
    return [stage_row(name, trainer, stage, images, steps) for stage in trainer.stages]


def stage_row(name, trainer, stage, images, steps):
    device, fused = trainer.device, trainer.enter(stage)
    default = type(fused)(stage.trains.parameters(), lr=1e-4)
    rows, rows_on_device = torch.arange(stage.batch_size), torch.arange(stage.batch_size, device=device)

    def plain():
        x, y = (tensor.to(device) for tensor in images[rows])
        loss = stage.loss(Batch(x, y, 0, 0, 1, 0.5, 1e-4))
        default.zero_grad()
        loss.backward()
        default.step()
        loss.item()

    def ours():
        trainer.step(stage, fused, trainer.batch(stage, rows_on_device, 0, 0))

    slow = stage.batch_size / seconds(plain, device, *steps)
    with trainer.compiled(stage) as is_compiled:
        fast = stage.batch_size / seconds(ours, device, *steps)
    return [f"{name}, {stage.name}{' (compiled)' if is_compiled else ''}", "plain loop", slow, fast, fast / slow]


def attack_row(name, profile, device, size):
    """At a radius so small that every image takes all 100 steps."""
    model, eps = defenses[name].create(profile).build(CIFAR).to(device).eval().requires_grad_(False), 1e-6
    x = torch.rand(size, 3, 32, 32, device=device)
    y = model(x).argmax(1)
    theirs = AutoAttack(model, norm="Linf", eps=eps, version="custom", attacks=["apgd-ce"], device=device, seed=0)
    theirs.apgd.n_restarts = 1
    warm_up = int(device.type == "cuda")
    slow = size / seconds(lambda: theirs.run_standard_evaluation(x, y, batch_size=size), device, warm_up, 1)
    fast = size / seconds(lambda: rvbench.evaluate(model, (x, y), "apgd_ce", eps), device, warm_up, 1)
    return [f"{name}, APGD-CE", "pyautoattack", slow, fast, fast / slow]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    status = 0
    if parser.parse_args().tiny:
        profile, device, training_size, steps, attack_size = "quick", torch.device("cpu"), 100, (1, 1), 2
    elif torch.cuda.is_available():
        profile, device, training_size, steps, attack_size = "paper", torch.device("cuda", 0), 50_000, (5, 20), 256
        status = subprocess.run([sys.executable, "-m", "pytest", Path(__file__).parents[1] / "test_cuda.py"]).returncode
        print(torch.cuda.get_device_name(device))
    else:
        sys.exit("There is no CUDA device. --tiny checks this script on the CPU.")
    rows = []
    for name in ("standard", "acn", "pgd_at", "mae_ens"):
        rows += training_rows(name, profile, device, training_size, steps)
    rows += [attack_row(name, profile, device, attack_size) for name in ("standard", "pgd_at")]
    print(f"Images a second at profile {profile} on {device}, torch {torch.__version__}. The aim for training is 2.")
    print(tabulate(rows, ["work", "beside", "theirs", "rvbench", "ratio"], "github", floatfmt=",.2f"))
    sys.exit(status)


if __name__ == "__main__":
    main()
