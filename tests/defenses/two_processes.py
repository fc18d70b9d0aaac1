"""What test_distributed.py runs, once in its own process and once under torchrun."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from rvbench.cli import main
from rvbench.core.distributed import from_first, joined, rank
from rvbench.core.errors import UserError
from rvbench.core.threat import Threat
from rvbench.defenses import defenses
from rvbench.defenses.mae import mae_ens, model
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.optimizers import OptimizerConfig
from rvbench.defenses.training.trainer import Trainer

EQUAL = ["acn", "acn_advt", "mae_ens", "pgd_at", "adp", "eat", "fat"]
REFUSED = ["sub_at", "las_awp", "trs"]


def trainer(name, folder, **settings):
    """One step a stage, on 8 images."""
    generator = torch.Generator().manual_seed(0)
    images = Split(torch.rand(10, 1, 16, 16, generator=generator), torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 0, 1]))
    epochs = {setting: 1 for setting in defenses[name].setting_names() if setting.endswith("epochs")}
    defense = defenses[name].create("quick", **{"batch_size": 8, "precision": "float32", **epochs, **settings})
    return Trainer(defense, Task(1, 16, 16, 4), images, folder / name, torch.device("cpu"))


def train(trainer):
    if rank():
        trainer.follow()
    else:
        trainer.train()
        from_first(None)


def updates(name, folder):
    """What training adds to each weight and statistic. Random draws are fixed, since each process makes its own."""

    def same_mask(images, patches, mask_ratio, device):
        return torch.arange(round(patches * (1 - mask_ratio))).expand(images, -1)

    with ExitStack() as stack:
        # Adam's first step is the gradient's sign, which would hide a wrong scale.
        stack.enter_context(patch.object(OptimizerConfig, "build", lambda _, weights: torch.optim.SGD(weights)))
        stack.enter_context(patch.object(OptimizerConfig, "rate", lambda *_: 0.1))
        stack.enter_context(patch.object(Threat, "random_point", lambda _, x: x))
        stack.enter_context(patch.object(torch, "randint", lambda high, size, **_: torch.full(size, high - 1)))
        for module in (mae_ens, model):
            stack.enter_context(patch.object(module, "visible_patches", same_mask))
        subject = trainer(name, folder)
        before = {key: tensor.clone() for key, tensor in subject.model.state_dict().items()}
        train(subject)
    return {key: tensor - before[key] for key, tensor in subject.model.state_dict().items()}


def refusal(name, folder, **settings):
    try:
        train(trainer(name, folder, **settings))
    except UserError as error:
        return str(error)


def draws(folder):
    """The first random number that a loss draws."""
    subject, drawn = trainer("standard", folder), []
    with patch.object(
        type(subject.defense), "loss", lambda _, net, batch: drawn.append(torch.rand(())) or net(batch.x).sum()
    ):
        train(subject)
    return drawn[0].item()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    with joined(torch.device("cpu")):
        torch.save({name: updates(name, folder) for name in EQUAL}, folder / f"updates-{rank()}.pt")
        seen = {name: refusal(name, folder) for name in REFUSED}
        seen |= {"odd": refusal("vanilla", folder, batch_size=7), "draw": draws(folder)}
        (folder / f"seen-{rank()}.json").write_text(json.dumps(seen))
    if os.environ["RANK"] != "0":  # as on another machine
        os.environ["RVBENCH_CACHE"] = str(folder / "other-cache")
    for _ in range(2):
        main(sys.argv[2:], standalone_mode=False)
    torch.distributed.destroy_process_group()
