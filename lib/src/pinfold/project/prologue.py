"""The launcher's start-up steps, run on behalf of a harness that is too old to have them.

`shared/pin/prologue.py` runs this in the old experiment's environment, with its folder and the
launcher's arguments. It prints whether it replaced a package.
"""

import argparse
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.project.locks.lock import Lock
from pinfold.project.packages.accelerators import accelerator_here, install_accelerator
from pinfold.project.packages.verifying import ProjectEnvironment
from pinfold.project.project import Project, parse_toml, read_text, shipped_profiles
from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location

_WATCHING_VERBS = ("status", "logs", "stop", "metrics", "report")
_FILE_LINE = re.compile(r'(?m)^(?:sdist = | +)\{ .*\bhash = "([^"]+)".* \},?\n')


def prepare(folder: Path, arguments: Sequence[str]) -> bool:
    project, lock = Project.load(folder), Lock.read(folder)
    environment = ProjectEnvironment(project, lock)
    if _only_watches(arguments) or not environment.is_in_use:
        return False
    replaced = environment.verify()
    _forget_unlocked_files(project.folder / "uv.lock", lock)
    if _trains_here(folder, arguments) and (accelerator := accelerator_here(project, lock)):
        install_accelerator(project, lock, accelerator)
    return replaced


def _only_watches(arguments: Sequence[str]) -> bool:
    """Return whether the command only inspects runs.

    A word after an option may be that option's value, so in doubt the command is taken to do work.
    """
    words = [word for word in arguments if word != "--json"]
    return bool({"-h", "--help"} & set(words)) or any(
        word in _WATCHING_VERBS and (not before.startswith("--") or "=" in before)
        for before, word in zip(["", *words], words, strict=False)
    )


def _trains_here(folder: Path, arguments: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cluster", nargs="?")
    name = parser.parse_known_args(arguments)[0].cluster or "local"
    file = shipped_profiles(folder).get(name.lower()) or Path(name).expanduser()
    profile = parse_toml(read_text(file), file) if file.is_file() else {}
    return bool(profile.get("backend", "local") == "local" or profile.get("iris", {}).get("local"))


def _forget_unlocked_files(derived: Path, lock: Lock) -> None:
    """Remove unlocked files from `uv.lock`. An old harness refuses them even if not installed."""
    if not derived.exists():
        return
    locked = {value for package in lock.packages for value in package.hashes}
    text = derived.read_text("utf-8")
    kept = _FILE_LINE.sub(lambda line: line[0] if line[1] in locked else "", text)
    if "wheels = [\n]" in kept:
        # The index has only unlocked files, and uv would conclude that the package has none.
        derived.unlink()
    elif kept != text:
        Location.parse(derived).write(kept.encode())


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    try:
        print("replaced" if prepare(Path(sys.argv[1]), sys.argv[2:]) else "")
    except PinfoldError as error:
        print(error)
        sys.exit(error.exit_code)
