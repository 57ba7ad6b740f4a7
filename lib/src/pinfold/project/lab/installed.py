"""The lab's packages as a launch has them: each at its pin, or as its working copy."""

import importlib.metadata
import json
from pathlib import Path

from pinfold.machine import source_folder_of
from pinfold.project.lab.building import WheelBuilder
from pinfold.project.lab.wheels import PIN_FILE, SOURCE_FILE, Wheel, packed
from pinfold.project.locks.lock import Lock
from pinfold.spec.errors import InputError, warn_once
from pinfold.store.documents import digest
from pinfold.tools import git


def lab_wheels(lock: Lock, experiment: Path) -> dict[str, Wheel]:
    """Return each lab package by name, read once so that an edit during a launch has no effect."""
    wheels = {}
    for name, pin in lock.entries.get("lab", {}).items():
        fix = f"Run `uv sync --reinstall-package {name}`."
        if not (distribution := next(iter(importlib.metadata.distributions(name=name)), None)):
            raise InputError(f"{name} is locked, but not installed. {fix}")
        if not distribution.read_text(PIN_FILE) and (folder := source_folder_of(distribution)):
            wheels[name] = _of_working_copy(WheelBuilder(lock, (), experiment), name, Path(folder))
            continue
        wheels[name] = Wheel.of_installed(distribution)
        built_from = wheels[name].pin
        if not built_from or (built_from["rev"] and built_from["tree"] != pin["tree"]):
            raise InputError(
                f"The lock has {name} at commit {pin['rev']}, and another is installed. {fix} If "
                "you changed the manifest on purpose, run `uv run pinfold lock`."
            )
    return wheels


def _of_working_copy(builder: WheelBuilder, name: str, folder: Path) -> Wheel:
    """Build a package as it is now. An editable install would keep a stale compiled extension."""
    listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not listed:
        raise InputError(f"{name} is installed from {folder}, which git does not list. Add it.")
    paths = [path for path in sorted(listed.split("\0")) if (folder / path).is_file()]
    source = packed({path: (folder / path).read_bytes() for path in paths})
    warn_once(f"{name} comes from its working copy, so nodes that import it are marked dirty.")
    wheel = Wheel.read(builder.from_source(name, source).read_bytes())
    pin = {"rev": None, "tree": digest(source.hex())[:40]}
    added = {PIN_FILE: json.dumps(pin).encode()}
    return wheel.with_metadata(added | ({} if "-any." in wheel.name else {SOURCE_FILE: source}))
