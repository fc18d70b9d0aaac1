"""Whether the labels of the images can mean what the model's outputs mean."""

from rvbench.core.errors import Finding


def label_findings(named_classes: int, outputs: int) -> list[Finding]:
    """Classes that are known by name alone were numbered in sorted order, so a missing one shifts all after it."""
    if not 0 < named_classes < outputs:
        return []
    message = (
        f"The images have {named_classes} class names, but the model has {outputs} outputs. The names were numbered "
        "in sorted order, so every class after a missing one has the wrong label."
    )
    return [Finding("classes_missing", message)]
