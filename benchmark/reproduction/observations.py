"""The data of figures and tables that needs no attack of its own. It is stored, so that drawing needs no model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rvbench.catalogue.methods import named_defense
from rvbench.core.seeds import seeded
from rvbench.defenses.mae.guide import guided_grad_cam
from rvbench.defenses.mae.model import indicator, visible_patches
from rvbench.defenses.networks.vit import Attention, Patches
from rvbench.defenses.training.data import hold_out
from rvbench.evaluation.measures.attack import Cell
from rvbench.evaluation.prepared import prepare
from rvbench.papers.cells import CellSpec
from rvbench.records.schema import Json
from rvbench.reproduction.activity import activity
from rvbench.reproduction.controls import with_view
from rvbench.reproduction.paper_run import PaperRun

PICTURES = 4


def size(paper_run: PaperRun, job: CellSpec) -> Json:
    """Of the model, under "", and of each of its parts."""
    recipe = paper_run.recipe(job)
    with seeded("size"):
        model = recipe.defense.build(recipe.task)
    sizes = {}
    for name, part in [("", model), *model.named_children()]:
        sizes[name] = {"parameters": sum(weights.numel() for weights in part.parameters())}
        if layers := [module for module in part.modules() if isinstance(module, Attention)]:
            sizes[name] |= {"layers": len(layers), "width": layers[0].out.in_features, "heads": layers[0].heads}
    return sizes


def history(paper_run: PaperRun, job: CellSpec) -> Json:
    trained = paper_run.trained(job)
    validated = [entry for entry in trained.description["history"] if "validation" in entry]
    curve = {"epochs": [each["epoch"] for each in validated], "accuracy": [each["validation"] for each in validated]}
    held_out = hold_out(paper_run.recipe(job).training_images(), trained.defense.validation_size)[1]
    return curve | {"eps": trained.defense.train_eps, "n": len(held_out)}


def all_clean(paper_run: PaperRun, job: CellSpec) -> Json:
    conditions = paper_run.conditions(job)
    named = named_defense(paper_run.trained(job), paper_run.setup(job).data, paper_run.scale.profile)
    with prepare(with_view(named, job.view) if job.view else named, conditions) as prepared:
        outcomes = prepared.clean_in_one_draw()
        measured = {"n": len(outcomes), "clean_accuracy": outcomes.accuracy, "outcomes": {"clean": outcomes.to_json()}}
        return measured | {"warnings": [], "provenance": prepared.provenance(paper_run.setup(job).store)}


def noise(paper_run: PaperRun, job: CellSpec, guard: Any) -> Json:
    """The share that a detector flags of the images whose class Gaussian noise of deviation `eps` leaves alone."""
    images, flagged = paper_run.conditions(job).images, []
    for rows in images.slices(256):
        x, _ = images[rows]
        with seeded("noise", rows.start), torch.no_grad():
            logits, alarm = guard.guarded((x + job.eps * torch.randn_like(x)).clamp(0, 1))
        flagged += (alarm > 0)[logits.argmax(1) == guard(x).argmax(1)].tolist()
    return {"flagged": float(np.mean(flagged)) if flagged else None, "n": len(flagged)}


def saliency(paper_run: PaperRun, job: CellSpec) -> Json:
    model, x, eps = _masked_ensemble_and_pairs(paper_run, job)
    maps = {"grad_cam": guided_grad_cam(model.guide, x), "backpropagation": model.guide.guided_backpropagation(x)}
    scaled = {name: each / each.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12) for name, each in maps.items()}
    return {"eps": eps, "images": _pixels(x), **{name: _pixels(0.5 + each / 2) for name, each in scaled.items()}}


def reconstruction(paper_run: PaperRun, job: CellSpec) -> Json:
    model, pairs, eps = _masked_ensemble_and_pairs(paper_run, job)
    x, patches = pairs.chunk(2)[1], model.patches
    with seeded("reconstruction"):
        ratio = paper_run.recipe(job).defense.settings()["pretrain_mask_ratio"]
        visible = visible_patches(len(x), patches.count, ratio, x.device)
    tokens = model.adversarial_encoder(patches(model.normalize(x)), visible)
    predicted = joined(patches, model.decoder(model.decoder.input_sequence(tokens, visible)), x)
    seen = joined(patches, indicator(visible, patches.count)[..., None].expand(-1, -1, patches.pixels), x).bool()
    # The loss covers hidden patches only, so the visible ones are shown as they came.
    restored = torch.where(seen, x, predicted * model.normalize.std + model.normalize.mean)
    return {"eps": eps, "images": _pixels(x), "masked": _pixels(x.where(seen, 0.5)), "restored": _pixels(restored)}


def joined(patches: Patches, pieces: Tensor, like: Tensor) -> Tensor:
    """The inverse of cutting `like` into patches."""
    padded = patches.rows * patches.size, patches.columns * patches.size
    whole = functional.fold(pieces.transpose(1, 2), padded, patches.size, stride=patches.size)
    return whole[..., : like.shape[2], : like.shape[3]]


def detector_space(guard: Any, attacked: Cell) -> Json:
    """Clean images, and those of their examples that fool the classifier."""
    (x, y), points = attacked.conditions.images[:], attacked.points
    assert points is not None
    successful = points[(guard(x).argmax(1) == y) & (guard(points).argmax(1) != y)]
    vectors = guard.scorer.detector.representation(torch.cat([x, successful]), guard.scorer.guide)
    return {"clean": len(x), "points": _embedded(vectors)}


def member_space(paper_run: PaperRun, job: CellSpec) -> Json:
    """Up to 2,000 feature vectors, member by member, before and after the projector."""
    model: Any = paper_run.trained(job).model
    x, y = paper_run.conditions(job, 2000 // len(model.members)).images[:]
    features = torch.cat([member.features(x) for member in model.members])
    latents = model.projector(functional.normalize(features, dim=1))
    return {"labels": y.tolist(), "features": _embedded(features), "latents": _embedded(latents)}


def _masked_ensemble_and_pairs(paper_run: PaperRun, job: CellSpec) -> tuple[Any, Tensor, float]:
    """Clean images, followed by the examples that pre-training would make of them."""
    trained: Any = paper_run.trained(job)
    with seeded("pictures"):
        pairs = trained.defense.pretraining_pairs(trained.model, *paper_run.conditions(job, PICTURES).images[:])
    return trained.model, pairs.detach(), trained.defense.train_eps


def _pixels(images: Tensor) -> Json:
    return {"shape": list(images.shape), "hex": images.clamp(0, 1).mul(255).round().byte().numpy().tobytes().hex()}


def _embedded(vectors: Tensor) -> list[list[float]]:
    if len(vectors) < 4:
        return np.zeros((len(vectors), 2)).tolist()
    from sklearn.manifold import TSNE  # takes half a second

    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", random_state=0)
    return tsne.fit_transform(vectors.detach().numpy()).astype(float).round(2).tolist()


OF_A_DEFENSE: dict[str, Callable[[PaperRun, CellSpec], Json]] = {
    observe.__name__: observe for observe in (history, all_clean, activity, saliency, reconstruction, member_space)
}
