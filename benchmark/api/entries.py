from rvbench.api.keywords import public
from rvbench.attacks import attacks
from rvbench.core.errors import unknown_name
from rvbench.core.registry import Registry
from rvbench.data import datasets
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.options import Options
from rvbench.records.schema import RegistryEntry

METHODS: dict[str, Registry] = {"defenses": defenses, "detectors": detectors, "attacks": attacks}
KINDS = (*METHODS, "datasets")


@public("kind")
def entries(options: Options) -> list[RegistryEntry]:
    """What `rvbench list` shows. A method's `settings` are those of the `paper` profile."""
    return [record for kind in ([options["kind"]] if options["kind"] else KINDS) for record in _entries(kind)]


def _entries(kind: str) -> list[RegistryEntry]:
    if kind not in KINDS:
        raise unknown_name("kind", kind, KINDS)
    if kind == "datasets":
        return [
            {"kind": kind, "name": name, "summary": _first_line(datasets[name].__doc__)} for name in datasets.names()
        ]
    methods = {name: METHODS[kind][name] for name in METHODS[kind].names()}
    return [
        {
            "kind": kind,
            "name": name,
            "summary": method.summary(),
            "citation": method.citation,
            "settings": method.create().settings(),
        }
        for name, method in methods.items()
    ]


def _first_line(text: str | None) -> str:
    return (text or "").strip().partition("\n")[0]
