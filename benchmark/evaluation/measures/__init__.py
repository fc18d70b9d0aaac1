"""What the engine measures: attacks, transfer, detection, and whatever gives one value for each image."""

from rvbench.evaluation.measures.per_image import Measure

__all__ = ["Measure"]
