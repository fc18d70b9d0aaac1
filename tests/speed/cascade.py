"""cascade beside pyautoattack's standard version, in one process and on the same threads.

python tests/speed/cascade.py [--threads 1] [SUBJECT ...]

The published models need a folder ../shared beside the checkout; without it they are left out.
"""

import argparse
import logging
import runpy
import sys
import time
from pathlib import Path

import torch
from pyautoattack import AutoAttack

import rvbench
from rvbench.core.devices import keep_freed_memory
from rvbench.core.radius import format_eps
from rvbench.core.target import Target
from rvbench.data import open_dataset

sys.path.insert(0, str(Path(__file__).parent.parent))
from masking import MASKS, Noisy, Wrapped

from helpers import SHARED, linear_problem

# name: model, norm, radius, n, and whether `autoattack` through rvbench is timed too
SUBJECTS = {
    "resnet2b": ("cifar10_resnet2b_adv", "linf", 2 / 255, 500, False),
    "resnet2b-l2": ("cifar10_resnet2b_adv", "l2", 0.5, 250, True),
    "trades-cnn": ("mnist_trades_smallcnn", "linf", 0.3, 128, False),
    "fast-at": ("mnist_fast_at", "linf", 0.3, 500, False),
    "pgd_at": ("pgd_at", "linf", 0.1, 250, True),
    "vanilla_advt": ("vanilla_advt", "linf", 0.1, 100, False),
    "unseen": ("cifar10/vanilla_advt", "linf", 0.031, 250, False),  # never tune cascade on this one
}


def load(name, n):
    if name.startswith("cifar10/"):
        model = rvbench.load_defense(name.partition("/")[2], dataset="cifar10", data_dir=SHARED / "data")
        return model, *open_dataset("cifar10", SHARED / "data").test[:n]
    if not name.startswith(("cifar", "mnist")):
        return rvbench.load_defense(name), *open_dataset("fashion-mini").test[:n]
    data = "cifar10" if name.startswith("cifar") else str(SHARED / "data/mnist_test.npz")
    return runpy.run_path(SHARED / "models/subjects.py")[name](), *open_dataset(data, SHARED / "data").test[:n]


def library(model, x, y, norm, eps):
    """As its users call it: weights not frozen, batches of 250."""
    counted, started = Target(model.requires_grad_(True)), time.perf_counter()
    points, _ = AutoAttack(counted, norm=norm.capitalize(), eps=eps, seed=0).run_standard_evaluation(x, y)
    seconds = time.perf_counter() - started
    robust = (model(points).argmax(1) == y) & (model(x).argmax(1) == y)
    return int(robust.sum()), counted.ledger.forward + counted.ledger.backward, seconds


def ours(model, x, y, norm, eps, attack):
    """The whole call: inspection, clean scores, attack and judge."""
    started = time.perf_counter()
    result = rvbench.evaluate(model, (x, y), attack, eps, norm=norm)
    return result.robust.sum().item(), result.forward_passes + result.backward_passes, time.perf_counter() - started


def report(title, results):
    print(title)
    baseline = next(iter(results.values()))[2]
    for attack, (robust, passes, seconds) in results.items():
        print(
            f"  {attack:13} robust {robust:6.1f}  passes {passes:9,}  {seconds:6.1f} s  ratio {baseline / seconds:6.1f}"
        )
    sys.stdout.flush()


def deterministic(subject):
    name, norm, eps, n, with_autoattack = SUBJECTS[subject]
    if name.startswith(("cifar", "mnist")) and not SHARED.is_dir():
        return
    problem = *load(name, n), norm, eps
    results = {"pyautoattack": library(*problem)}
    results |= {attack: ours(*problem, attack) for attack in ["cascade", *["autoattack"] * with_autoattack]}
    report(f"{name}, {norm} {format_eps(eps)}, n = {n}", results)


def randomized():
    linear, x, y = linear_problem(10, 256, (1, 28, 28))
    for name, problem in (
        ("mae_ens", (*load("mae_ens", 128), "linf", 8 / 255)),
        ("noisy linear", (Noisy(linear, 0.02), x, y, "linf", 0.003)),
    ):
        results = {attack: ours(*problem, attack) for attack in ("autoattack", "pgd", "cascade")}
        report(f"{name}, linf {format_eps(problem[-1])}, n = {len(problem[1])}", results)


def masked():
    model, x, _ = linear_problem(10, 200, (1, 14, 14))
    x = (x * 255).round() / 255
    y, eps = model(x).argmax(1), 3 / 255
    print(f"linear, linf 3/255, n = 200: exactly {model.exactly_robust(x, y, eps).sum()} are robust")
    for mask in ("rounding", "logits x 1000", "saturated softmax", "NaN gradients", "no_grad", "outside torch"):
        problem = Wrapped(model, MASKS[mask]), x, y, "linf", eps
        try:
            theirs = library(*problem)[0]
        except RuntimeError:
            theirs = "crashes"
        print(f"  {mask:18} pyautoattack {theirs:>7}  cascade {ours(*problem, 'cascade')[0]:4}", flush=True)


def main():
    groups = {"randomized": randomized, "masked": masked}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help=", ".join([*SUBJECTS, *groups]))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keep_freed_memory()  # both sides gain from it
    logging.disable(logging.WARNING)
    model, x, y = linear_problem()
    rvbench.evaluate(model, (x, y))  # imports are not timed
    for subject in arguments.subjects or [*SUBJECTS, *groups]:
        groups[subject]() if subject in groups else deterministic(subject)


if __name__ == "__main__":
    main()
