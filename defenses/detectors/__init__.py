"""Detectors, which reject an input instead of classifying it. Importing a module registers its detector."""

from rvbench.defenses.detectors import gat, jtla, mae_det, nic, odds  # noqa: F401
from rvbench.defenses.detectors.base import Detector, Scorer, TrainedDetector, detectors

register_detector = detectors.register

__all__ = ["Detector", "Scorer", "TrainedDetector", "detectors", "register_detector"]
