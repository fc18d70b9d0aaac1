"""The checks of whether a model's figure at one threat can be believed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rvbench.attacks.external.autoattack_nearest import AutoAttackOnNearest
from rvbench.attacks.pgd import PGD
from rvbench.core.errors import Finding
from rvbench.core.model import Ensemble, Guarded
from rvbench.core.norms import NORMS
from rvbench.core.threat import Threat
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.engine.task import NeedFailed, Steps, Task
from rvbench.evaluation.measures.attack import Cell, NamedAttack, with_worst_case
from rvbench.evaluation.measures.binarization import Binarization
from rvbench.evaluation.measures.per_image import PerImage
from rvbench.records.audits import keep_audit
from rvbench.records.masking_checks import findings_across_radii, findings_against_cascade
from rvbench.records.schema import Json, StoredRun
from rvbench.records.summaries import attack_label, remark, robust_outcomes

PLANTED_IMAGES, PASS_MARK = 20, 0.95

_LONG_PGD = NamedAttack("pgd_long", PGD(steps=100, step_size=0.1))
_FAR_PGD = NamedAttack("pgd", PGD(steps=40, step_size=0.1))


@dataclass(eq=False)
class Audit(Task):
    subject: Subject
    threat: Threat
    attacks: Sequence[NamedAttack]  # fgsm and pgd first
    for_ensembles: NamedAttack
    nearest: int  # the survivors on which AutoAttack runs
    records: list[StoredRun] = field(default_factory=list)  # the last is the worst case, and has all the findings

    def __str__(self) -> str:
        return f"{self.subject}, audit, {self.threat}"

    def steps(self, engine: Engine) -> Steps:
        subject, threat = self.subject, self.threat
        yield [subject]
        cells = [Cell(subject, attack, threat) for attack in self._attacks()]
        # None starts from another, since a list of radii could never rise; and they are no figures of the model.
        radii = _wider(threat, subject.conditions.images.shape)
        far, planted = [Cell(subject, _FAR_PGD, wider, is_stored=False) for wider in radii], self._binarization()
        checks: list[Task] = [*cells, *far, *filter(None, [planted])]
        with suppress(NeedFailed):
            yield checks
        runs = with_worst_case(cells)
        by_attack = {run["attack"]: robust_outcomes(run) for run in runs[:-1]}
        if "pgd" not in by_attack:
            return
        worst, findings = runs[-1], findings_against_cascade(by_attack)
        if len(far) > 1 and all(cell.record for cell in far):
            ladder = {threat.eps: by_attack["pgd"]} | {cell.threat.eps: robust_outcomes(cell.record) for cell in far}
            findings += findings_across_radii(ladder)
        worst["warnings"] += map(remark, findings)
        self._add_notes(worst, planted)
        of_the_model = {finding.code for finding in subject.prepared.warnings(worst["clean_accuracy"])}
        kept = [each for each in worst["warnings"] if each["code"] not in of_the_model]
        failed = [str(check) for check in checks if check.error]
        keep_audit(engine.store, worst, kept, checks=[*map(attack_label, runs), *failed])
        if failed:
            message = f"{len(failed)} of the checks failed to run, so findings may be missing."
            worst["warnings"].append(remark(Finding("audit_incomplete", message)))
        self.records = runs

    def _attacks(self) -> list[NamedAttack]:
        attacks, model = [*self.attacks[:2], _LONG_PGD, *self.attacks[2:]], self.subject.model.named.model
        if isinstance(model, Ensemble) and model.members_classify:
            attacks.append(self.for_ensembles)
        if self.nearest and not isinstance(model, Guarded):
            attack = AutoAttackOnNearest(images=self.nearest)
            attacks.append(NamedAttack("autoattack_nearest", attack, attack.changes_from(AutoAttackOnNearest())))
        return attacks

    def _binarization(self) -> PerImage | None:
        target, images = self.subject.target, self.subject.conditions.images
        if target.randomized or isinstance(target.model, Guarded) or not self.threat.eps:
            return None
        return PerImage(self.subject, Binarization(self.threat), images.first(min(PLANTED_IMAGES, len(images))))

    def _add_notes(self, worst: StoredRun, planted: PerImage | None) -> None:
        if self.nearest and isinstance(self.subject.model.named.model, Guarded):
            message = "AutoAttack ignores the detector, so it was not run on the nearest survivors."
            worst["notes"].append(remark(Finding("autoattack_checked", message)))
        if planted is None:
            message = "The binarization test needs a radius above 0 and a model with neither randomness nor a detector."
            worst["notes"].append(remark(Finding("binarization", message)))
        elif planted.record:
            finding = _binarization_finding(planted.record)
            (worst["notes"] if finding.code == "binarization" else worst["warnings"]).append(remark(finding))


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
