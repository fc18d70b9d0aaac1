"""A gradient that worked in the inspection and fails later must never count as zero."""

import pytest
import torch
from masking import Wrapped

import rvbench
from helpers import linear_problem
from rvbench.defenses import defenses
from rvbench.defenses.training.stage import Batch

MODEL, X, Y = linear_problem(2, n=100)
NO_MEMORY = "GET was unable to find an engine to execute this computation", "CUDNN_STATUS_DEVICE_ALLOCATION_FAILED"


def failing_above(images, message):
    def fail(gradient):
        if len(gradient) > images:
            raise RuntimeError(message)

    def forward(model, x):
        logits = model(x)
        if logits.requires_grad:
            logits.register_hook(fail)
        return logits

    return Wrapped(MODEL, forward)


@pytest.mark.parametrize("message", NO_MEMORY)
@pytest.mark.parametrize("attack", ["fgsm", "pgd", "cascade", "minimum_margin"])
def test_a_lack_of_memory_shrinks_the_batch(attack, message):
    result = rvbench.evaluate(failing_above(40, message), (X, Y), attack, 0.02)
    assert torch.equal(result.robust, MODEL.exactly_robust(X, Y, 0.02))


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "ll_fgsm", "cascade", "pf_a3", "orthogonal_pgd", "apgd_ce"])
def test_any_other_error_is_raised(attack):
    with pytest.raises(RuntimeError, match="unheard of"):
        rvbench.evaluate(failing_above(40, "unheard of"), (X, Y), attack, 0.02)


@pytest.mark.parametrize("name", ["fat", "pgd_at", "trades"])
def test_training_raises_it_too(name):
    with pytest.raises(RuntimeError, match="unheard of"):
        defenses[name].create("quick").loss(failing_above(0, "unheard of"), Batch(X, Y, 0, 0, 1, 0.5, 0.1))
