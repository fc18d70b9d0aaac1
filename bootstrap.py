"""Runs `rvbench ...` or `pytest ...` from this checkout, first installing what it needs into .venv.

Needs only Python 3.11 or later. Example: python3 bootstrap.py rvbench list
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PACKAGED = ("core", "attacks", "defenses", "benchmark", "results/reports")


def checkout_state() -> str:
    """A strict editable install links file by file, so it is repeated when one is added or removed."""
    files = sorted(str(file) for folder in PACKAGED for file in (ROOT / folder).rglob("*.*") if file.suffix != ".pyc")
    return hashlib.sha256(repr([files, (ROOT / "pyproject.toml").read_bytes()]).encode()).hexdigest()


def install(with_tools: bool) -> None:
    stamp, state = ENVIRONMENT / "installed.txt", checkout_state()
    installed = stamp.read_text() if stamp.exists() and (ROOT / "build").is_dir() else ""
    if installed == f"{state} dev" or (installed == state and not with_tools):
        return
    print(f"Installing into {ENVIRONMENT}; with PyTorch, the first time takes a few minutes.", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True)
    command = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    command += ["--editable", ".[dev]" if with_tools else ".", "--config-settings", "editable_mode=strict"]
    if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(f"{state} dev" if with_tools else state)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the one file that an older Python can reach)
        sys.exit("rvbench needs Python 3.11 or later.")
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    program, *arguments = sys.argv[1:]
    install(with_tools=program != "rvbench")
    if not any(PROGRAMS.glob(f"{program}*")):
        sys.exit(f"There is no program {program!r} in {PROGRAMS}. Try rvbench, pytest or python.")
    if os.name == "nt":
        sys.exit(subprocess.call([PROGRAMS / program, *arguments]))
    os.execv(PROGRAMS / program, [str(PROGRAMS / program), *arguments])


if __name__ == "__main__":
    main()
