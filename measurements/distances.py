"""Set the search for minimal distances beside FMN of adversarial-library, and beside `run` at three radii.

pip install --no-deps adv-lib
python measurements/distances.py --model net.py:build --dataset cifar10 --norms linf l2

Times are CPU times. FMN takes 100 steps. It counts values in L0, and is measured here in pixels like the search.
"""

import argparse
import importlib
import logging
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

import rvbench
from rvbench.core.devices import keep_freed_memory
from rvbench.core.norms import NORMS
from rvbench.data import open_dataset
from rvbench.models.loading import load_model

ORDERS = {"linf": float("inf"), "l2": 2, "l1": 1, "l0": 0}


def fmn_distances(model: nn.Module, x: Tensor, y: Tensor, norm: str) -> Tensor:
    # Linf needs longer steps than the library's default, which is the same for all norms.
    settings = {"\N{GREEK SMALL LETTER ALPHA}_init": 10} if norm == "linf" else {}
    points = sys.modules["adv_lib.attacks"].fmn(model, x, y, norm=ORDERS[norm], steps=100, **settings).detach()
    return NORMS[norm].length(points - x).where(model(points).argmax(1) != y, torch.inf)


def compare(model: nn.Module, x: Tensor, y: Tensor, norm: str) -> None:
    started = time.process_time()
    ours = rvbench.distances(model, (x, y), norm=norm)
    between = time.process_time()
    theirs = fmn_distances(model, x, y, norm)
    print(f"{norm}: median {ours.distance.median():.3g} in {between - started:.1f} s; ", end="")
    print(f"FMN {theirs.median():.3g} in {time.process_time() - between:.1f} s")
    for share in (0.25, 0.5, 0.75):
        eps = float(f"{ours.distance.quantile(share, interpolation='lower'):.2g}")
        run = rvbench.evaluate(model, (x, y), eps=eps, norm=norm).robust_accuracy
        print(f"  at {eps:g}, distances leave {ours.accuracy_at(eps):.1%} and run {run:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--norms", nargs="+", default=list(ORDERS))
    parser.add_argument("--n", type=int, default=100, help="of these first images, those that are right are used")
    arguments = parser.parse_args()
    sys.modules["visdom"] = MagicMock()  # the library imports it for plots
    importlib.import_module("adv_lib.attacks")
    model = load_model(arguments.model).model.eval().requires_grad_(False)
    x, y = open_dataset(arguments.dataset, arguments.data_dir).test[: arguments.n]
    right = model(x).argmax(1) == y
    rvbench.distances(model, (x[right][:2], y[right][:2]), steps=2)  # imports are not timed
    for norm in arguments.norms:
        compare(model, x[right], y[right], norm)


if __name__ == "__main__":
    keep_freed_memory()  # both sides gain from it
    logging.disable(logging.WARNING)
    main()
