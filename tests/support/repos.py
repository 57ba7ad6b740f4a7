"""Copies of the monorepo, to do to them what users do, with real git and uv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.project.project import Project, pin_of
from support import ROOT
from support.launching import call

AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "test"), ("EMAIL", "test@example.invalid"))
}
_NOT_SOURCE = shutil.ignore_patterns(
    "*.whl",
    ".git",
    ".venv",
    "uv.lock",
    "runs",
    "tools",
    "dist",
    "__pycache__",
    ".*_cache",
    ".hypothesis",
)


def git(folder, *arguments):
    command = ["git", "-c", "commit.gpgsign=false", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | AUTHOR, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit(root, message):
    git(root, "add", "-A")
    git(root, "commit", "-q", "--allow-empty", "-m", message)
    return git(root, "rev-parse", "HEAD")


def copy_with_history(destination):
    """The working tree, with the history that its real pins point into."""
    if git(ROOT, "rev-parse", "--is-shallow-repository") == "true":
        pytest.skip("old pins need the whole history: git fetch --unshallow")
    git(ROOT, "clone", "-q", "--no-checkout", ROOT, destination)
    shutil.copytree(ROOT, destination, ignore=_NOT_SOURCE, dirs_exist_ok=True)
    git(destination, "update-ref", "refs/heads/main", "HEAD")
    git(destination, "symbolic-ref", "HEAD", "refs/heads/main")
    commit(destination, "The working tree")
    return destination


def fresh_monorepo(destination):
    """A new history in which exp108 pins the harness under test."""
    shutil.copytree(ROOT, destination, ignore=_NOT_SOURCE)
    for other in destination.glob("experiments/*"):
        if other.name != "exp108":
            shutil.rmtree(other)
    git(destination, "init", "-q", "-b", "main")
    commit(destination, "Start")
    repin(destination / "experiments/exp108")
    commit(destination, "Pin")
    return destination


def repin(experiment, pin=None):
    project = Project.load(experiment)
    text = project.text_with_pin(pin or pin_of(experiment, "HEAD"))
    (experiment / "pyproject.toml").write_text(text)


def replace_in(file, old, new):
    text = Path(file).read_text()
    assert old in text, f"{old!r} is not in {file}"
    Path(file).write_text(text.replace(old, new))


def uv(folder, verb, *arguments, code=0, env=None):
    # Compiling all 13,000 files pays off only in an environment that is used many times.
    quick = ["--no-compile-bytecode"] * (verb in ("run", "sync") or "install" in arguments)
    command = [verb, *arguments, *quick] if verb == "pip" else [verb, *quick, *arguments]
    outcome = call(["uv", *command], folder, env)
    return outcome if code is None else outcome.expect(code)


def pinfold(folder, *arguments, code=0, env=None):
    """The `pinfold` command of the harness under test."""
    program = Path(sys.executable).with_name("pinfold")
    return call([program, *arguments, "--json"], folder, env).expect(code)
