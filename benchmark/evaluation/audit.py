"""The checks of whether a model's figure at one threat can be believed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rvbench.attacks.external.autoattack_nearest import AutoAttackOnNearest
from rvbench.attacks.pgd import PGD
from rvbench.core.errors import Finding
from rvbench.core.model import Ensemble, Guarded
from rvbench.core.norms import NORMS
from rvbench.core.threat import Threat
from rvbench.evaluation.binarization import Binarization
from rvbench.evaluation.cells import NamedAttack
from rvbench.evaluation.failures import Failure
from rvbench.evaluation.measures import run_measures
from rvbench.evaluation.prepared import Conditions, PreparedModel
from rvbench.evaluation.runner import Grid, run_grids
from rvbench.execution.workers import Workers
from rvbench.models.named import NamedModel
from rvbench.records.audits import keep_audit
from rvbench.records.masking_checks import findings_across_radii, findings_against_cascade
from rvbench.records.schema import Json, StoredRun
from rvbench.records.store import Store
from rvbench.records.summaries import attack_label, remark, robust_outcomes

PLANTED_IMAGES, PASS_MARK = 20, 0.95

_LONG_PGD = NamedAttack("pgd_long", PGD(steps=100, step_size=0.1))
_FAR_PGD = NamedAttack("pgd", PGD(steps=40, step_size=0.1))


@dataclass
class Audit:
    attacks: Sequence[NamedAttack]  # fgsm and pgd first
    for_ensembles: NamedAttack
    nearest: int  # the survivors on which AutoAttack runs
    store: Store
    workers: Workers

    def run(self, named: NamedModel, conditions: Conditions, threat: Threat) -> tuple[list[StoredRun], list[Failure]]:
        """The last record is the worst case, and it has all the findings."""
        grid = Grid([named], self._attacks_on(named), [threat], conditions)
        # Separate grids, since a list of radii could never rise; and not stored, being no figures of the model.
        far = [replace(grid, attacks=[_FAR_PGD], threats=[wider]) for wider in _wider(threat, conditions.images.shape)]
        reports = [*run_grids([grid], self.store, self.workers), *run_grids(far, Store(None), self.workers)]
        failures = [failure for report in reports for failure in report.failures]
        runs, *far_runs = (report.records() for report in reports)
        by_attack = {run["attack"]: robust_outcomes(run) for run in runs[:-1]}
        if "pgd" not in by_attack:
            return [], failures
        worst, prepared = runs[-1], reports[0].groups[0][0].prepared
        findings = findings_against_cascade(by_attack)
        if len(far_runs) > 1 and all(far_runs):
            ladder = {threat.eps: by_attack["pgd"]} | {run["eps"]: robust_outcomes(run) for (run,) in far_runs}
            findings += findings_across_radii(ladder)
        worst["warnings"] += map(remark, findings)
        if self.nearest and isinstance(named.model, Guarded):
            message = "AutoAttack ignores the detector, so it was not run on the nearest survivors."
            worst["notes"].append(remark(Finding("autoattack_checked", message)))
        failures += self._binarize(prepared, threat, worst)
        of_the_model = {finding.code for finding in prepared.warnings(worst["clean_accuracy"])}
        kept = [each for each in worst["warnings"] if each["code"] not in of_the_model]
        keep_audit(self.store, worst, kept, checks=[*map(attack_label, runs), *(each.what for each in failures)])
        if failures:
            message = f"{len(failures)} of the checks failed to run, so findings may be missing."
            worst["warnings"].append(remark(Finding("audit_incomplete", message)))
        return runs, failures

    def _attacks_on(self, named: NamedModel) -> list[NamedAttack]:
        attacks = [*self.attacks[:2], _LONG_PGD, *self.attacks[2:]]
        if isinstance(named.model, Ensemble) and named.model.members_classify:
            attacks.append(self.for_ensembles)
        if self.nearest and not isinstance(named.model, Guarded):
            attack = AutoAttackOnNearest(images=self.nearest)
            attacks.append(NamedAttack("autoattack_nearest", attack, attack.changes_from(AutoAttackOnNearest())))
        return attacks

    def _binarize(self, prepared: PreparedModel, threat: Threat, worst: StoredRun) -> list[Failure]:
        if prepared.target.randomized or isinstance(prepared.target.model, Guarded) or not threat.eps:
            message = "The binarization test needs a radius above 0 and a model with neither randomness nor a detector."
            worst["notes"].append(remark(Finding("binarization", message)))
            return []
        conditions = prepared.conditions
        plan = [(Binarization(threat), conditions.images.first(min(PLANTED_IMAGES, len(conditions.images))))]
        groups, failures = run_measures([(prepared.named, conditions)], lambda _: plan, self.store, self.workers)
        for (record,) in groups:
            finding = _binarization_finding(record)
            (worst["notes"] if finding.code == "binarization" else worst["warnings"]).append(remark(finding))
        return failures


def _binarization_finding(record: Json) -> Finding:
    planted, found = record["planted"], record["found"]
    if not planted:
        return Finding("binarization", "The binarization test could plant no example: the features set none apart.")
    evidence = (
        f"cascade found {found} of the {planted} examples that the binarization test planted, and random points found "
        f"{record['found_at_random']}."
    )
    if found >= PASS_MARK * planted:
        return Finding("binarization", evidence)
    cure = "So it may miss real ones too. Give the model a differentiable `surrogate(x)` method."
    return Finding("binarization_failed", f"{evidence} {cure}")


def _wider(threat: Threat, shape: tuple[int, ...]) -> list[Threat]:
    """A radius at which any classifier should be falling, and one that reaches every image."""
    everything = NORMS[threat.norm].widest_eps(math.prod(shape))
    wide = min(max(4 * threat.eps, 0.4 * everything), (threat.eps + everything) / 2)
    return [Threat(threat.norm, eps) for eps in (wide, everything) if eps > threat.eps]
