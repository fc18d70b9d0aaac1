"""Names mapped to entries."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Generic, TypeVar, cast

from rvbench.core.errors import UserError, unknown_name

Entry = TypeVar("Entry")
Registered = TypeVar("Registered")


class Registry(Generic[Entry]):
    """Entries come from `register`, or from other packages through the entry point group `rvbench.<kind>s`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Entry] = {}
        self._families: dict[str, Callable[[str], Entry]] = {}

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """A user's entry may be registered again, as when a notebook cell is run twice. A built-in one may not."""

        def add(entry: Registered) -> Registered:
            if getattr(self._entries.get(name), "__module__", "").startswith("rvbench."):
                raise UserError(f"The {self.kind} name {name!r} is taken by rvbench. Register yours under another.")
            self._entries[name] = cast(Entry, entry)
            return entry

        return add

    def register_family(self, prefix: str, resolve: Callable[[str], Entry]) -> None:
        """Answer every name of the form `prefix:NAME` with `resolve(NAME)`."""
        self._families[prefix] = resolve

    def names(self) -> list[str]:
        return sorted({*self._entries, *entry_points(group=f"rvbench.{self.kind}s").names})

    def knows(self, name: str) -> bool:
        return name in self.names() or name.partition(":")[0] in self._families

    def name_of(self, entry: Entry) -> str | None:
        return next((name for name, each in self._entries.items() if each is entry), None)

    def __getitem__(self, name: str) -> Entry:
        if name in self._entries:
            return self._entries[name]
        prefix, colon, member = name.partition(":")
        if colon and prefix in self._families:
            return self._families[prefix](member)
        for plugin in entry_points(group=f"rvbench.{self.kind}s", name=name):
            entry = plugin.load()
            return self._entries.setdefault(name, entry)
        raise unknown_name(self.kind, name, [*self.names(), *(f"{prefix}:NAME" for prefix in self._families)])
