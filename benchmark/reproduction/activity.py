"""Signs that a paper's method had something to act on, from its trained weights and their history."""

import statistics
from typing import Any

import torch

from rvbench.core.fingerprint import tensor_digest
from rvbench.core.seeds import seeded
from rvbench.defenses.ensembles.acn import ACN
from rvbench.defenses.mae.evidence import evidence
from rvbench.defenses.mae.model import ProbedEnsemble
from rvbench.defenses.recipes import Trained
from rvbench.defenses.training.data import hold_out
from rvbench.defenses.training.stage import Batch
from rvbench.models.named import tensors_of
from rvbench.papers.cells import CellSpec
from rvbench.records.schema import Json
from rvbench.reproduction.paper_run import PaperRun

BATCHES = 10  # of training images, for ACN's gradients


def activity(paper_run: PaperRun, job: CellSpec) -> Json:
    """The hashes tie the figures to the runs and the transfers of the same weights."""
    trained = paper_run.trained(job)
    with seeded("activity"):
        signs = (_of_acn if isinstance(trained.defense, ACN) else _of_masked_ensemble)(paper_run, job, trained)
    members = [tensor_digest(tensors_of(member)) for member in getattr(trained.model, "members", ())]
    return signs | {"weights_sha256": tensor_digest(tensors_of(trained.model)), "member_weights_sha256": members}


@torch.no_grad()
def _of_masked_ensemble(paper_run: PaperRun, job: CellSpec, trained: Any) -> Json:
    defense, conditions = trained.defense, paper_run.conditions(job)
    model, images = trained.model.to(conditions.device), conditions.images
    classifier = ProbedEnsemble(model).eval() if model.probe else model
    parts = []
    for rows in images.slices(256):
        x, y = (tensor.to(conditions.device) for tensor in images[rows])
        parts.append(evidence(model, classifier, defense.pretraining_pairs(model, x, y), y, defense.threat))
    means = {name: torch.cat([part[name] for part in parts]).float().mean().item() for name in parts[0]}
    return means | {"fooling": means["noisy_accuracy"] - means["adversarial_accuracy"], "n": len(images)}


def _of_acn(paper_run: PaperRun, job: CellSpec, trained: Trained) -> Json:
    defense = trained.defense
    assert isinstance(defense, ACN)
    training, _ = hold_out(paper_run.recipe(job).training_images(), defense.validation_size)
    rows = torch.arange(min(defense.train_size or len(training), len(training), BATCHES * defense.batch_size))
    parts = rows.split(defense.batch_size)[: max(1, len(rows) // defense.batch_size)]
    measured = [defense.gradient_norms(trained.model, Batch(*training[part], 0, 0, 1, 1.0, 0.0)) for part in parts]
    loss, of_classification, of_diversity = torch.stack(measured).mean(0).tolist()
    signs = {"classification_loss": loss, "gradient_ratio": of_diversity / max(of_classification, 1e-12)}
    return signs | _logged_losses(trained.description["history"], defense.keep_best)


def _logged_losses(history: list[Json], keep_best: bool) -> Json:
    """Nothing for weights from before each loss was logged. Tenths of training smooth the noise of single epochs."""
    if not all("contrastive_loss" in entry for entry in history):
        return {}
    curves = {name: [entry[name] for entry in history] for name in ("epoch", "classification_loss", "contrastive_loss")}
    candidates = [entry for entry in history if keep_best and "validation" in entry]
    kept = max(reversed(candidates), key=lambda entry: entry["validation"], default=history[-1])["epoch"]
    # What happened after the epoch that was kept says nothing about these weights.
    until_kept = [entry for entry in history if entry["epoch"] <= kept]
    tenths = [part.mean().item() for part in torch.tensor([each["contrastive_loss"] for each in until_kept]).chunk(10)]
    signs = {"contrastive_rise": tenths[-1] - min(tenths), "kept_epoch": kept, "curves": curves}
    # The kept weights can lie inside a spike of L_c, so the ratio during training replaces theirs where it was logged.
    ratios = [entry["gradient_ratio"] for entry in until_kept if "gradient_ratio" in entry]
    return signs | ({"gradient_ratio": statistics.median(ratios)} if len(ratios) == len(until_kept) else {})
