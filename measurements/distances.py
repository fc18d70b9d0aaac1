"""The search for minimal distances beside FMN and DDN of adversarial-library, in one process and in CPU time.

pip install --no-deps --target /tmp/rivals adv-lib
PYTHONPATH=/tmp/rivals python tests/speed/distances.py [--n 64] [--norms l2 linf] [SUBJECT ...]

It needs the published models in a folder ../shared beside the checkout. Medians are over the images that are right
when clean, with an infinite distance where nothing was found. FMN's default is 10 steps, so it also runs with 100, as
DDN does by default. FMN counts values in L0, and is measured here in pixels like the search.
"""

import argparse
import runpy
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch

from rvbench.attacks.minimal_distance import nearest_adversarial
from rvbench.core.devices import keep_freed_memory
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.data import open_dataset

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import SHARED

TUNED_ON = ["mnist_wong_kolter", "cifar10_mmr_universal"]  # on test images from 9,000 on
UNSEEN = ["mnist_salman_mlp", "mnist_fast_at", "cifar10_resnet2b_adv"]  # never tune the search on these
ORDERS = {"linf": float("inf"), "l2": 2, "l1": 1, "l0": 0}
FEW_STEPS = 5


def methods(norm):
    sys.modules["visdom"] = MagicMock()  # the library imports it for plots
    from adv_lib.attacks import ddn, fmn

    def ours(model, x, y, **settings):
        return nearest_adversarial(Target(model), x, y, norm, **settings)

    # Linf needs longer steps than the library's default, which is the same for all norms.
    long_fmn = partial(
        fmn, norm=ORDERS[norm], steps=100, **{"\N{GREEK SMALL LETTER ALPHA}_init": 10} if norm == "linf" else {}
    )
    return {
        "rvbench": ours,
        "FMN 100": long_fmn,
        **({"DDN 100": ddn} if norm == "l2" else {}),
        f"rvbench {FEW_STEPS}": partial(ours, steps=FEW_STEPS),
        "FMN 10": partial(fmn, norm=ORDERS[norm]),
    }


def load(subject, rows):
    builders = runpy.run_path(SHARED / "models/subjects.py") | runpy.run_path(SHARED / "models/published.py")
    data = "cifar10" if subject.startswith("cifar") else str(SHARED / "data/mnist_test.npz")
    model, (x, y) = builders[subject]().requires_grad_(False), open_dataset(data, SHARED / "data").test[rows]
    right = model(x).argmax(1) == y
    return model, x[right], y[right]


def measure(method, model, x, y, norm):
    torch.manual_seed(0)
    started = time.process_time()
    points = method(model, x, y).detach()
    seconds = time.process_time() - started
    return NORMS[norm].length(points - x).where(model(points).argmax(1) != y, torch.inf), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subjects", nargs="*", default=TUNED_ON + UNSEEN)
    parser.add_argument("--norms", nargs="+", default=list(ORDERS))
    parser.add_argument("--n", type=int, default=64)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # both sides gain from it
    for subject in arguments.subjects:
        model, x, y = load(subject, slice(arguments.n))
        for name in ("rvbench", "FMN 10"):  # the first calls are not timed
            methods("l2")[name](model, x[:2], y[:2])
        for norm in arguments.norms:
            print(f"{subject}, {norm}, {len(x)} of {arguments.n} right when clean")
            for name, method in methods(norm).items():
                distances, seconds = measure(method, model, x, y, norm)
                found = int(distances.isfinite().sum())
                print(f"  {name:10} median {distances.median():8.4g}  found {found:4}  {seconds:6.2f} s", flush=True)


if __name__ == "__main__":
    main()
