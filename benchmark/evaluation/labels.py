"""Whether the labels of the images can mean what the model's outputs mean."""

from rvbench.core.errors import UserError

CLASSES_CURE = "Give --classes FILE with a name for each output of the model, one a line, in the order of the outputs."


def require_all_classes(named_classes: int, outputs: int) -> None:
    """Classes that are known by name are numbered by their place, so a missing one shifts all after it."""
    if 0 < named_classes < outputs:
        raise UserError(
            f"There are {named_classes} class names, but the model has {outputs} outputs, so it is unknown which "
            f"output each name belongs to. {CLASSES_CURE}"
        )
