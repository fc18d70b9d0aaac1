"""One class for each norm. A new norm is a module here and an entry in `NORMS`.

These modules use only the methods of tensors and never import torch, so that reading results does not wait for it.
"""

from rvbench.core.norms.base import Norm
from rvbench.core.norms.l0 import L0
from rvbench.core.norms.l1 import L1
from rvbench.core.norms.l2 import L2
from rvbench.core.norms.linf import Linf

NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2(), "l1": L1(), "l0": L0()}
