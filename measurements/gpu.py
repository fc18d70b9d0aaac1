"""All that needs a GPU, in 40 minutes of commands that each end within ten. Repeat the command until it has finished.

python tests/speed/gpu.py --data-dir DATA --folder RUN   # DATA holds CIFAR-10; RUN keeps the progress and the weights
python tests/speed/gpu.py --tiny --folder RUN            # checks this script on a CPU; its figures mean nothing

1. The CUDA tests.
2. Training and attacks at the `paper` sizes, on noise, beside plain PyTorch and pyautoattack. The plain loop has the
   same network and loss, but float32, no compilation, torch's default optimiser, batches copied from the host and the
   loss read at each step.
3. The masked ensemble of 54M parameters, from scratch. If the measured rates say that the paper's epochs do not fit in
   the time that is left, every stage is shortened by the same share.

The exit status is 75 while work is left, and then that of the tests.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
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
from rvbench.defenses.weight_files import read_weights

CIFAR = Task(3, 32, 32, 10)
COMMANDS, UNFINISHED, STARTED = 4, 75, time.monotonic()
STAGE_EPOCHS = "guide_epochs", "detector_epochs", "pretrain_epochs", "finetune_epochs"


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


def attack_rows(name, profile, device, size):
    """At a radius so small that every image takes all 100 steps."""
    model, eps = defenses[name].create(profile).build(CIFAR).to(device).eval().requires_grad_(False), 1e-6
    x = torch.rand(size, 3, 32, 32, device=device)
    y = model(x).argmax(1)
    theirs = AutoAttack(model, norm="Linf", eps=eps, version="custom", attacks=["apgd-ce"], device=device, seed=0)
    theirs.apgd.n_restarts = 1
    warm_up = int(device.type == "cuda")
    slow = size / seconds(lambda: theirs.run_standard_evaluation(x, y, batch_size=size), device, warm_up, 1)
    fast = size / seconds(lambda: rvbench.evaluate(model, (x, y), "apgd_ce", eps), device, warm_up, 1)
    return [[f"{name}, APGD-CE", "pyautoattack", slow, fast, fast / slow]]


def schedule(defense, rows, images, seconds_left):
    """The epochs of each stage that fit. A quarter of the time is left for compiling, validating and resuming."""
    epochs = {name: getattr(defense, name) for name in STAGE_EPOCHS}
    needed = sum(count * images / row[3] for count, row in zip(epochs.values(), rows, strict=True))
    share = min(1, 0.75 * seconds_left / needed)
    return {name: max(1, int(share * count)) for name, count in epochs.items()}


def work(done, options):
    """Add to `done` whatever it lacks."""
    if options.tiny:
        profile, device, training_size, steps, attack_size = "quick", torch.device("cpu"), 100, (1, 1), 2
        data, settings = {"dataset": "fashion-mini"}, {"train_size": 640, "pretrain_target": "classifier"}
    else:
        profile, device, training_size, steps, attack_size = "paper", torch.device("cuda", 0), 49_000, (3, 10), 256
        data, settings = {"dataset": "cifar10", "data_dir": options.data_dir}, {}
    if "tests" not in done:
        tests = Path(__file__).parents[1] / "test_cuda.py"
        done["tests"] = subprocess.run([sys.executable, "-m", "pytest", "-q", tests]).returncode
    if "epochs" not in done:
        names = "mae_ens", "pgd_at", "standard", "acn"
        jobs = {name: partial(training_rows, name, profile, device, training_size, steps) for name in names}
        jobs |= {f"{name} attacked": partial(attack_rows, name, profile, device, attack_size) for name in names[1:3]}
        for name, job in jobs.items():
            # Later commands belong to training, which needs only its own rates.
            if name not in done["rates"] and (name == "mae_ens" or not done["seconds"]):
                done["rates"][name] = job()
        left = COMMANDS * options.seconds - done["seconds"] - (time.monotonic() - STARTED)
        images = settings.get("train_size", training_size)
        done["epochs"] = schedule(defenses["mae_ens"].create(profile), done["rates"]["mae_ens"], images, left)
    (done["trained"],) = rvbench.train(
        "mae_ens", profile=profile, device=str(device), settings=settings | done["epochs"], **data
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--seconds", type=int, default=560, help="of one command")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not options.tiny and not (torch.cuda.is_available() and options.data_dir):
        sys.exit("This needs a CUDA device and --data-dir. --tiny checks the script on the CPU.")
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["RVBENCH_CACHE"] = str(options.folder.resolve())
    progress = options.folder / "progress.json"
    done = json.loads(progress.read_text()) if progress.exists() else {"seconds": 0, "rates": {}}
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(UNFINISHED))
    signal.alarm(options.seconds)
    try:
        work(done, options)
    finally:
        signal.alarm(0)
        done["seconds"] += time.monotonic() - STARTED
        progress.write_text(json.dumps(done, indent=1))
        rows = [row for rows in done["rates"].values() for row in rows]
        print(f"Images a second with torch {torch.__version__}. The aim for training is 2.")
        print(tabulate(rows, ["work", "beside", "theirs", "rvbench", "ratio"], "github", floatfmt=",.2f"))
        print("Finished." if "trained" in done else "Not finished: run the same command again.")
    _, description = read_weights(Path(done["trained"]["weights"]))
    print(json.dumps({"epochs": done["epochs"], **done["trained"], "last epoch": description["history"][-1]}, indent=1))
    sys.exit(done["tests"])


if __name__ == "__main__":
    main()
