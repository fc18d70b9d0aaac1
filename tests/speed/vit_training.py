"""Training a ViT-Tiny on a CPU, beside a plain timm loop in float32 and under autocast. The aim is twice the former.

python tests/speed/vit_training.py

All sides have 12 layers of width 192 and 8 x 8 patches, and take AdamW steps on batches of 64 noise images, on one
thread. They take turns, and the median CPU time of a step counts.
"""

import statistics
import time
from pathlib import Path

import timm
import torch
from tabulate import tabulate
from torch.nn import functional

from rvbench.core.devices import has_fast_bfloat16, keep_freed_memory
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer

CPU, BATCH, ROUNDS = torch.device("cpu"), 64, 7


def timm_step(images, autocast):
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=4, num_classes=10)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-4)

    def step():
        x, y = images[:BATCH]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def rvbench_step(images):
    defense = defenses["standard"].create("small", arch="timm_tiny", batch_size=BATCH, lr=4e-4)
    trainer = Trainer(defense, Task(3, 32, 32, 10), images, Path("unused"), CPU)
    (stage,) = trainer.stages
    optimizer = trainer.enter(stage)
    return lambda: trainer.step(stage, optimizer, trainer.batch(stage, torch.arange(BATCH), 0, 0))


def main():
    torch.set_num_threads(1)
    keep_freed_memory()
    images = Split(torch.rand(100, 3, 32, 32), torch.arange(100) % 10)
    steps = {"timm, float32": timm_step(images, False), "timm, bfloat16": timm_step(images, True)}
    steps["rvbench"] = rvbench_step(images)
    times = {name: [] for name in steps}
    for _ in range(1 + ROUNDS):
        for name, step in steps.items():
            started = time.process_time()
            step()
            times[name].append(time.process_time() - started)
    rates = {name: BATCH / statistics.median(each[1:]) for name, each in times.items()}
    print(f"torch {torch.__version__}, timm {timm.__version__}; bfloat16 in hardware: {has_fast_bfloat16(CPU)}.")
    rows = [[name, rate, rate / rates["timm, float32"]] for name, rate in rates.items()]
    print(tabulate(rows, ["loop", "images a CPU second", "ratio"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
