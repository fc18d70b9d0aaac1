"""The names that `--name` gives to models. They are stored apart from the results, so the latest one holds for all."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.progress import say
from rvbench.records.store import Store

Record = TypeVar("Record", bound=Mapping[str, Any])


@dataclass(frozen=True)
class Naming:
    names: Mapping[str, str]  # by the name that rvbench has for the model

    @classmethod
    def of(cls, given: str | Sequence[str] | None, models: Sequence[str]) -> "Naming":
        """A name may hold a comma, so commas divide only where there are too few names otherwise."""
        names = [given] if isinstance(given, str) else list(map(str, given or ()))
        if not names:
            return cls({})
        if len(names) != len(models):
            names = [part for name in names for part in name.split(",")]
        names = [name.strip() for name in names]
        if len(names) != len(models) or len(set(names) - {""}) != len(names):
            raise UserError(f"--name takes a different name for each of these, in this order: {'; '.join(models)}.")
        return cls(dict(zip(models, names, strict=True)))

    def applied(self, records: Iterable[Record], store: Store) -> list[Record]:
        named = [self._of_model(record) for record in records]
        names = {_key(each): each["name"] for each in named if "name" in each and "provenance" in each}
        for key, name in names.items():
            try:
                store.write("names", key, {"key": key, "name": name})
            except UserError as error:  # a read-only store may still answer
                say(f"{error} The store does not know the name {name}.")
        return named

    def of_detector(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**record, "detector_name": self.names[record["detector"]]} if self.names else record

    def _of_model(self, record: Mapping[str, Any]) -> Any:
        if record["defense"] in self.names:
            return {**record, "name": self.names[record["defense"]]}
        if self.names and "members" in record:  # separate models that count as one ensemble
            members = [self.names[member] for member in record["members"]]
            return {**record, "members": members, "name": " + ".join(members)}
        return record


def with_stored_names(records: Iterable[Any], store: Store) -> list[Any]:
    names = {each["key"]: each["name"] for each in store.all("names")}
    return [each | {"name": names[_key(each)]} if names and _key(each) in names else each for each in records]


def _key(record: Mapping[str, Any]) -> str:
    """A transfer has no key for its model, but the digests of its members."""
    return digest(record["provenance"].get("model_key") or record["provenance"]["weights_sha256"])
