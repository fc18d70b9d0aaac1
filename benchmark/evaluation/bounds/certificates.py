"""Which images a model provably gets right at every point of a threat."""

import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.model import eval_mode
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.evaluation.bounds.graph import Node, evaluate, unsupported
from rvbench.evaluation.bounds.prover import Prover
from rvbench.evaluation.bounds.region import require_supported_norm
from rvbench.evaluation.bounds.tracing import trace
from rvbench.evaluation.judge import require_finite_logits

COMPARED_AT_ONCE = 16  # every node's value is held in float64 for so many images
AGREEMENT = 1e-4  # between the graph and the model, as a share of the largest logit


def certified(target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Whether each image is proven robust, as booleans (B,). False means unproven, and need not mean broken.

    Behind a detector, the proof is for the classifier, and the clean image must be accepted as well.
    """
    require_supported_norm(threat)
    if target.randomized or getattr(target.model, "randomized", False) is True:
        raise unsupported("random numbers")
    if target.masked:  # every bound would be NaN, and nothing proven
        raise unsupported("logits of -inf, where a finite mask like -1e4 would do")
    if not len(x):
        return torch.zeros_like(y, dtype=torch.bool)
    device = torch.device("cpu") if x.is_mps else x.device  # MPS has no float64
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        eval_mode(target.model),
        true_float32(x.device),
        seeded("bounds"),
    ):
        graph = trace(target.model, x[0], device)
        if target.probabilities:  # a single one is judged against 0.5, where the graph would compare it with 0
            raise unsupported("probabilities as its outputs, instead of logits")
        for probe in (x[:1], torch.rand_like(x[:2]), torch.rand_like(x[:3]).round()):
            _compared_answers(target, graph, probe, device)
        if "batches_agree" not in target.memo:  # the judge may run batches of any size up to its own
            for size in {min(2**power, target.batch_size) for power in range(target.batch_size.bit_length() + 1)}:
                _compared_answers(target, graph, threat.random_point(x[torch.arange(size) % len(x)]), device)
            target.memo["batches_agree"] = True
        answers = []
        for part in x.split(min(COMPARED_AT_ONCE, target.batch_size)):
            _compared_answers(target, graph, threat.random_point(part), device)
            answers.append(_compared_answers(target, graph, part, device))
        prover, proven = Prover(graph, threat, device), torch.zeros_like(y, dtype=torch.bool)
        for index in (torch.cat(answers) == y).nonzero().flatten().tolist():
            proven[index] = prover.proves(x[index, None].to(device).double(), int(y[index]))
    return proven


def _compared_answers(target: Target, graph: list[Node], x: Tensor, device: torch.device) -> Tensor:
    """The model's classes, with -1 for a rejected image, if the graph gives the same logits as the model."""
    logits, alarm = target.guarded(x.clone())
    require_finite_logits(target, "on images in [0, 1]")
    traced = evaluate(graph, x[-COMPARED_AT_ONCE:].to(device).double())[-1]
    if not (traced - logits[-COMPARED_AT_ONCE:].to(device)).abs().max() <= AGREEMENT * traced.abs().max():
        raise UserError(
            "The model cannot be certified, because the operations that it ran on one batch do not give its logits "
            "on another. Look for state that changes between calls, a branch on the batch size, or code outside torch."
        )
    return logits.argmax(1).where(alarm <= 0, -1)
