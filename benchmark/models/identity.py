"""What makes one model the same as another, for the keys of stored results.

A built-in defense is known by its weights and settings. Any other model can change in ways that neither shows, so it
is also known by its description and its behaviour, each of which shows changes that the other misses. Behaviour is
rounded differently on each processor and cannot be hashed, so the store keeps what it first saw, and a model that
matches it takes its key.
"""

from dataclasses import dataclass

from rvbench.core.keys import digest
from rvbench.core.progress import warn
from rvbench.models.behaviour import Behaviour, difference
from rvbench.records.schema import Json
from rvbench.records.store import Store

KIND = "models"
_PREFIX = 12  # characters of a file's name that are shared by all models with the same exact parts


@dataclass(frozen=True)
class Identity:
    key: str
    unstored: tuple[str, Json] | None = None  # the name and the record of a model that is new to the store

    def keep(self, store: Store) -> None:
        """Call it before storing anything under the key."""
        if self.unstored and (path := store.path(KIND, self.unstored[0])) and not path.exists():
            store.write(KIND, *self.unstored)


def identify(name: str, exact: str, description: str, clean: str, behaviour: Behaviour, store: Store) -> Identity:
    """`exact` is a digest of the weights and the images, and `clean` one of the answers on all those images."""
    assert store.folder
    differences = []
    for path in sorted((store.folder / KIND).glob(f"{exact[:_PREFIX]}*.json")):
        known: Json | None = store.read(KIND, path.stem)
        if known is None or "description" not in known:
            continue
        differs = difference(known["behaviour"], behaviour) or (known["clean"] != clean and "clean predictions")
        differs = differs or (known["description"] != description and "code, attributes, arguments or files")
        if not differs:
            return Identity(known["key"])
        differences.append(differs)
    if differences:
        warn(
            f"The store has results of a model with the weights of {name}, but its {differences[0]} differ. "
            "This one is measured as a model of its own."
        )
    key = digest(exact, description, clean, behaviour)
    record: Json = {"key": key, "clean": clean, "description": description, "behaviour": behaviour}
    return Identity(key, (exact[:_PREFIX] + key, record))
