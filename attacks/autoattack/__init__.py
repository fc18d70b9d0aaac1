"""The authors' implementation of AutoAttack under our judge."""

from rvbench.attacks.autoattack import suite  # noqa: F401
