"""Tables of the methods' and the papers' settings."""

from collections import defaultdict

from page_parts.stores import table_of
from rvbench.attacks import attacks
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.papers.experiment import load_papers

PROFILES = ("quick", "small", "medium", "paper")


def by_profile(methods: str, names: str) -> str:
    """On CIFAR-10. A setting has a row for each group of methods that agree on it."""
    kinds = {name: detectors[name] if name in detectors.names() else defenses[name] for name in methods.split(",")}
    made = {name: [kind.create(each, "cifar10").settings() for each in PROFILES] for name, kind in kinds.items()}
    rows = []
    for setting in names.split(","):
        groups = defaultdict(list)
        for method, settings in made.items():
            if setting in settings[0]:
                groups[tuple(each[setting] for each in settings)].append(f"`{method}`")
        if not groups:
            raise KeyError(f"None of {methods} has the setting {setting}.")
        for values, group in groups.items():
            label = f"`{setting}`" + f" of {', '.join(group)}" * (len(group) < len(made))
            rows.append({"Setting": label} | {f"`{p}`": str(value) for p, value in zip(PROFILES, values, strict=True)})
    return table_of(rows)


def images() -> str:
    rows = []
    for paper in load_papers("all"):
        counts = {f"`{profile}`": f"{count:,}" for profile, count in paper.images.items()}
        fewer = {name: count for name, count in paper.plans["medium"].images.items() if name in attacks.names()}
        counts["`medium`"] += "".join(f"; {count} for `{name}`" for name, count in fewer.items())
        rows.append({"Paper": f"`{paper.name}`"} | counts)
    return table_of(rows)


def signs() -> str:
    return table_of(
        [
            {"Paper": f"`{paper.name}`", "Sign": f"The {sign.text}", "At least": f"{sign.at_least:g}"}
            for paper in reversed(load_papers("all"))
            for sign in paper.signs.values()
        ]
    )
