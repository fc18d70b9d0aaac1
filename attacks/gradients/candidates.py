"""Which views a model offers. An ordinary model has only itself."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rvbench.attacks.gradients.choices import Choices
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.gradients.goals import Outputs
from rvbench.attacks.gradients.inside import by_image, inner_network, is_affine_in, training_copy
from rvbench.attacks.gradients.repair import Repair
from rvbench.attacks.gradients.routes import route_view
from rvbench.attacks.gradients.safe_backward import Unfrozen
from rvbench.attacks.gradients.views import Kind, View, member_view, plain_view
from rvbench.attacks.losses import margin
from rvbench.core.devices import attempt
from rvbench.core.model import Ensemble, Guarded, are_alike
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Target

_PROBE_IMAGES = 4
_INSET = 2.0**-22  # too little to move a margin, yet it survives scaling and shifting in float32


def candidate_views(target: Target, x: Tensor, y: Tensor) -> list[View]:
    """The model as it is, and every other view that shows something else."""
    with true_float32(x.device):  # views are told apart by small differences
        views = _views(target, x, y)
    ties = [view for view in views if view.votes and _has_even_votes(view, x[:_PROBE_IMAGES])]
    return views + [
        replace(view, description=f"{view.description}, aiming at a tie", tie=True, rebuild=None) for view in ties
    ]


@torch.no_grad()
def _has_even_votes(view: View, x: Tensor) -> bool:
    with seeded("votes"):
        return len(view.forward(x, 1).scores) % 2 == 0


def _views(target: Target, x: Tensor, y: Tensor) -> list[View]:
    fast, y = fast_copy(target, x, safe_backward=False), y[:_PROBE_IMAGES]
    probe = _with_edge_pixels(x[:_PROBE_IMAGES])
    model, plain = fast.model, plain_view(fast, surrogate=True)
    non_finite, gradient = target.ledger.non_finite, _gradient(plain, probe, y)
    if target.ledger.non_finite:  # the probe lies outside the radius, where a model need not be finite
        target.ledger.non_finite, probe = non_finite, x[:_PROBE_IMAGES]
        gradient = _gradient(plain, probe, y)
    dies_at_edges = gradient is not None and _dies_at_edges(plain, probe, y, gradient)
    if dies_at_edges:
        target.note("inset", "The gradient dies on black or white pixels, so it was taken just inside [0, 1].")
        gradient = _gradient(_inset(plain), probe, y)
    adjust = _inset if dies_at_edges else lambda view: view

    views = [adjust(plain)]
    if not isinstance(model, Guarded) and (surrogate := getattr(model, "surrogate", None)):
        views.append(adjust(_surrogate_view(fast, surrogate, "the model's surrogate")))
    if isinstance(model, Ensemble) and model.members_classify and not target.randomized:
        members = adjust(member_view(fast))
        if _every_member_has_gradient(members, probe):
            outputs = _outputs(members, probe)
            # An ensemble's own forward may do more than combine its members.
            if are_alike(_outputs(plain, probe).logits[0], outputs.logits[0], 1e-3):
                is_mean = torch.allclose(outputs.logits[0], outputs.scores.mean(0), rtol=1e-4, atol=1e-4)
                return views if is_mean else [*views, members]
    views += _repaired_views(fast, views[0], probe, y, gradient)
    if isinstance(model, Guarded):
        return [*views, replace(views[-1], kind="orthogonal", description="the classifier and its detector in turn")]
    views += _choice_views(fast, views[0], probe, y)

    others = []
    if gradient is None:
        unfrozen = plain_view(replace(fast, model=Unfrozen(model)))
        others.append(
            replace(unfrozen, kind="repaired", description="a backward pass with the weights unfrozen", rebuild=None)
        )
    if twin := attempt(partial(training_copy, fast, probe)):
        others.append(_surrogate_view(fast, twin.model, "the gradients of the model's training mode"))
    if network := attempt(partial(inner_network, fast, probe)):
        others.append(_inner_view(fast, network))
    return views + _with_new_gradients([adjust(view) for view in others], views, probe, y)


def _choice_views(target: Target, plain: View, probe: Tensor, y: Tensor) -> list[View]:
    def forward(points: Tensor, draws: int) -> Outputs:
        with Choices(len(points)) as choices:
            outputs = plain.forward(points, draws)
        outputs = choices.with_branches(outputs)
        if outputs.barred is not None:
            target.count_backward(outputs.scores, len(points))
        return outputs

    @torch.enable_grad()
    def trial() -> list[View]:
        points = probe.clone().requires_grad_()
        with Choices(len(points)) as choices:
            outputs = plain.forward(points, 1)
        branches = choices.with_branches(outputs)
        # A final decision has only constant branches.
        followed = len(branches.scores) if branches.barred is not None and branches.scores.requires_grad else 0
        if choices.deciding and outputs.scores.requires_grad and not target.randomized:
            for alone in (False, True) if choices.deciding >= len(points) else (False,):
                if routes := attempt(partial(route_view, plain, target.ledger, points, followed, alone=alone)):
                    return [_tracked(routes)]
        if followed:
            return [_tracked(View(forward, "branches", "every branch of the model's choices", error=plain.error))]
        view = _tracked(View(forward, "choices", "the expected result of the model's choices", error=plain.error))
        return _with_new_gradients([view], [plain], probe, y) if choices.count else []

    # Branches would change the statistics of a batch.
    return (attempt(trial) or []) if target.company is None else []


def _tracked(view: View) -> View:
    """Without a gradient, nothing would tell which comparisons depend on the image."""

    def forward(points: Tensor, draws: int) -> Outputs:
        with torch.enable_grad():
            outputs = view.forward(points if points.requires_grad else points.clone().requires_grad_(), draws)
        return outputs if points.requires_grad else Outputs(*tree_map_only(Tensor, Tensor.detach, tuple(outputs)))

    return replace(view, forward=forward)


def _with_edge_pixels(x: Tensor) -> Tensor:
    """Images that are a little noisy, so that a purifier acts, and that have some black and some white pixels."""
    with seeded("probe"):
        noisy, lots = (x + 0.01 * torch.randn_like(x)).clamp(0, 1), torch.rand_like(x)
    return torch.where(lots < 0.03, noisy.round(), noisy)


def _inset(view: View) -> View:
    """The view at points moved just inside [0, 1]. On the bound itself, a clamp or a ReLU passes no gradient."""

    def forward(points: Tensor, draws: int) -> Outputs:
        if points.requires_grad:
            points = points + (points.clamp(_INSET, 1 - _INSET) - points).detach()
        return view.forward(points, draws)

    return replace(view, forward=forward, rebuild=None)


def _dies_at_edges(view: View, probe: Tensor, y: Tensor, gradient: Tensor) -> bool:
    inside = _gradient(_inset(view), probe, y)
    if inside is None:
        return False
    on_edge, change = (probe == 0) | (probe == 1), (inside - gradient).abs()
    edge, rest = ((change * part).sum((1, 2, 3)) / (inside.abs() * part).sum((1, 2, 3)) for part in (on_edge, ~on_edge))
    # If the other pixels' gradient changes too, the move has crossed a step, as of a cast to uint8.
    return bool(((edge > 0.05) & (rest < 0.2 * edge)).float().mean() >= 0.5)


def _surrogate_view(target: Target, surrogate: Callable[[Tensor], Tensor], description: str) -> View:
    def forward(points: Tensor, draws: int) -> Outputs:
        scores = target.through(surrogate, points)[None]
        with torch.no_grad():
            return Outputs(scores, target.draws(points, draws))

    return View(forward, "surrogate", description)


def _inner_view(target: Target, network: Callable[[Tensor], Tensor]) -> View:
    """The real model sees only the end of each run, because one of its passes may cost many of the network's."""

    def forward(points: Tensor, draws: int) -> Outputs:
        scores = target.count(network(points.to(target.dtype, copy=True)), points)
        return Outputs(scores, scores.mean(0, keepdim=True))

    return View(forward, "inner_network", "the network inside the model", votes=True, error=torch.inf)


