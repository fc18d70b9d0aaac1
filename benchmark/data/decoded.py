"""Decoded images, kept because a command reads each of them several times."""

import gc
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from torch import Tensor

MAX_BYTES = 2 * 2**30  # of all sets in this process together
_OVERHEAD = 1024  # of a tensor and its entry, which can outweigh the pixels of a tiny image

Key = TypeVar("Key", bound=Hashable)

_alive: WeakSet["Decoded[Any]"] = WeakSet()


class Decoded(Generic[Key]):
    """The images of one source. They go when it does, so a later command sees any file that has changed.

    Once memory is full, the images in it stay. Each pass runs through the set in order, so making room for a new image
    would push out those that the next pass starts with.
    """

    def __init__(self) -> None:
        self._images: dict[Key, Tensor] = {}
        self._bytes, self._has_collected = 0, False
        _alive.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty."""
        return Decoded, ()

    def get(self, keys: Sequence[Key], decode: Callable[[list[Key]], Iterable[Tensor]]) -> list[Tensor]:
        """`decode` gets the keys that are missing. Nothing may write to the tensors that come back."""
        missing = [key for key in dict.fromkeys(keys) if key not in self._images]
        new = dict(zip(missing, decode(missing), strict=True))
        self._keep(new)
        return [new[key] if key in new else self._images[key] for key in keys]

    def _keep(self, new: dict[Key, Tensor]) -> None:
        sizes = {key: x.untyped_storage().nbytes() + _OVERHEAD for key, x in new.items()}
        if sum(sizes.values()) > _room() and not self._has_collected:
            self._has_collected = True
            gc.collect()  # the sets of earlier commands may live on in nothing but cycles of references
        room = _room()
        for key, size in sizes.items():
            if size <= room:
                self._images[key] = new[key]
                self._bytes += size
                room -= size


def _room() -> int:
    return MAX_BYTES - sum(each._bytes for each in _alive)
