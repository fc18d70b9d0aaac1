from typing import Any

from rvbench.attacks import attacks
from rvbench.defenses import defenses


def get_attack(name: str) -> type[Any]:
    """The class of an attack, to derive from or to use in a loss: `get_attack("pgd")(steps=3)`."""
    return attacks[name]


def get_defense(name: str) -> type[Any]:
    """The class of a defense. A class derived from it has the same network, radius and schedule at every profile."""
    return defenses[name]
