"""Experiments whose functions reach for what they have not declared."""

import shutil
import sys
from pathlib import Path

import pytest

from pinfold.guard import landlock
from support import ROOT
from support.launching import record
from support.pipeline import pipeline, rewrite

with_landlock = pytest.mark.skipif(landlock.version() < 4, reason="the kernel lacks Landlock")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it hides Landlock with seccomp")
KERNELS = [pytest.param("new", marks=with_landlock), pytest.param("old", marks=on_linux)]


def with_module(folder, module, body, kernel="new", framework="numpy"):
    """`module` becomes mine.py. In `body`, `own(NAME)` is the artifact of the function NAME."""
    experiment = pipeline(folder, framework=framework)
    (folder / "mine.py").write_text(module)
    if kernel == "old":
        shutil.copy(ROOT / "tests/support/old_kernel.py", folder)
        experiment.opening += "import old_kernel\n"
    experiment.opening += (
        "def own(function, name=None, **settings):\n"
        "    return pf.Artifact(name=name or function, function=f'mine:{function}', **settings)\n"
    )
    rewrite(experiment, body)
    return experiment


def folder_of(node):
    return Path(node["path"].removesuffix("/out"))


def guard_of(node):
    return record(folder_of(node))["guard"]


def log_of(node):
    return "".join(file.read_text() for file in sorted(folder_of(node).glob("logs/*")))
