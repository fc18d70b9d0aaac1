"""Everything that needs a GPU, within a given time.

python measurements/gpu.py --minutes 24 --data-dir DATA   # the parts tests, rates, wrn, mae and acn
python measurements/gpu.py mae --minutes 45 --data-dir DATA
python measurements/gpu.py --toy                          # checks this script on a CPU; its figures mean nothing

tests        the CUDA tests
rates        the speed of training beside a plain autocast loop
wrn          a WideResNet-28-10 trained by fat, under cascade, autoattack and pyautoattack
mae          the masked ensemble at its paper's size, trained from scratch and attacked
acn          ACN and its control at their paper's size on Fashion-MNIST, trained and attacked
acn-cifar10  the same on CIFAR-10

Each part gets a share of the time that is left, and trains for as many epochs as leave it time to attack. The exit
status is 1 if a part failed. The same command goes on where it stopped, with the same epochs.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from gpu_parts.job import Job
from gpu_parts.papers import acn, masked_ensemble
from gpu_parts.rates import rates
from gpu_parts.wide_resnet import wide_resnet
from rvbench.core.progress import say, show_progress


def tests(job: Job) -> None:
    file = Path(__file__).resolve().parents[1] / "tests" / "test_cuda.py"
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", "-q", file]))


# Each with its weight in the division of the time.
PARTS: dict[str, tuple[Callable[[Job], None], float]] = {
    "tests": (tests, 2),
    "rates": (rates, 3),
    "wrn": (wide_resnet, 4),
    "mae": (masked_ensemble, 10),
    "acn": (partial(acn, dataset="fashion-mnist"), 7),
    "acn-cifar10": (partial(acn, dataset="cifar10"), 12),
}


def work(job: Job) -> None:
    show_progress()
    PARTS[job.name][0](job)


def succeeds(job: Job, deadline: float) -> bool:
    """In a process of its own, since an error of CUDA spoils the process that meets it."""
    process = multiprocessing.get_context("spawn").Process(target=work, args=(job,))
    process.start()
    process.join(deadline - time.time())
    process.kill()
    process.join()
    return process.exitcode == 0


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS)[:-1], metavar="PART")
    parser.add_argument("--minutes", type=float, default=24)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--results", type=Path, default=Path("rvbench-results"))
    parser.add_argument("--epochs", nargs="+", default=[], metavar="SETTING=N", help="such as pretrain_epochs=100")
    parser.add_argument("--rival-images", type=int, help="for the two AutoAttacks [default: as many as fit]")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    pairs = [text.partition("=") for text in options.epochs]
    if not all(name.endswith("epochs") and count.isdigit() for name, _, count in pairs):
        parser.error("--epochs takes settings with whole numbers, such as epochs=300 or pretrain_epochs=100.")
    if not options.toy and not torch.cuda.is_available():
        parser.error("This needs a CUDA device. --toy checks the script on the CPU.")
    options.epochs = {name: int(count) for name, _, count in pairs}
    return options


def main() -> None:
    options, failed = arguments(), []
    deadline = time.time() + 60 * options.minutes
    show_progress()
    for place, name in enumerate(options.parts):
        started, share = time.time(), PARTS[name][1] / sum(PARTS[later][1] for later in options.parts[place:])
        say(f"Part {name}, with {share * (deadline - started):.0f} s.")
        job = Job(
            name=name,
            deadline=started + share * (deadline - started),
            results=options.results,
            data_dir=options.data_dir,
            epochs=options.epochs,
            rival_images=options.rival_images,
            is_toy=options.toy,
        )
        failed += [] if succeeds(job, deadline) else [name]
        outcome = "failed or ran out of time" if name in failed else "ended"
        say(f"Part {name} {outcome} after {time.time() - started:.0f} s.")
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
