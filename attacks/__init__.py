"""The attack registry. Importing a module registers its attacks."""

from rvbench.attacks import adaptive, cascade, external, fgsm, imitation, ll_fgsm, orthogonal_pgd, pgd, window_search  # noqa: F401
from rvbench.attacks.base import Attack, attacks

register_attack = attacks.register

__all__ = ["Attack", "attacks", "register_attack"]
