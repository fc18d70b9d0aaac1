"""Attacks that adapt to the defense in front of them."""

from rvbench.attacks.adaptive import a3, mora, pf_a3  # noqa: F401
