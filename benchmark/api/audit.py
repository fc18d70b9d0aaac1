from rvbench.api.keywords import public
from rvbench.api.measuring import measured
from rvbench.api.outputs import picture_path
from rvbench.catalogue.methods import named_attack
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import subjects_of
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.defaults import AUDIT_IMAGES
from rvbench.evaluation.measures.audit import Audit
from rvbench.models.robustbench_zoo import with_published_figures
from rvbench.options import Options
from rvbench.records.certificates import with_certificates
from rvbench.records.schema import RunRecord

_ATTACKS = ("fgsm", "pgd", "window_search", "imitation", "cascade", "mora")


@public("defense", "eps")
def audit(options: Options) -> list[RunRecord]:
    """Whether a figure can be believed. Records are as for `run`, and each `worst_case` has all findings."""
    setup = Setup(**options)
    if NORMS[norm := setup.threats[0].norm].is_sparse:
        raise UserError(f"The audit works in linf and l2, not in {norm}. Audit the model in one of those.")
    picture, subjects = picture_path(setup), subjects_of(setup, AUDIT_IMAGES)
    *attacks, mora = (named_attack(name, setup.profile) for name in _ATTACKS)
    audits = [Audit(each, threat, attacks, mora, options["nearest"]) for each in subjects for threat in setup.threats]
    records = measured(
        setup,
        subjects,
        audits,
        lambda: with_certificates([run for each in audits for run in each.records], setup.store),
    )
    if picture:
        from rvbench.reports.plots import plot_run_bars

        plot_run_bars(records, picture)
    return with_published_figures(records, [each.model.named for each in subjects])
