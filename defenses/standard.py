from rvbench.defenses.base import LossDefense, defenses


@defenses.register("standard")
class Standard(LossDefense):
    """Ordinary training on clean images: the undefended reference."""

    citation = "He et al., CVPR 2016"
    replayable = True
