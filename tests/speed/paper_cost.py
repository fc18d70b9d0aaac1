"""An estimate of each paper's full reproduction, from counted operations. Nothing is timed.

python tests/speed/paper_cost.py [--tflops 100]

Counted: matrix products and convolutions of one training step of each stage, and of one pass forwards and backwards.
Attacks are priced as if every image resisted. CIFAR-100 and Tiny-ImageNet take CIFAR-10's count for an image, since
the transformers cut all three into 64 patches. Not counted: validation, and fitting or attacking the detectors'
baselines.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from rvbench.attacks import attacks
from rvbench.core.target import Target
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer

IMAGES = 8
TASKS = {"cifar": Task(3, 32, 32, 10), "fashion": Task(1, 28, 28, 10)}
# Less the 1,000 validation images.
CIFAR, TINY_IMAGENET, FASHION = 49_000, 99_000, 59_000


class Counter(TorchDispatchMode):
    """Counts with torch's formulas, and saves time by giving zeros for matrix products.

    FlopCounterMode fails on a gradient taken inside a loss, and the meta device on a loss that reads its own draws.
    """

    flops = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            output = arguments[-1].new_zeros(*arguments[-2].shape[:-1], arguments[-1].shape[-1])
        else:
            output = function(*arguments, **keywords or {})
        if formula := flop_registry.get(function.overloadpacket):
            self.flops += formula(*arguments, **keywords or {}, out_val=output)
        return output


def per_image(work):
    with sdpa_kernel(SDPBackend.MATH), Counter() as counter:
        work()
    return counter.flops / IMAGES


@cache
def counts(name, family="cifar"):
    """FLOPs for each training image over all epochs, by stage; those of a pass; and whether the model is randomised."""
    torch.manual_seed(0)
    task, defense = TASKS[family], defenses[name].create("paper", family)
    images = Split(torch.rand(20, task.channels, task.height, task.width), torch.arange(20) % task.classes)
    trainer, stages = Trainer(defense, task, images, Path("unused"), torch.device("cpu")), {}
    for stage in trainer.stages:
        trainer.enter(stage)
        batch = trainer.batch(stage, torch.arange(IMAGES), 0, 0)
        stages[stage.name] = stage.epochs * per_image(lambda stage=stage, batch=batch: stage.loss(batch).backward())
    model, x = trainer.model.eval().requires_grad_(False), images.x[:IMAGES].clone().requires_grad_()
    return stages, per_image(lambda: model(x).sum().backward()), getattr(model, "randomized", False)


def training(name, images, family="cifar"):
    return sum(counts(name, family)[0].values()) * images


def attacking(name, attack_names, images, family="cifar"):
    """FLOPs of a3, whose ceiling would drown the others, and of the rest."""
    _, one_pass, randomized = counts(name, family)
    target = Target(torch.nn.Identity(), num_classes=10, randomized=randomized)
    passes = [(attack == "a3", attacks[attack].create().expected_passes(target)) for attack in attack_names]
    return np.array([sum(count for is_a3, count in passes if is_a3 == wanted) for wanted in (True, False)]) * (
        one_pass * images
    )


def masked_ensemble():
    methods, strong = ["pgd_at", "trades", "fat", "sub_at", "las_awp", "mae_ens"], ["autoattack", "a3", "pf_a3"]
    one_radius = sum(attacking(name, strong, 10_000) for name in methods)
    yield "Table 2", sum(training(name, CIFAR) for name in methods), 2 * one_radius
    yield "Table 3", sum(training(name, CIFAR + TINY_IMAGENET) for name in methods), 2 * one_radius
    variants = 2 + 1 + 11  # linear probes, the plain average, and the other masking ratios
    yield (
        "Table 4, Figure 6",
        variants * training("mae_ens", CIFAR),
        variants * attacking("mae_ens", strong[1:], 10_000),
    )
    detector = sum(counts("mae_ens")[0][stage] for stage in ("guide", "detector")) * CIFAR
    yield "Tables 5 and 6", training("standard", CIFAR) + 4 * detector, 2 * attacking("standard", strong, 10_000)


def contrastive_ensembles():
    # Three radii of PGD, and the transfer matrices, each of which costs one attack on the ensemble.
    tests = ["fgsm", "pgd", "pgd", "pgd", "autoattack", "fgsm", "pgd"]
    data = [(CIFAR, "cifar"), (FASHION, "fashion")]
    pairs = [(name, images, family) for name in ("vanilla", "acn") for images, family in data]
    attacked = sum(attacking(name, tests, 2000, family) for name, _, family in pairs)
    yield "Tables 2 to 5", sum(training(*pair) for pair in pairs), attacked
    names = ["vanilla_advt", "acn_advt"]
    attacked = sum(attacking(name, ["fgsm", "pgd", "autoattack"], 2000) for name in names)
    yield "Table 6", sum(training(name, CIFAR) for name in names), attacked
    yield "Figure 4, the other values of lambda", 3 * sum(training("acn", *each) for each in data), np.zeros(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tflops", type=float, default=100, help="the sustained rate to assume")
    rate = parser.parse_args().tflops
    rows = []
    for paper, parts in (("masked ensemble", [*masked_ensemble()]), ("ACN", [*contrastive_ensembles()])):
        total = "all", sum(part[1] for part in parts), sum(part[2] for part in parts)
        for what, trained, (a3, others) in (*parts, total):
            hours = (trained + others) / rate / 3.6e15
            rows.append([paper, what, trained / 1e18, others / 1e18, hours, a3 / 1e18])
    header = ["paper", "part", "training", "attacks but a3", f"both, in hours at {rate:g} TFLOP/s", "a3 at most"]
    for name in ("standard", "pgd_at", "mae_ens"):
        print(f"{name}: {counts(name)[1] / 1e9:.2f} GFLOP to take one image forwards and back to the input.")
    print("In EFLOP (1e18 operations):")
    print(tabulate(rows, header, "github", floatfmt=",.1f"))


if __name__ == "__main__":
    main()
