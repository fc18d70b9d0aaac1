"""The attack registry. Importing a module registers its attacks."""

from rvbench.attacks import adaptive, fgsm, ll_fgsm, pgd  # noqa: F401
from rvbench.attacks.base import Attack, attacks

register_attack = attacks.register

__all__ = ["Attack", "attacks", "register_attack"]
