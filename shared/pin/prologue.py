"""Run by a `launch.py` whose pinned harness is too old to see to its own packages.

A later harness, pinned here, checks the installed files against the lock and installs what this
machine's accelerator needs. It does so in another process, and so moves no id.
"""

import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PIN = {
    "rev": "0f347cd025695146fcae33a94602b27e080d912a",
    "tree": "9872dbb59ca238d229858eac5ff99aff8270918b",
}


_HOMES = ("pins", "project")
"""Where harnesses have kept their own prologue."""


def prepare(launcher: str) -> None:
    folder = Path(launcher).resolve().parent
    environment = (folder / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")).resolve()
    # Any other environment was installed by hash, with its accelerator's packages.
    if Path(sys.prefix).resolve() != environment or _harness_has_it():
        return
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pinfold.pins.prologue", str(folder), *sys.argv[1:]],
        env=os.environ | {"PYTHONPATH": str(_source(environment))},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    answer = done.stdout.strip()
    if done.returncode:
        print(f"error: {answer}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": answer}))
        sys.exit(done.returncode)
    if answer == "replaced":
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _harness_has_it() -> bool:
    package = importlib.util.find_spec("pinfold")
    folder = Path(package.origin).parent if package and package.origin else None
    return bool(folder and any((folder / one / "prologue.py").exists() for one in _HOMES))


def _source(environment: Path) -> Path:
    """The pinned harness's, unpacked once into the environment."""
    kept = environment / f"prologue-{PIN['tree']}"
    if not kept.exists():
        pinned_source = runpy.run_path(str(Path(__file__).with_name("backend.py")))["pinned_source"]
        with pinned_source(PIN), tempfile.TemporaryDirectory(dir=environment) as scratch:
            copy = shutil.copytree("src", Path(scratch, "src"))
            if not kept.exists():  # Another launcher may have been quicker.
                copy.rename(kept)
    return kept
