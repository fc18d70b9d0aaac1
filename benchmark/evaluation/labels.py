"""Whether the labels of the images can mean what the model's outputs mean."""

from rvbench.core.errors import Finding

CLASSES_CURE = "Give --classes FILE with a name for each output of the model, one a line, in the order of the outputs."


def label_findings(named_classes: int, outputs: int) -> list[Finding]:
    """Classes that are known by name are numbered by their place, so a missing one shifts all after it."""
    if not 0 < named_classes < outputs:
        return []
    message = (
        f"There are {named_classes} class names, but the model has {outputs} outputs. The names were numbered in "
        f"their order, so every class after a missing one has the wrong label. {CLASSES_CURE}"
    )
    return [Finding("classes_missing", message)]
