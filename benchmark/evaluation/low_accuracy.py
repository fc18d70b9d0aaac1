"""A user's model that is near guessing, or far below its checkpoint's accuracy, is usually loaded or fed wrongly.

`misreadings` names the usual mistakes. This refuses the rest, since only the user knows whether a model is just weak.
"""

from rvbench.core.errors import Finding, UserError
from rvbench.core.seeds import seeded
from rvbench.data.images import Images
from rvbench.evaluation.inspection import MISMATCH, accuracy_findings, inspect_model, one_answer
from rvbench.evaluation.shards import clean_outcomes
from rvbench.evaluation.trials import Trials
from rvbench.models.named import NamedModel
from rvbench.records.statistics import accuracy_interval


def require_plausible_accuracy(named: NamedModel, images: Images, outputs: int, trials: Trials) -> None:
    """Whatever --n is, more images are scored for as long as there is a doubt."""
    recorded = named.recorded_accuracy or 0
    for count in sorted({min(len(images), most) for most in (32, 128, 1000 if images.are_small else 128)}):
        x, y = images.first(count)[:]
        if (answers := trials.answers(named.model, x)) is None:
            return
        accuracy, constant = int((answers == y).sum()) / count, one_answer(answers, y)
        low, high = accuracy_interval(accuracy, count)
        if low > min(3 / outputs, 0.1 + 0.9 / outputs) and low + 2 * MISMATCH >= recorded and not constant:
            return
        if high + MISMATCH < recorded:
            break
    if not (doubts := _doubts(accuracy, count, outputs, recorded) or constant):
        return
    with seeded("inspection"):  # its errors name their cause, so they come first
        target, _ = inspect_model(named.model, images, trials.device, trials.batch_size)
    if target.randomized:  # one draw may have been unlucky for a whole batch
        outcomes = clean_outcomes(target, images.first(min(count, 128)), trials.device, seed=0)
        doubts = _doubts(outcomes.accuracy, len(outcomes), outputs, recorded)
    if doubts:
        raise UserError(
            f"{named.name} seems to be loaded or fed wrongly. {doubts[0].message} If that is its true accuracy on "
            "these images, give --allow-low-accuracy."
        )


def _doubts(accuracy: float, count: int, outputs: int, recorded: float) -> list[Finding]:
    """No mistake lifts a model above its record, which is often a robust accuracy."""
    return accuracy_findings(accuracy, count, outputs, recorded if recorded > accuracy else None)
