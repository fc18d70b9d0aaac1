"""From the names of classes, in folders or a CSV, to their numbers."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

MOST_CLASSES = 100_000  # a longer number, such as a date, is a name
ONE_LABEL = (
    "Several labels for an image are not supported: rvbench scores one answer, and would count another right one as a "
    "mistake. Score one class at a time, with its logit alone as the output and 0 or 1 as the label."
)


def is_class_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 20 and int(name) < MOST_CLASSES


def number_classes(names: Iterable[str]) -> dict[str, int]:
    """Names that are all numbers are those numbers. Others count from 0 in sorted order, as in ImageFolder."""
    places = {name: place for place, name in enumerate(sorted(set(names)))}
    if not all(map(is_class_number, places)):
        return places
    return {name: int(name) for name in places}


@lru_cache(MOST_CLASSES)
def looks_of(name: str) -> str:
    """The same for names that a reader would take for one."""
    letters = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")
    return "".join(letter for letter in letters if letter.isprintable() and letter not in " _")


def numbering_of(numbers: dict[str, int]) -> dict[str, Any]:
    """The fields of a dataset whose classes are written and numbered so."""
    if all(is_class_number(name) and int(name) == number for name, number in numbers.items()):
        return {"written": numbers}
    names = {number: name for name, number in numbers.items()}
    by_number = [names.get(number, f"class {number}") for number in range(max(names) + 1)]
    if by_number != sorted(numbers):
        return {"written": numbers, "class_names": by_number}
    order = ", ".join(by_number[:3]) + (" and so on" if len(numbers) > 3 else "")
    return {
        "written": numbers,
        "class_names": by_number,
        "named_classes": len(numbers),
        "guessed": True,
        "numbering": f"The classes are numbered in the sorted order of their names: {order}.",
    }
