"""The table of flags, from the table of options."""

from collections import defaultdict

from rvbench.cli import COMMANDS
from rvbench.cli.flags import stated_default
from rvbench.options import FLAGS, MEASURING, offered


def table() -> str:
    commands: dict[tuple[str, str], set[str]] = defaultdict(set)  # by the flag and its meaning
    for command in COMMANDS:
        for name, use in offered(command, "shell").items():
            if not use.is_argument:
                commands[f"{FLAGS[name]} {use.value}".strip(), f"{use.help} {stated_default(use)}".strip()].add(command)
    order = list(FLAGS.values())
    rows = [
        [f"`{flag}`", _listed(commands[flag, meaning]), meaning.replace("$", "")]
        for flag, meaning in sorted(commands, key=lambda pair: order.index(pair[0].split()[0]))
    ]
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return "\n".join(["| Flag | Commands | Meaning |", "|---|---|---|", *lines])


def _listed(commands: set[str]) -> str:
    names = [name for name in COMMANDS if name in commands]
    if len(missing := [name for name in MEASURING if name not in names]) <= 2:
        but = f" but {' and '.join(missing)}" * bool(missing)
        names = [f"measuring{but}", *(name for name in names if name not in MEASURING)]
    return ", ".join(names).replace("entries", "list")
