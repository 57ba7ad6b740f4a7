"""The environments of the torch experiments, with the harness under test in place of their pins.

torch stays out of the development environment, where transformers would import it for every worker.
"""

import functools
import os
import sys
from pathlib import Path

import filelock

from pinfold.project.locks.lock import Lock
from support import ROOT

_FOR_TESTS = ["pytest==9.2.0", "ml-dtypes==0.7.0"]


def uses_torch(experiment):
    return any(package.name == "torch" for package in Lock.read(experiment).needed_here())


@functools.cache
def python_of(name):
    from support.repos import uv

    home, experiment = Path(os.environ["PINFOLD_CACHE"]).parent, ROOT / "experiments" / name
    folder = home / f"environment-of-{name}"
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            uv(experiment, "sync", "--quiet")
            uv(home, "venv", "--python", sys.executable, folder)
            install = ["pip", "install", "--python", folder]
            uv(home, *install, *_FOR_TESTS)
            uv(home, *install, "--no-deps", "--editable", ROOT / "lib")
            (theirs,), (ours,) = (
                f.glob("lib/*/site-packages") for f in (experiment / ".venv", folder)
            )
            (ours / "z-experiment.pth").write_text(str(theirs))
    return str(folder / "bin/python")


def run_checks_of(name, tests=None):
    """Those of `tests/in_torch/`, in this experiment's environment. Default: its own."""
    from support.launching import call

    folder = ROOT / "tests/in_torch"
    options = ["-q", "-c", os.devnull, "--confcutdir", folder, "-p", "no:cacheprovider"]
    command = [python_of(name), "-m", "pytest", *options, folder / f"test_{tests or name}.py"]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    return call(command, ROOT / "experiments" / name, {"PYTEST_ADDOPTS": "", "PYTHONPATH": path})
