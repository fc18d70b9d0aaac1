"""The 1,000 classes of ImageNet (ILSVRC 2012; Russakovsky et al., 2015), which go by their ids in WordNet."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


@cache
def imagenet_classes() -> dict[str, str]:
    """The name of each id, in the order of a model's outputs."""
    from torchvision.models import ResNet18_Weights

    ids = Path(__file__).with_name("imagenet-ids.txt").read_text(encoding="utf-8").split()
    names = dict(zip(ids, ResNet18_Weights.DEFAULT.meta["categories"], strict=True))
    return names | {"n02113186": "Cardigan Welsh corgi"}  # a tokenizer would take "Cardigan" for the garment


def ids_of(names: Sequence[str]) -> dict[int, str]:
    """The id at each place, if these are ImageNet's names in the usual order, perhaps after a background class."""
    if len(names) not in (1000, 1001):
        return {}
    usual = [name.casefold() for name in imagenet_classes().values()]
    given = [name.partition(",")[0].replace("_", " ").casefold() for name in names[-1000:]]
    # Lists differ in their wording, but none may have a class in another's place.
    others = [name for name, expected in zip(given, usual, strict=True) if not expected.startswith(name)]
    is_usual = len(others) < 500 and set(others).isdisjoint(usual)
    return dict(enumerate(imagenet_classes(), len(names) - 1000)) if is_usual else {}


def readable(name: str) -> str:
    """A class's name for pictures: words in place of an id, and the first of several synonyms."""
    if found := WORDNET_ID.match(name):
        name = name[found.end() :].strip(" \t,:_-") or imagenet_classes().get(name, name)
    return name.partition(",")[0]
