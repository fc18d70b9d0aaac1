"""Defenses made of several networks."""

from rvbench.defenses.ensembles import acn, vanilla  # noqa: F401
