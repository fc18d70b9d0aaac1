"""The JSON file that a submission to RobustBench needs. It is written only for a run under that project's rules."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rvbench.api.inputs_kept import named_inputs, require_no_input
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.model import Guarded
from rvbench.core.outputs import require_replaceable, write_output
from rvbench.core.radius import format_eps
from rvbench.data import listed_files
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.goals import ORDINARY
from rvbench.evaluation.prepared import PreparedModel

# The number of test images, and the threats that have a leaderboard.
BOARDS = {
    "cifar10": (10_000, ("linf 8/255", "l2 0.5")),
    "cifar100": (10_000, ("linf 8/255",)),
    "imagenet": (5000, ("linf 4/255",)),
}
_IMAGENET_LIST = "2f1fd0aa050d2393"  # of the sorted names in RobustBench's list


class Submission:
    """Everything is checked before the attack."""

    def __init__(self, setup: Setup, subjects: Sequence[Subject]) -> None:
        self.path, subject = Path(setup.options["robustbench"] or "").expanduser(), subjects[0]
        if self.path.suffix != ".json":
            raise UserError(f"--robustbench writes .json, but the file is named {self.path}.")
        require_no_input([self.path], named_inputs(setup))
        require_replaceable(self.path)
        has_autoattack = any(each.name == "autoattack" and not each.changes for each in setup.methods.attacks)
        if not has_autoattack or setup.goal != ORDINARY or setup.options["source"]:
            raise UserError("RobustBench ranks by plain AutoAttack. Give --attack autoattack, with no other goal.")
        if (len(subjects), len(setup.threats)) != (1, 1):
            raise UserError("--robustbench takes one model and one radius.")
        self.dataset = _dataset_of(setup)
        n, threats = BOARDS[self.dataset]
        if len(subject.conditions.images) != n:
            raise UserError(f"RobustBench tests {n:,} images of {self.dataset}. Give --n {n}.")
        if str(setup.threats[0]) not in threats:
            raise UserError(f"RobustBench ranks {self.dataset} at {' and '.join(threats)}. Give that --norm and --eps.")
        if self.dataset != "imagenet" and subject.conditions.images.shape[1:] != (32, 32):
            raise UserError("RobustBench attacks the images of 32 x 32. Leave out --resize, and scale in the model.")
        subject.check = _require_an_eligible_model

    def write(self, records: Sequence[Any]) -> None:
        """What only the authors know is left null, as RobustBench's own script leaves it."""
        run = next(each for each in records if each["attack"] == "autoattack" and not each["attack_changes"])
        figures = {"clean_acc": run["clean_accuracy"], "autoattack_acc": run["robust_accuracy"]}
        figures["reported"] = min(each["robust_accuracy"] for each in records)
        fields = dict.fromkeys(("link", "name", "authors", "additional_data", "number_forward_passes", "venue"))
        fields |= {"architecture": None, "dataset": self.dataset, "eps": format_eps(run["eps"])}
        fields |= {name: f"{100 * share:.2f}" for name, share in figures.items()}
        with write_output(self.path) as file:
            file.write(json.dumps(fields, indent=2).encode() + b"\n")


def _require_an_eligible_model(prepared: PreparedModel) -> None:
    """A detector's rejections count for the model here, but not on that leaderboard."""
    lacks_gradients = any(finding.code in ("no_gradients", "zero_gradients") for finding in prepared.findings)
    if prepared.target.randomized or isinstance(prepared.target.model, Guarded) or lacks_gradients:
        raise UserError(
            "RobustBench takes no model that is randomised, has a detector or lacks gradients. Leave out --robustbench."
        )


def _dataset_of(setup: Setup) -> str:
    if setup.dataset_text in ("cifar10", "cifar100"):
        return setup.dataset_text
    names = sorted(
        f"{file.parent.name}/{file.name}" for file in listed_files(setup.dataset_text, setup.options["data_dir"])
    )
    if hashlib.sha256("\n".join(names).encode()).hexdigest()[:16] != _IMAGENET_LIST:
        raise UserError(
            "RobustBench ranks on cifar10, cifar100 and its list of ImageNet images, imagenet_test_image_ids.txt. Give "
            "one of those as --dataset."
        )
    return "imagenet"
