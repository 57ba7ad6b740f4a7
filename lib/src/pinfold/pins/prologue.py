"""What today's launcher does before it starts, done for a harness that is older than that.

`shared/pin/prologue.py` runs this in the old experiment's environment, with its folder and the
launcher's arguments. It prints whether it replaced a package.
"""

import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.pins.lock import Lock
from pinfold.pins.packages.accelerators import accelerator_here, install_accelerator
from pinfold.pins.packages.verifying import ProjectEnvironment
from pinfold.pins.project import Project
from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location

_ONLY_WATCHING = {"status", "logs", "stop", "metrics", "report", "-h", "--help"}
_FILE_LINE = re.compile(r'(?m)^(?:sdist = | +)\{ .*\bhash = "([^"]+)".* \},?\n')


def prepare(folder: Path, arguments: Sequence[str]) -> bool:
    project, lock = Project.load(folder), Lock.read(folder)
    environment = ProjectEnvironment(project, lock)
    if _ONLY_WATCHING & set(arguments) or not environment.is_in_use:
        return False
    replaced = environment.verify()
    _forget_unlocked_files(project.folder / "uv.lock", lock)
    elsewhere = re.search(r"--cluster[= ](?!\S*local\b)", " ".join(arguments))
    if not elsewhere and (accelerator := accelerator_here(project, lock)):
        install_accelerator(project, lock, accelerator)
    return replaced


def _forget_unlocked_files(derived: Path, lock: Lock) -> None:
    """The old harness refuses any such file in `uv.lock`, though none of them is installed."""
    if not derived.exists():
        return
    locked = {value for package in lock.packages for value in package.hashes}
    text = derived.read_text("utf-8")
    kept = _FILE_LINE.sub(lambda line: line[0] if line[1] in locked else "", text)
    if "wheels = [\n]" in kept:
        # The index has only other files now. uv would take that for a package with none.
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
