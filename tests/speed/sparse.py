"""cascade in L1 beside pyautoattack's standard version, and in L0 beside pgd and sigma_zero, in CPU time on one thread.

python tests/speed/sparse.py [SUBJECT ...]

The published models need a folder ../shared beside the checkout.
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
from rvbench.data import open_dataset

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import SHARED, linear_problem

# name: model, norm, radius, n. Never tune cascade on cifar10_wong_l2.
SUBJECTS = {
    "mmr-l1": ("cifar10_mmr_universal", "l1", 2, 32),
    "wong-l1": ("cifar10_wong_l2", "l1", 6, 32),
    "madry-l1": ("mnist_madry_tiny", "l1", 4, 32),
    "wong-l0": ("cifar10_wong_l2", "l0", 3, 64),
    "madry-l0": ("mnist_madry_tiny", "l0", 3, 32),
}
RIVALS = {"l1": ["pyautoattack", "pgd"], "l0": ["sigma_zero", "pgd"]}


def survivors(attack, model, x, y, norm, eps):
    """For rvbench this is the whole call: inspection, clean scores, attack and judge."""
    if attack != "pyautoattack":
        return rvbench.evaluate(model, (x, y), attack, eps, norm=norm).robust
    points, _ = AutoAttack(model, norm="L1", eps=eps, seed=0).run_standard_evaluation(x, y)
    return (model(points).argmax(1) == y) & (model(x).argmax(1) == y)


def compare(name, norm, eps, n, shared):
    model = runpy.run_path(shared / "models/published.py")[name]().requires_grad_(False)
    data = "cifar10" if name.startswith("cifar") else str(shared / "data/mnist_test.npz")
    x, y = open_dataset(data, shared / "data").test[:n]
    print(f"{name}, {norm} {eps}, n = {n}, right when clean {(model(x).argmax(1) == y).sum()}")
    results = {}
    for attack in ["cascade", *RIVALS[norm]]:
        started = time.process_time()
        results[attack] = survivors(attack, model, x, y, norm, eps), time.process_time() - started
        (robust, seconds), (our_robust, our_seconds) = results[attack], results["cascade"]
        print(
            f"  {attack:13} robust {robust.sum():4}  broke {(our_robust & ~robust).sum()} that cascade left"
            f"  {seconds:6.1f} s  {seconds / our_seconds:5.1f} x cascade",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help=", ".join(SUBJECTS))
    parser.add_argument("--shared", type=Path, default=SHARED)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # both sides gain from it
    logging.disable(logging.WARNING)
    model, x, y = linear_problem()
    rvbench.evaluate(model, (x, y))  # imports are not timed
    for subject in arguments.subjects or SUBJECTS:
        compare(*SUBJECTS[subject], arguments.shared)


if __name__ == "__main__":
    main()
