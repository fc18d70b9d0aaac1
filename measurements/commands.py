"""The commands that users wait for, and training beside a plain loop. Needs an idle machine.

python measurements/commands.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional

from rvbench.core.devices import has_fast_bfloat16, keep_freed_memory
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.networks.resnet import ResNet
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer
from rvbench.records.store import Store


def command(line: str, *more: str) -> bytes:
    started = time.perf_counter()
    output = subprocess.run(
        [sys.executable, "-m", "rvbench", *line.split(), *more], check=True, capture_output=True
    ).stdout
    print(f"{time.perf_counter() - started:7.2f} s  rvbench {line}", flush=True)
    return output


def fill_store(folder: str) -> None:
    """10,000 records of 1,000 images: one real record under 2,500 model keys and 4 attack names."""
    command("run --defense standard --attack fgsm --n 1000", "--results", folder)
    store = Store(Path(folder))
    (record,) = store.all("runs")
    next(Path(folder, "runs").iterdir()).unlink()
    for index in range(10_000):
        provenance = {**record["provenance"], "model_key": f"{index // 4:08}"}
        attack = ("fgsm", "pgd", "cascade", "autoattack")[index % 4]
        store.write("runs", f"{index:024}", {**record, "attack": attack, "provenance": provenance})


class PlainResNet20(ResNet):
    def _stem(self, x: torch.Tensor) -> torch.Tensor:
        return self.stem(self.normalize(x))  # in the default memory layout


def training(folder: str, steps: int = 20) -> None:
    task, x, y = Task(3, 32, 32, 10), torch.rand(128 * steps + 10, 3, 32, 32), torch.arange(128 * steps + 10) % 10
    model = PlainResNet20(task, (16, 32, 64), 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(-2, steps):
        if step == 0:  # after two steps of warm-up
            started = time.perf_counter()
        rows = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    plain = 128 * steps / (time.perf_counter() - started)
    keep_freed_memory()
    defense = defenses["standard"].create(arch="resnet20", epochs=1, validation_size=10)
    trainer = Trainer(defense, task, Split(x, y), Path(folder), torch.device("cpu"))
    trainer.estimate_seconds()  # its two steps are the warm-up
    started = time.perf_counter()
    trainer.train()
    ours = 128 * steps / (time.perf_counter() - started)
    bfloat16 = has_fast_bfloat16(torch.device("cpu"))
    print(
        f"ResNet-20, images a second: plain {plain:.0f}, rvbench {ours:.0f}, ratio {ours / plain:.2f}; bf16: {bfloat16}"
    )


def main() -> None:
    command("--help")
    with tempfile.TemporaryDirectory() as folder:
        for line in ("run --defense mae_ens --attack autoattack --eps 8/255", "transfer --ensemble acn"):
            print(f"           n = {json.loads(command(line, '--json', '--results', folder))[0]['n']}")
    with tempfile.TemporaryDirectory() as folder:
        fill_store(folder)
        command("leaderboard", "--results", folder)
        training(folder)


if __name__ == "__main__":
    main()
