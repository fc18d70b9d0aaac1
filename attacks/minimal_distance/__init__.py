"""The nearest misclassified point of each image. It has no radius, so it is not a registered attack."""

from rvbench.attacks.minimal_distance.search import nearest_adversarial

__all__ = ["nearest_adversarial"]
