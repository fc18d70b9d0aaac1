"""What a search tells the user: how it settled, and any reason to doubt its figure."""

from rvbench.attacks.cascade.search import Search

_SURROGATE = "give the model a differentiable `surrogate(x)` method"
_SHOWN = 5  # points of the curve


def remark_on(search: Search, *, has_settled: bool) -> None:
    problem, target, (first, *_), last = search.problem, search.problem.target, search.history, search.history[-1]
    drops = [first] + [
        now for before, now in zip(search.history, search.history[1:], strict=False) if now.left < before.left
    ]
    shown = drops[:-1][:: -(-len(drops) // (_SHOWN - 1))] + drops[-1:]
    curve = ", ".join(f"{entry.left:,} after {entry.passes:,}" for entry in shown)
    ending = (
        f" None fell in the last {last.passes - drops[-1].passes:,}." if last.left and last is not drops[-1] else ""
    )
    target.note("settling", f"Images {'undecided' if target.randomized else 'left'}, by passes: {curve}.{ending}")
    if not last.left:
        return
    if not has_settled:
        target.warn("unsettled", "Images were still falling when the budget ended. Use --set effort=thorough.")
    if search.estimates:
        target.warn(
            "weak_search",
            "No useful gradient was found, and a search on scores alone can miss examples, so this figure may be too "
            f"high. Remove what hides the gradient, or {_SURROGATE}.",
        )
    if (search.table.best <= search.table.clean).all(1)[problem.left()].sum() > last.left / 2:
        target.warn(
            "flat_scores",
            "Nothing that was tried moved the scores of most images, so this figure is only a loose upper bound. "
            f"Return real logits, or {_SURROGATE}.",
        )
