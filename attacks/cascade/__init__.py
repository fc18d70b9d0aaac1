"""rvbench's own attack; docs/cascade.md explains it."""

from rvbench.attacks.cascade import attack  # noqa: F401