def _every_member_has_gradient(members: View, probe: Tensor) -> bool:
    def gradients() -> list[Tensor]:
        points = probe.clone().requires_grad_()
        with torch.enable_grad():
            tops = members.forward(points, 1).scores.amax(-1).sum(1)
            return [torch.autograd.grad(top, points, retain_graph=True)[0] for top in tops]

    found = attempt(gradients)
    return found is not None and all(each.any() and each.isfinite().all() for each in found)


@torch.no_grad()
def _outputs(view: View, probe: Tensor) -> Outputs:
    return view.forward(probe, 1)


def _repaired_views(target: Target, plain: View, probe: Tensor, y: Tensor, gradient: Tensor | None) -> list[View]:
    views: list[View] = []
    drop_nans = gradient is not None and not bool(gradient.isfinite().all())
    for mend in (True, False):  # a model may not run with gradients forced on
        repair = Repair(probe.clone().requires_grad_(), target.num_classes, mend=mend)
        if (scores := attempt(partial(_scores_under, repair, plain))) is None:
            continue
        if repair.repairs and not target.randomized and not are_alike(_outputs(plain, probe).logits[0], scores, 0.05):
            continue  # the model wrote to a view of a tensor that was replaced
        repairs = sorted(repair.repairs | ({"NaN gradients"} if drop_nans else set()))
        has_nans = drop_nans or bool(set(repairs) - {"a clamp"})
        repaired = partial(_repaired_view, target, plain, mend=mend and bool(repairs), drop_nans=has_nans)
        if repairs:
            view = repaired(f"gradients restored through {', '.join(repairs)}", heads=False)
            views += _with_new_gradients([view], [plain], probe, y)
        # Behind a detector, inner logits belong to its probes or noisy passes rather than to the decision.
        heads = None if isinstance(target.model, Guarded) else by_image(repair.heads, len(probe))
        if heads is not None and not any(is_affine_in(scores, each.detach()) for each in (heads[-1], heads.mean(0))):
            order = attempt(partial(_class_order, target, plain, probe))
            views.append(repaired("the logits inside the model", heads=True, order=order))
        break
    return views


