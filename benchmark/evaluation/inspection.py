"""What a few passes reveal about a model, before any attack starts."""

import pickle
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rvbench.attacks.losses import cross_entropy
from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import Finding, UserError
from rvbench.core.model import Guarded, are_alike, are_same_answers, trainable
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.data.images import Images, describe_shape
from rvbench.evaluation.adaptation import refuse_adaptation
from rvbench.evaluation.outputs import unambiguous_scores
from rvbench.evaluation.shards import CLEAN_SLICE
from rvbench.models.normalization import watching_for_raw_pixels
from rvbench.models.state import restored
from rvbench.models.tracebacks import describe_error
from rvbench.records.statistics import accuracy_interval

PROBE_IMAGES = 32
MISMATCH = 0.05  # how far a recorded accuracy may lie outside the interval of the measured one
CURE = "Check the weights, the normalisation (--mean, --std), the order of the classes (--classes) and of the channels."


def inspect_model(
    model: nn.Module, images: Images, device: torch.device, batch_size: int
) -> tuple[Target, list[Finding]]:
    """The model as a target, with its traits filled in, and what is suspect about it."""
    x, y = (tensor.to(device) for tensor in images.first(min(PROBE_IMAGES, batch_size, len(images)))[:])
    # Always a copy: an operation in place may leave these images as they are, and still change an attack's points.
    target = Target(model, batch_size=batch_size, writes_input=True)
    with watching_for_raw_pixels(model) as findings:
        target.masked = bool(_require_a_pass(target, x).isneginf().any())
    target.ledger = Ledger()
    refuse_adaptation(target, x)
    with torch.no_grad():
        with seeded("neighbours"):
            scores = unambiguous_scores(target, x, y, int(images.labels.max()) + 1)
        if _depends_on_batch(target, x, scores):
            target.company = images[next(target.batches(min(len(images), CLEAN_SLICE)))][0]
        _require_single_images(target, x)
        declared = getattr(model, "randomized", False) is True
        target.randomized = declared or _varies(target, x, scores)
        target.sigmoid = is_sigmoid(target, x, scores)
    target.num_classes = scores.shape[1]
    target.probabilities = target.sigmoid or _are_probabilities(scores, target.dtype)
    _require_labels_in_range(images.labels, target.num_classes)

    if target.randomized and not declared:
        message = (
            "The same image gives different outputs in evaluation mode. Attacks average over draws, and accuracy is "
            "the mean over fresh ones. If that is intended, set `randomized = True` on the model; if not, look for "
            "dropout or noise that ignores self.training."
        )
        findings.append(Finding("randomized", message))
    if target.sigmoid:
        message = (
            "The single output stays in [0, 1], so it is taken for the probability of class 1, which wins above 0.5. "
            "Attacks get its logarithm, which underflows on confident predictions. Remove the final sigmoid."
        )
        findings.append(Finding("probabilities", message))
    elif target.probabilities:
        message = (
            "Every output is in [0, 1] and each row sums to 1: the model returns probabilities. Attacks get their "
            "logarithms, which underflow on confident predictions. Remove the final softmax."
        )
        findings.append(Finding("probabilities", message))
    if target.company is not None:
        message = (
            "An image's output depends on the other images in its batch, as under batch statistics. The figure holds "
            f"for batches of {len(target.company)} that are attacked as a whole; give the --batch-size that the model "
            "is used with. If that is not intended, look for a wrong dim, or a layer that ignores self.training."
        )
        findings.append(Finding("batch_dependent", message))
    answers = (scores[:, 1] > 0.5).long() if target.sigmoid else scores.argmax(1)
    findings += one_answer(answers, y)
    findings += _gradient_findings(target, x, y)
    return replace(target, ledger=Ledger()), findings


def one_answer(answers: Tensor, y: Tensor) -> list[Finding]:
    """Where one class is far the commonest, such a model is well above chance."""
    if (answers != (answer := int(answers[0]))).any() or (y != answer).sum() < 4:
        return []
    return [Finding("near_chance", f"The model answers class {answer} for all {len(y)} images tried. {CURE}")]


def accuracy_findings(accuracy: float, n: int, classes: int, recorded: float | None) -> list[Finding]:
    """Signs that the model is not being fed what it was trained on."""
    low, high = accuracy_interval(accuracy, n)
    skill = (accuracy - 1 / classes) / (1 - 1 / classes)
    could_be_guessing = low <= 1 / classes and skill <= 0.3  # few images let a guesser score higher
    if n >= 10 and (could_be_guessing or (skill <= 0.1 and accuracy <= 3 / classes)):
        message = f"Clean accuracy is {accuracy:.1%} (n = {n}), and chance is {1 / classes:.1%}. {CURE}"
        return [Finding("near_chance", message)]
    if recorded is not None and not low - MISMATCH <= recorded <= high + MISMATCH:
        message = f"Clean accuracy is {accuracy:.1%} (n = {n}), but the checkpoint records {recorded:.1%}. {CURE}"
        return [Finding("accuracy_mismatch", message)]
    return []


def reject_class_notes(target: Target, labels: Tensor) -> list[Finding]:
    """A last output that is no image's label, although there are enough images for every other."""
    last = target.num_classes - 1
    has_all_others = labels.unique().tolist() == list(range(last)) and len(labels) >= 10 * last
    if last < 2 or not has_all_others or isinstance(target.model, Guarded):
        return []
    message = (
        f"No image has the label {last}, so the model's last output always counts as a wrong answer. If it means "
        '"refused", wrap the model in rvbench.RejectClass.'
    )
    return [Finding("unlabelled_output", message)]


