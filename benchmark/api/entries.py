from rvbench.api.keywords import public
from rvbench.attacks import attacks
from rvbench.core.errors import unknown_name
from rvbench.core.registry import Registry
from rvbench.data import datasets
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.options import Options
from rvbench.records.schema import RegistryEntry

REGISTRIES: dict[str, Registry] = {f"{each.kind}s": each for each in (defenses, detectors, attacks, datasets)}


@public("kind")
def entries(options: Options) -> list[RegistryEntry]:
    """What `rvbench list` shows. A method's `settings` are those of the `paper` profile."""
    if options["kind"] and options["kind"] not in REGISTRIES:
        raise unknown_name("kind", options["kind"], REGISTRIES)
    kinds = [options["kind"]] if options["kind"] else REGISTRIES
    return [_entry(kind, name) for kind in kinds for name in REGISTRIES[kind].names()]


def _entry(kind: str, name: str) -> RegistryEntry:
    found = REGISTRIES[kind][name]
    entry: RegistryEntry = {"kind": kind, "name": name, "summary": (found.__doc__ or "").strip().partition("\n")[0]}
    return entry if kind == "datasets" else {**entry, "citation": found.citation, "settings": found.create().settings()}