@torch.no_grad()
def _class_order(target: Target, plain: View, probe: Tensor) -> Tensor | None:
    """For each class, the column of the inner logits that stands for it. Each column is made to win once."""
    answers = []
    for column in range(target.num_classes):
        with seeded("class order"), Repair(probe[:1], target.num_classes, mend=False, boost=column):
            answers.append(plain.forward(probe[:1], 1).logits.argmax())
    order = torch.stack(answers).sort()
    return order.indices if (order.values.diff() == 1).all() else None


def _repaired_view(
    target: Target,
    plain: View,
    description: str,
    *,
    heads: bool,
    mend: bool,
    drop_nans: bool,
    order: Tensor | None = None,
) -> View:
    def one_draw(points: Tensor) -> Outputs:
        with Repair(points, target.num_classes, mend=mend and points.requires_grad, drop_nans=drop_nans) as repair:
            outputs = plain.forward(points, 1)
        if (scores := by_image(repair.heads, len(points)) if heads else None) is None:
            return outputs
        scores = scores if order is None else scores[..., order]
        # Where the inner logits make the model's own decision, they also tell how close it was.
        inner = scores.detach().mean(0, keepdim=True)
        agree = inner.argmax(-1, keepdim=True) == outputs.logits.argmax(-1, keepdim=True)
        return Outputs(
            target.count_backward(scores, len(points)), torch.where(agree, inner, outputs.logits), outputs.alarm
        )

    def forward(points: Tensor, draws: int) -> Outputs:
        passes = [one_draw(points) for _ in range(draws if target.randomized else 1)]
        return Outputs(*(None if parts[0] is None else torch.cat(parts) for parts in zip(*passes, strict=True)))  # type: ignore[arg-type]

    kind: Kind = "inner_logits" if heads else "repaired"
    return View(forward, kind, description, heads and not target.randomized, plain.error)


def _scores_under(repair: Repair, view: View) -> Tensor:
    with torch.enable_grad(), repair:
        outputs = view.forward(repair.x, 1)
    return outputs.scores[0].detach()


def _gradient(view: View, probe: Tensor, y: Tensor) -> Tensor | None:
    """With any NaN left in, and on the same draw of a randomised model every time. None where there is none."""

    def gradient() -> Tensor:
        points = probe.clone().requires_grad_()
        with seeded("raw gradient"), torch.enable_grad():
            return torch.autograd.grad(margin(view.forward(points, 1).scores, y).sum(), points)[0]

    return attempt(gradient)


def _with_new_gradients(views: list[View], known: list[View], probe: Tensor, y: Tensor) -> list[View]:
    """Those of `views` that have a gradient, and another one than the known views."""
    seen = [each for view in known if views and (each := _gradient(view, probe, y)) is not None]
    found = [(view, _gradient(view, probe, y)) for view in views]
    return [view for view, new in found if new is not None and not any(_is_parallel(new, old) for old in seen)]


def _is_parallel(first: Tensor, second: Tensor) -> bool:
    first, second = (each.flatten(1).double() for each in (first, second))
    return bool((torch.cosine_similarity(first, second, eps=1e-100) > 0.9999).all())
