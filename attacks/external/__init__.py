"""Every adapter and patch of pyautoattack and torchattacks."""

from rvbench.attacks.external import autoattack, from_torchattacks  # noqa: F401