def _require_a_pass(target: Target, x: Tensor) -> Tensor:
    try:
        with restored(target.model), trainable(target.model), torch.no_grad():
            return target.guarded(x)[0]
    except Exception as error:  # a user's model can raise anything
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cure = (
            f"It got them as (N, C, H, W) = {tuple(x.shape)}, whatever axes the source has. If it takes other axes, "
            "rearrange them at the start of forward. Otherwise check the channel count and size that it was trained on."
        )
        if "device" in str(error):
            cure = f"Keep every tensor that it uses on {x.device}, as a buffer of a module or with .to(x.device)."
        if x.device != torch.device("cpu"):  # a missing kernel is worded in too many ways to tell
            cure += f" If it cannot run on {x.device}, use --device cpu."
        raise UserError(
            f"The model fails on these images, which have {describe_shape(x.shape[1:])}: {describe_error(error)}. "
            + cure
        ) from error


def _require_single_images(target: Target, x: Tensor) -> None:
    """Attacks drop the images that they have broken, and so come to a batch of one."""
    try:
        target(x[:1])
    except Exception as error:  # a user's model can raise anything
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(
            f"The model fails on a batch of one image: {describe_error(error)}. Look for squeeze() without a "
            "dimension, or a fixed batch size."
        ) from error


def _varies(target: Target, x: Tensor, scores: Tensor) -> bool:
    """`scores` are those of an earlier pass, in which no company filled the batch."""
    states, rounding = _random_states(x.device), 1e-5  # some GPU kernels sum in no fixed order
    first = target.guarded(x)
    if target.company is None and not are_alike(scores, first[0], rounding):
        return True
    # A model may repeat itself for a while, as with a coin tossed once a batch. A single image shows that too.
    has_drawn = states != _random_states(x.device)
    if not has_drawn and not isinstance(target.model, Guarded):
        first = target.guarded(x := x[:1])
    return not all(are_same_answers(first, target.guarded(x), rounding) for _ in range(40 if has_drawn else 3))


def _random_states(device: torch.device) -> bytes:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    tensors = [state.numpy() for state in (torch.get_rng_state(), *on_gpu)]
    return pickle.dumps([tensors, np.random.get_state(), random.getstate()])


def _depends_on_batch(target: Target, x: Tensor, usual: Tensor) -> bool:
    """An image keeps its place, its random numbers and the batch size, and only its neighbours change.

    Other test images have much the same statistics as each other, so the new neighbours are copies of the image.
    `usual` are the scores of `x` under the same seed.
    """

    def scores(batch: Tensor) -> Tensor:
        with seeded("neighbours"):
            return target(batch)

    rows = list(range(min(4, -(-len(x) // 4))))
    alone = torch.cat([torch.stack([scores(x[[row] * len(x)])[row] for row in rows]), usual[len(rows) :]])
    # A model with a generator of its own differs from itself, whatever the neighbours are.
    return not are_alike(usual, alone, 0.02) and all(are_alike(usual, scores(x), 1e-3) for _ in range(8))


def _are_probabilities(scores: Tensor, dtype: torch.dtype) -> bool:
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() <= tolerance).all())


def is_sigmoid(target: Target, x: Tensor, scores: Tensor) -> bool:
    """A single logit may happen to lie in [0, 1] on these images, but hardly on inputs far outside their range."""
    if scores.shape[1] != 2 or scores[:, 0].any() or scores.min() < 0 or scores.max() > 1:
        return False
    for points in (1 - x, 100 * (x - x.mean()), 100 * (x.mean() - x)):
        with suppress(Exception):  # a model may insist on pixels in [0, 1]
            extreme = replace(target, ledger=Ledger())(points)
            if (extreme < 0).any() or (extreme > 1).any():
                return False
    return True


def _require_labels_in_range(labels: Tensor, classes: int) -> None:
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes:
        hint = (
            " If label 1 stands for the model's first output, 2 for its second and so on, subtract 1."
            if low >= 1 and high == classes
            else ""
        )
        raise UserError(
            f"Labels run from {low} to {high}, but the model has {classes} classes, so they must be between 0 and "
            f"{classes - 1}.{hint} For class folders or a CSV, --classes FILE can list the labels as they are written, "
            "in the order of the outputs."
        )


def _gradient_findings(target: Target, x: Tensor, y: Tensor) -> list[Finding]:
    points = x.clone().requires_grad_()
    cure = (
        "Plain gradient attacks overrate such a model. `cascade` tries to work around it, and warns where it cannot; "
        "the cure is then a differentiable `surrogate(x)` method."
    )
    try:
        with torch.enable_grad():
            loss = cross_entropy(target(points), y).sum()
            gradient = torch.autograd.grad(loss, points, allow_unused=True)[0] if loss.requires_grad else None
    except Exception as error:  # a user's backward can raise anything
        if is_out_of_memory(error):
            raise
        target.gradient_fails = True
        message = f"Taking a gradient fails ({describe_error(error)}). {cure}"
        return [Finding("no_gradients", message)]
    if gradient is None:
        message = f"No gradient reaches the input; look for no_grad, detach or numpy in forward. {cure}"
        return [Finding("no_gradients", message)]
    non_finite = int((~gradient.isfinite()).flatten(1).any(1).sum())
    zero = int((gradient == 0).flatten(1).all(1).sum())
    findings = []
    if non_finite:
        message = f"The input gradient has NaN or infinite entries on {non_finite} of {len(x)} images. {cure}"
        findings.append(Finding("non_finite_gradients", message))
    if zero:
        message = (
            f"The cross-entropy's gradient is exactly 0 on {zero} of {len(x)} images; look for rounding, a saturated "
            f"softmax or very large logits. {cure}"
        )
        findings.append(Finding("zero_gradients", message))
    return findings
