"""Where runs start."""

import random

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.attacks.cascade.arms import Arms
from rvbench.attacks.cascade.schedule import Start


def start_points(table: Arms, start: Start, arms: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """The points, and the arms that run from them. A borrowed perturbation may suit another class better."""
    problem, images = table.problem, arms // table.width
    x, norm = problem.x[images], problem.norm
    if start == "borrowed":
        return _borrowed(table, images)
    if start in ("known", "best"):
        return (problem.known if start == "known" else problem.points)[images], arms
    # Unlike noise in each pixel, a corner that is even within large blocks moves a network's features far.
    is_noise = start == "noise" or norm.is_sparse
    fresh = norm.random_point(x, radii) if is_noise else norm.corner(x, _block_noise(x, x.shape[1]), radii)
    if start != "near_best":
        return fresh, arms
    return norm.projection(x, radii, False)(fresh.where(_block_noise(x, 1) > 0.5, problem.points[images])), arms


def _block_noise(x: Tensor, channels: int) -> Tensor:
    blocks = random.randint(3, 8)
    return functional.interpolate(x.new_empty(len(x), channels, blocks, blocks).normal_(), size=x.shape[2:])


@torch.no_grad()
def _borrowed(table: Arms, images: Tensor) -> tuple[Tensor, Tensor]:
    """Some models have weak spots that many images share, and that few runs find. One pass tells if one fits.

    The most harmed images lend first, and then those whose perturbations have been chosen most often.
    """
    problem, schedule = table.problem, table.schedule
    ranks = ((table.clean - table.best) * (table.steps > 0)).nan_to_num(0.0).amin(1).argsort().argsort()
    odds = (table.borrowed + (1 + ranks / schedule.lenders) ** -2) / (table.offered + schedule.offers / 2)
    takers = images.repeat_interleave(schedule.offers)
    lenders = torch.searchsorted(odds.cumsum(0), odds.sum() * odds.new_empty(len(takers)).uniform_()).clamp(
        max=len(odds) - 1
    )
    x = problem.x[takers]
    offers = problem.norm.projection(x, problem.radii[takers], False)(x + problem.points[lenders] - problem.x[lenders])
    parts = problem.target.batches(len(takers))
    leads = torch.cat([table.leads(table.view.forward(offers[part], 1), takers[part]) for part in parts])
    best = (
        leads.nan_to_num(-torch.inf)
        .masked_fill((lenders == takers)[:, None], -torch.inf)
        .view(len(images), -1)
        .argmax(1)
    )
    rows = torch.arange(len(images), device=images.device) * schedule.offers + best // table.width
    for counts, counted in ((table.offered, lenders), (table.borrowed, lenders[rows])):
        counts.mul_(schedule.move_memory**0.5).index_add_(0, counted, counts.new_ones(len(counted)))
    return offers[rows], images * table.width + best % table.width
