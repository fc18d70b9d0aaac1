"""Defenses made of several networks."""

from rvbench.defenses.ensembles import acn, adp, dverge, ecoc, empir, trs, vanilla  # noqa: F401
