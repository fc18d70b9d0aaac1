"""Adversarial training of a single network."""

from rvbench.defenses.adversarial import eat, fat, las_awp, pgd_at, sub_at, trades  # noqa: F401
