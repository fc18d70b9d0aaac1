"""The names of a model's outputs, as a user or the model itself gives them."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rvbench.core.errors import UserError
from rvbench.data.classes import is_class_number, looks_of
from rvbench.data.imagenet import WORDNET_ID, ids_of, readable

Classes = str | os.PathLike[str] | Sequence[str] | Mapping[Any, Any]

# Under these keys, the list may be part of a larger object, such as a model's config.json.
KEYS = ("id2label", "label_names", "class_names", "classes", "class_to_idx", "label2id", "labels", "names")


@dataclass(frozen=True)
class ClassList:
    names: dict[int, list[str]]  # all that each output is called
    source: str  # for messages
    has_numbers: bool  # rather than only an order, in which a class may be missing

    @classmethod
    def of(cls, given: Any, source: str) -> "ClassList":
        """From names in order, or from a mapping between names and numbers in either direction."""
        if isinstance(given, Mapping):
            given = next((given[key] for key in KEYS if isinstance(given.get(key), Mapping | list)), given)
        names: dict[int, list[str]] = defaultdict(list)
        for number, called in _pairs(given):
            for name in called if isinstance(called, list | tuple) and called else [called]:
                if not (is_class_number(str(number)) and isinstance(name, str | int)):
                    raise UserError(
                        f"{source} pairs {number!r:.40} with {name!r:.40}. Give the class names in the order of the "
                        'model\'s outputs, like ["cat", "dog"], or with their numbers, like {"cat": 0, "dog": 1}.'
                    )
                names[int(number)].append(str(name).strip())
        if not names:
            raise UserError(f"{source} lists no classes. Give their names in the order of the model's outputs.")
        return cls(dict(names), source, isinstance(given, Mapping))

    def __len__(self) -> int:
        return max(self.names) + 1

    def readable_names(self) -> list[str]:
        return [readable(self.names.get(number, [f"class {number}"])[-1]) for number in range(len(self))]

    def number_of(self, name: str) -> int | None:
        """The exact name counts first, then another spelling of it, then a WordNet id or one of several synonyms."""
        exact, spellings, parts = self._indexes
        wordnet = WORDNET_ID.match(name)
        part = wordnet[0] if wordnet else looks_of(name)
        numbers = sorted(exact.get(name) or spellings.get(looks_of(name)) or parts.get(part) or ())
        if len(numbers) > 1:
            raise UserError(
                f"In {self.source}, {name!r} is both class {numbers[0]} and class {numbers[1]}. Give --classes FILE "
                "with a name of its own for each."
            )
        return numbers[0] if numbers else None

    @cached_property
    def _indexes(self) -> list[dict[str, set[int]]]:
        indexes: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(3)]
        exact, spellings, parts = indexes
        for number, names in self.names.items():
            for name in names:
                exact[name].add(number)
                spellings[looks_of(name)].add(number)
                for part in [*WORDNET_ID.findall(name), *WORDNET_ID.sub("", name).split(",")]:
                    parts[looks_of(part)].add(number)
        for number, wordnet_id in ids_of(self.readable_names()).items():
            parts.setdefault(wordnet_id, {number})
        return indexes


def read_classes(given: Classes) -> ClassList:
    """From a text file with one name a line, from a JSON file, or from what such a file would hold."""
    if not isinstance(given, str | os.PathLike):
        return ClassList.of(given, "--classes")
    file = Path(given).expanduser()
    try:
        text = file.read_text(encoding="utf-8-sig")
        is_json = file.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
        content = (
            json.loads(text, parse_float=_whole) if is_json else [line for line in text.splitlines() if line.strip()]
        )
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. --classes takes a file of class names.") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{file} is not valid JSON: {error}. Correct it, or write one name a line.") from None
    return ClassList.of(content, str(file))


def _whole(text: str) -> int | float:
    """pandas writes a class number as 3.0."""
    return int(number) if (number := float(text)).is_integer() else number


def _pairs(given: Any) -> Iterable[tuple[Any, Any]]:
    """Each number with its names."""
    if isinstance(given, Mapping):
        numbers_last = all(hasattr(value, "__index__") for value in given.values()) or not any(
            is_class_number(str(key)) for key in given
        )
        return [(value, key) if numbers_last else (key, value) for key, value in given.items()]
    return enumerate(given) if isinstance(given, Iterable) and not isinstance(given, str | set) else ()
