"""From the names of classes, in folders or a CSV, to their numbers."""

from collections.abc import Iterable

MOST_CLASSES = 100_000  # a longer number, such as a date, is a name


def is_class_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 20 and int(name) < MOST_CLASSES


def number_classes(names: Iterable[str]) -> dict[str, int]:
    """Names that are all numbers are those numbers. Others count from 0 in sorted order, as in ImageFolder."""
    places = {name: place for place, name in enumerate(sorted(set(names)))}
    if not all(map(is_class_number, places)):
        return places
    return {name: int(name) for name in places}


def class_names_of(numbers: dict[str, int]) -> list[str]:
    return [] if all(map(is_class_number, numbers)) else list(numbers)
