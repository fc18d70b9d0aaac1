"""Adaptive AutoAttack: a search for the attack that suits a defense."""

from rvbench.attacks.adaptive.a3 import attack  # noqa: F401
