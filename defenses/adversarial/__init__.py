"""Adversarial training of a single network."""

from rvbench.defenses.adversarial import pgd_at  # noqa: F401
