"""The defense registry. Importing a module registers its defenses."""

from rvbench.defenses import adversarial, detectors, ensembles, gaussian, standard  # noqa: F401
from rvbench.defenses.base import Defense, LossDefense, defenses
from rvbench.defenses.mae import mae_ens  # noqa: F401

register_defense = defenses.register

__all__ = ["Defense", "LossDefense", "defenses", "register_defense"]
