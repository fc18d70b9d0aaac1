"""Whether stored results can test a claim at all, and how far training seeds alone move a figure. Free of torch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rvbench.core.radius import format_eps
from rvbench.papers.cells import ALL_CLEAN, CellSpec, TableCell
from rvbench.papers.experiment import Claim
from rvbench.papers.results import Results
from rvbench.records.schema import Json

CLASSES = {"cifar100": 100, "tiny-imagenet": 200}  # the papers' other datasets have 10
LEAST_SKILL = 1 / 3  # of the way from guessing to 100%
ASSUMED_SPREAD = 0.03  # between training seeds, where none has been measured


def near_chance(results: Results, cells: Sequence[TableCell]) -> str:
    """Why the model of these cells is too weak to test a claim, or nothing if it is not.

    A classifier is judged on clean images, and a detector on the attack that it detects best.
    """
    spec, records = cells[0].spec, [record for cell in cells if (record := results.record(cell.spec))]
    if not records:
        return ""
    if spec.kind == "detection":
        chance, what = 0.5, "at best"
        accuracy = max(record["balanced_accuracy"] or chance for record in records)
    else:
        chance, what = 1 / CLASSES.get(spec.dataset, 10), "on clean images"
        accuracy = max(max(record.get("member_clean_accuracy") or [record["clean_accuracy"]]) for record in records)
    if accuracy >= chance + LEAST_SKILL * (1 - chance):
        return ""
    name = results.paper.name_of(cells[0])
    return f"{name} is near chance ({accuracy:.1%} {what}, where guessing gives {chance:.1%})"


def inactivity(results: Results, claim: Claim, cells: Sequence[TableCell]) -> str:
    """Why the models of these cells are not known to show the claim's signs of activity, or nothing if they are."""
    unknown = ""
    for cell in cells:
        observed = _activity(results, cell.spec)
        for name in claim.signs:
            sign, value = results.paper.signs[name], observed.get(name)
            if value is None:
                unknown = "no stored evidence shows that the method was active"
            elif value < sign.at_least:
                which = " in every training" * (len(claim.first) > 1)
                figure = f"the {sign.text} is {value:.3f}, where {sign.at_least:g} is needed"
                return f"the method is not shown to have been active{which} ({figure})"
    return unknown


def _activity(results: Results, spec: CellSpec) -> Json:
    """Any table's observation of the very weights that the cell was measured on."""
    record = results.record(spec) or {}
    weights = record.get("provenance", {}).get("weights_sha256")
    for observed in results.archive.activity:
        if weights in (observed["weights_sha256"], observed.get("member_weights_sha256", ())):
            return observed
    return {}


def seed_spread(results: Results, kind: str) -> float:
    """The widest range of one figure of that kind over the training seeds of one method, at this scale."""
    shares: dict[CellSpec, dict[int, float]] = defaultdict(dict)
    for exhibit in results.paper.exhibits.values():
        for spec in (cell.spec for cell in exhibit.cells(results.scale)):
            settings = dict(spec.settings)
            if spec.kind != kind or "train_seed" not in settings or spec.figure not in ("", "balanced_accuracy"):
                continue
            if (value := results.under_protocol(spec)) and value.share is not None:
                seed = settings.pop("train_seed")
                shares[replace(spec, settings=tuple(settings.items()))][seed] = value.share
    ranges = [max(each.values()) - min(each.values()) for each in shares.values() if len(each) > 1]
    return max(ranges, default=ASSUMED_SPREAD)


def measure_name(spec: CellSpec, *, worst: bool) -> str:
    """Named so that a higher figure is always the better one."""
    if spec.kind in ("clean", ALL_CLEAN):
        return "clean accuracy"
    names = {"robust": "accuracy", "transfer": "members' accuracy on each other's examples"}
    attack = "AutoAttack" if spec.attack == "autoattack" else spec.attack.upper().replace("_", "-")
    under = "all attacks" if worst else f"the attack {attack}"
    return f"{names.get(spec.kind, 'detection accuracy')} under {under} at radius {format_eps(spec.eps)}"
