"""Signs of a failed evaluation in how attacks compare (Athalye et al., 2018; Carlini et al., 2019)."""

from collections.abc import Mapping

from rvbench.core.errors import Finding
from rvbench.records.outcomes import Outcomes, worst_case
from rvbench.records.statistics import paired_difference

MASKED = "The gradients mislead: report the figure of `cascade`, not PGD's."

# An attack that should be no stronger than plain PGD, and what it means if it is.
_SHOULD_NOT_BEAT_PGD = {
    "fgsm": ("one_step_beats_many", f"One step beats many. {MASKED}"),
    "square": ("black_box_beats_white_box", f"Scores alone beat gradients. {MASKED}"),
    "window_search": ("black_box_beats_white_box", f"Scores alone beat gradients. {MASKED}"),
    "imitation": ("transfer_beats_white_box", f"Examples made on another model beat the model's own. {MASKED}"),
    "pgd_long": ("more_steps_help", "PGD has not converged. Use more steps, or `cascade`."),
}


def is_clearly_above(first: Outcomes, second: Outcomes) -> bool:
    """By more than a point, with 95% confidence on the same images."""
    return first.accuracy > second.accuracy and paired_difference(first.per_sample, second.per_sample)[1][0] > 0.01


def findings_between(attacks: Mapping[str, Outcomes]) -> list[Finding]:
    """Among attacks on one model, images and threat."""
    pgd, cascade, mora = map(attacks.get, ("pgd", "cascade", "mora"))
    findings = [
        Finding(
            code, f"{name} leaves {attacks[name].accuracy:.1%} and pgd {pgd.accuracy:.1%} (n = {len(pgd)}). {meaning}"
        )
        for name, (code, meaning) in _SHOULD_NOT_BEAT_PGD.items()
        if pgd is not None and name in attacks and is_clearly_above(pgd, attacks[name])
    ]
    if cascade is not None and mora is not None and is_clearly_above(cascade, mora):
        evidence = f"mora leaves {mora.accuracy:.1%} and cascade {cascade.accuracy:.1%} (n = {len(mora)})."
        findings.append(Finding("mora_stronger", f"{evidence} Report the worst case of both."))
    return findings


def findings_against_cascade(attacks: Mapping[str, Outcomes]) -> list[Finding]:
    """The worst case has these images already, but a figure of `cascade` on other images has not."""
    if (cascade := attacks.get("cascade")) is None:
        return []
    missed = len(cascade) * (cascade.accuracy - worst_case(attacks.values()).accuracy)
    if round(missed, 6) <= max(1, 0.01 * len(cascade)):
        return []
    names = ", ".join(name for name, each in attacks.items() if worst_case([cascade, each]).accuracy < cascade.accuracy)
    evidence = f"Other attacks broke {missed:.0f} images that cascade left (n = {len(cascade)}): {names}."
    return [Finding("cascade_beaten", f"{evidence} Report the audit's worst case, and not cascade's figure alone.")]


def findings_across_radii(radii: Mapping[float, Outcomes]) -> list[Finding]:
    """Among independent PGD runs. The largest radius reaches every image, and the one before is several times eps."""
    ladder = sorted(radii.items())
    evidence = ", ".join(f"{outcomes.accuracy:.1%} at {eps:.3g}" for eps, outcomes in ladder)
    (_, smallest), *_, (_, wide), (_, unbounded) = ladder
    signs = []
    if unbounded.accuracy > 0.1 and unbounded.per_sample.sum() >= 3:
        message = f"With no real limit on the change, PGD still leaves {unbounded.accuracy:.1%}, not about 0. {MASKED}"
        signs.append(Finding("unbounded_attack_fails", message))
    is_flat = smallest.per_sample.sum() >= 10 and wide.accuracy > 0.95 * smallest.accuracy
    if is_flat or is_clearly_above(wide, smallest):
        signs.append(Finding("accuracy_not_falling", f"A larger radius does not help PGD: {evidence}. {MASKED}"))
    return signs
