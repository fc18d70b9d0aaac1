"""Ways to make the library's attacks faster that leave their search as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rvbench.core.threat import per_image


class NumpySorting(TorchFunctionMode):
    """FAB sorts every pixel at every step, which numpy does several times as fast as torch on a CPU."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (torch.sort, torch.argsort) and kwargs == {"dim": 1} and len(args) == 1:
            values = args[0]
            if values.is_cpu and values.dtype == torch.float32 and not values.requires_grad:
                order = torch.from_numpy(values.numpy().argsort(1))
                return order if func is torch.argsort else torch.return_types.sort((values.gather(1, order), order))
        return func(*args, **(kwargs or {}))


def square_without_repeats(square: Any, x: Tensor, y: Tensor) -> Tensor:
    """The same search, without asking the model about a proposal that changes nothing: half of them, in greyscale.

    Square is given row numbers for labels, which tells us the image behind each query of its shrinking batch.
    """
    score = square.margin_and_loss
    best, best_margin = torch.full_like(x, torch.nan), x.new_full((len(x),), torch.inf)

    def score_what_changed(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        margins, changed = best_margin[rows], (points != best[rows]).flatten(1).any(1).nonzero().flatten()
        if len(changed):
            margins[changed] = score(points[changed], y[rows[changed]])[0]
            accepted = (margins < best_margin[rows]).nonzero().flatten()
            best[rows[accepted]], best_margin[rows[accepted]] = points[accepted], margins[accepted]
        return margins, margins.clone()

    square.margin_and_loss = score_what_changed
    square.init_hyperparam(x)
    torch.manual_seed(square.seed)
    found = square.attack_single_run(x, torch.arange(len(x), device=x.device))[1]
    return torch.where(per_image(best_margin <= 0), found, x)
