"""Choosing some images fairly from a source that lists them class by class."""

import torch
from torch import Tensor


def grouped_by_class(labels: Tensor) -> bool:
    """Whether each class comes in one run, or the class changes far less often than it would after a shuffle."""
    runs, counts = len(labels.unique_consecutive()), labels.unique(return_counts=True)[1].double()
    changes_if_shuffled = len(labels) - float(counts.square().sum()) / len(labels)
    return runs > 1 and (runs == len(counts) or runs - 1 < changes_if_shuffled / 4)


def counts_through_classes(labels: Tensor) -> bool:
    """Whether the labels nearly always change in one direction, as when several sorted lists follow each other."""
    rises, falls = int((labels.diff() > 0).sum()), int((labels.diff() < 0).sum())
    return max(rises, falls) > 10 * (min(rises, falls) + 1)


def stratified_order(labels: Tensor, seed: int) -> Tensor:
    """A seeded order of the rows in which every prefix has the classes in about their proportions."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    by_class = labels[shuffled].argsort(stable=True)
    counts = labels.unique(return_counts=True)[1]
    rank = torch.arange(len(labels)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    turn = torch.empty(len(labels), dtype=torch.float64)
    turn[by_class] = (rank.double() + 0.5) / counts.repeat_interleave(counts)
    # Classes of one size tie, and then follow the shuffle, so a few images do not all come from the first classes.
    order = shuffled[turn.argsort(stable=True)]
    # However lopsided the classes are, the second image is of another.
    other = int((labels[order] != labels[order[:1]]).byte().argmax())
    return order if other <= 1 else torch.cat([order[:1], order[other : other + 1], order[1:other], order[other + 1 :]])
