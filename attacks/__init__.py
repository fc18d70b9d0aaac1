"""The attack registry. Importing a module registers its attacks."""

from rvbench.attacks import (  # noqa: F401
    adaptive,
    cascade,
    external,
    fgsm,
    imitation,
    ll_fgsm,
    minimum_margin,
    orthogonal_pgd,
    pgd,
    pma,
    rays,
    sigma_zero,
    window_search,
)
from rvbench.attacks.base import Attack, attacks

register_attack = attacks.register

__all__ = ["Attack", "attacks", "register_attack"]
