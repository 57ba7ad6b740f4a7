"""Where a new experiment gets its harness. Never by name: pinfold is on no index."""

import importlib.metadata
import json
import os
import re
import urllib.parse
import urllib.request
from pathlib import Path

from pinfold.project.locks.manifest import needless_demands
from pinfold.project.pins import harness
from pinfold.project.pins.harness import Pin
from pinfold.project.project import Project, experiment_folders, monorepo_root, pin_of, read_text
from pinfold.spec.errors import InputError
from pinfold.tools import git

_PROLOGUE = "shared/pin/prologue.py"
_TOO_OLD = (
    "{} does not install an accelerator's packages, and would train on the CPU even with "
    "--extra gpu. Move it to this harness; docs/packages.md says more."
)


def harness_source(folder: Path) -> str:
    """Return the harness's line under `[tool.uv.sources]`, followed by the pin if there is one."""
    if root := monorepo_root(folder):
        pin = _current_pin(root)
        return (
            f"pinfold = {_table(path=os.path.relpath(root / 'shared/pin', folder))}\n\n"
            f"[tool.uv.config-settings-package]\npinfold = {_table(rev=pin.rev, tree=pin.tree)}"
        )
    installed = importlib.metadata.distribution("pinfold").read_text("direct_url.json")
    origin = json.loads(installed or "{}")
    if "vcs_info" in origin:
        url = re.sub(r"(?<=https://)[^/@]+@", "", origin["url"])
        where = {"subdirectory": origin["subdirectory"]} if "subdirectory" in origin else {}
        return f"pinfold = {_table(git=url, rev=origin['vcs_info']['commit_id'], **where)}"
    # Copy the wheel into the experiment, so that it does not depend on the original file.
    url = urllib.parse.urlparse(origin.get("url", ""))
    file = Path(urllib.request.url2pathname(url.path))
    at_hand = url.scheme == "file" and file.suffix == ".whl" and file.is_file()
    name, content = (file.name, file.read_bytes()) if at_hand else harness.wheel()
    (folder / "harness").mkdir(exist_ok=True)
    (folder / "harness" / name).write_bytes(content)
    return f"pinfold = {_table(path=f'harness/{name}')}"


def prologue_advice(project: Project) -> str | None:
    """Return advice if the harness may be too old to install an accelerator's packages.

    `project` must be as it was before its accelerators were moved out of their extras.
    """
    launcher, root = project.folder / "launch.py", monorepo_root(project.folder)
    if not (project.accelerators and launcher.exists()) or _PROLOGUE in read_text(launcher):
        return None
    if not (root and project.pin):
        is_moved = set(needless_demands(project)) & project.accelerators.keys()
        return _TOO_OLD.format("If its harness is older than this one, it") if is_moved else None
    files = git(root, "ls-tree", "-r", "--name-only", project.pin.tree)
    if not files or "prologue.py" in files:
        return None
    return _TOO_OLD.format("Its pinned harness") + f" Or have launch.py run {_PROLOGUE} first."


def _current_pin(root: Path) -> Pin:
    if git(root, "rev-parse", "HEAD:./lib"):
        return pin_of(root, "HEAD")
    # A download has no history, but its experiments that are not frozen pin its `lib/`.
    for project in map(Project.load, experiment_folders(root)):
        if project.pin and not project.frozen:
            return project.pin
    raise InputError(f"{root} has no git history to pin. Work in a `git clone`.")


def _table(**values: str) -> str:
    pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    return f"{{ {', '.join(pairs)} }}"
