"""Proofs that no point of a threat fools a ReLU network, by interval bounds and CROWN (Zhang et al., 2018)."""

from rvbench.evaluation.bounds.certificates import certified

__all__ = ["certified"]
