"""The evaluation side of the profiles. Each attack and defense holds its own side."""

DEFAULT_DATASET = "fashion-mini"
DEFAULT_ATTACK = "cascade"
DEFAULT_RESULTS = "rvbench-results"
DEFAULT_PAPER_PROFILE = "small"

# Test images where --n is not given; a smaller test set is used whole.
RUN_IMAGES = {"quick": 128, "small": 1000, "medium": 1000, "gpu": 10_000, "paper": 10_000}
TRANSFER_IMAGES = {"quick": 500, "small": 1000, "medium": 1000, "gpu": 2000, "paper": 2000}
AUDIT_IMAGES = {"quick": 128, "small": 256, "medium": 256, "gpu": 1000, "paper": 1000}

SMOOTHING_SAMPLES = {"quick": 1000, "small": 1000, "medium": 10_000, "gpu": 100_000, "paper": 100_000}


def default_profile(dataset: str) -> str:
    return "quick" if dataset == DEFAULT_DATASET else "small"
