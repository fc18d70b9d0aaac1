"""cascade on randomised and masked models, beside the other attacks on the shipped defenses, and as a GPU sees it.

python tests/speed/cascade.py [--threads 1] [GROUP ...]

evidence.py compares it with AutoAttack on ordinary models. CIFAR-10 is left out without a folder ../shared beside the
checkout.
"""

import argparse
import logging
import statistics
import sys
import time
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import rvbench
from rvbench.core.devices import keep_freed_memory
from rvbench.core.radius import format_eps
from rvbench.core.target import Target
from rvbench.data import open_dataset
from rvbench.defenses import defenses

sys.path.insert(0, str(Path(__file__).parent.parent))
from masking import MASKS, Noisy, Wrapped

from helpers import SHARED, linear_problem

FRAGILE = {"standard", "mae_ens", "vanilla", "acn", "adp", "ecoc", "trs"}  # next to nothing is left of them at 0.1


def load(name, n):
    if name.startswith("cifar10/"):
        model = rvbench.load_defense(name.partition("/")[2], dataset="cifar10", data_dir=SHARED / "data")
        return model, *open_dataset("cifar10", SHARED / "data").test[:n]
    return rvbench.load_defense(name), *open_dataset("fashion-mini").test[:n]


def library(model, x, y, norm, eps):
    """As its users call it: weights not frozen, batches of 250."""
    counted, started = Target(model.requires_grad_(True)), time.process_time()
    points, _ = AutoAttack(counted, norm=norm.capitalize(), eps=eps, seed=0).run_standard_evaluation(x, y)
    seconds = time.process_time() - started
    robust = (model(points).argmax(1) == y) & (model(x).argmax(1) == y)
    return int(robust.sum()), counted.ledger.forward + counted.ledger.backward, seconds


def ours(model, x, y, norm, eps, attack):
    """The whole call: inspection, clean scores, attack and judge."""
    started = time.process_time()
    result = rvbench.evaluate(model, (x, y), attack, eps, norm=norm)
    return result.robust.sum().item(), result.forward_passes + result.backward_passes, time.process_time() - started


def report(title, results):
    print(title)
    baseline = next(iter(results.values()))[2]
    for attack, (robust, passes, seconds) in results.items():
        print(
            f"  {attack:13} robust {robust:6.1f}  passes {passes:9,}  {seconds:6.1f} s  ratio {baseline / seconds:6.1f}"
        )
    sys.stdout.flush()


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


def shipped(arguments):
    """Each defense at the larger of the leaderboard's two radii that leaves it some images."""
    images, rivals = open_dataset("fashion-mini").test[: arguments.n], arguments.rivals.split(",")
    print(f"images left of {arguments.n}; the last column counts those that only the other attacks break")
    for name in defenses.names():
        model, eps = rvbench.load_defense(name), 8 / 255 if name in FRAGILE else 0.1
        left = {
            attack: rvbench.evaluate(model, images, attack, eps, profile="quick", results=arguments.results).robust
            for attack in ("cascade", *rivals)
            if attack != "mora" or isinstance(model, rvbench.Ensemble)
        }
        counts = "  ".join(f"{attack} {robust.sum():4.1f}" for attack, robust in left.items())
        missed = (left.pop("cascade").float() - torch.stack(list(left.values())).float().amin(0)).clamp_min(0).sum()
        print(f"  {name:13} {format_eps(eps):6} {counts}  missed {missed:.1f}", flush=True)


def calls():
    """What a GPU would be asked to do. A wait is any read of a value that the device computes."""
    for name, eps in (("pgd_at", 0.1), ("standard", 8 / 255), ("cifar10/standard", 1 / 255)):
        if "/" in name and not SHARED.is_dir():
            continue
        (model, x, y), sizes = load(name, 1024), []
        model.register_forward_pre_hook(lambda module, inputs, sizes=sizes: sizes.append(len(inputs[0])))
        with Waits() as waits:
            left = rvbench.evaluate(model, (x, y), eps=eps, batch_size=1024).robust.sum()
        print(f"{name}, linf {format_eps(eps)}, n = 1024: {left} left, {len(sizes)} calls, ", end="")
        print(f"a median of {statistics.median(sizes)} images in a call, {waits.count} waits", flush=True)


class Waits(TorchFunctionMode):
    """Counts reads, and makes the attack take the path that it takes on a device."""

    READS = frozenset(["item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "unique", "bincount", "numpy"])
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is torch.Tensor.is_cpu:
            return False
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        self.count += name in self.READS or any(getattr(index, "dtype", None) == torch.bool for index in indices)
        return func(*args, **(kwargs or {}))


def main():
    groups = {"randomized": randomized, "masked": masked, "calls": calls, "shipped": lambda: shipped(arguments)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(groups))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--n", type=int, default=64, help="images for `shipped`")
    parser.add_argument("--rivals", default="pgd,apgd_ce,minimum_margin,mora", help="attacks for `shipped`")
    parser.add_argument("--results", help="a store, so that `shipped` can be resumed")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keep_freed_memory()  # both sides gain from it
    logging.disable(logging.WARNING)
    model, x, y = linear_problem()
    rvbench.evaluate(model, (x, y))  # imports are not timed
    for group in arguments.groups or groups:
        groups[group]()


if __name__ == "__main__":
    main()
