"""A small experiment behind an index that a test can change. It plans, and needs no engine."""

import json
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import ROOT, tiny
from support.index import Index, cpu_wheels, make_wheel
from support.repos import commit, fresh_monorepo, git, pinfold, repin, uv

FOR_PLANNING = [
    "argcomplete",
    "filelock",
    "fsspec",
    "msgspec",
    "numpy",
    "packaging",
    "psutil",
    "tomlkit",
]
MANIFEST = """\
[project]
name = "small"
version = "0"
requires-python = "==3.12.*"
dependencies = ["pinfold", "NAME==1.0"]

[project.optional-dependencies]
gpu = ["jax-cuda13-plugin==1.0"]
tpu = ["libtpu==1.0"]

[tool.uv.sources]
pinfold = { path = "../../shared/pin" }

[tool.uv.config-settings-package]
pinfold = { rev = "", tree = "" }

[tool.uv]
required-version = ">=0.13"
environments = [
    "sys_platform == 'linux' and platform_machine == 'x86_64'",
    "sys_platform == 'linux' and platform_machine == 'aarch64'",
    "sys_platform == 'darwin' and platform_machine == 'arm64'",
]
"""
# The run's name shows which file of the package was imported.
LAUNCH = """\
import json
from pathlib import Path

from NAME import TEXT

import pinfold as pf

run = pf.Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))
# It is only planned, in an environment that is too small to read a tokenizer.
pf.launch(lambda scale: [run.override({"name": TEXT, "data.tokenizer": pf.missing("None.")})])
"""


@dataclass
class Lab:
    root: Path
    index: Index
    env: dict
    package: str
    """Each test has its own, so that they can share uv's cache of the real ones."""

    @property
    def folder(self):
        return self.root / "experiments/small"

    def wheel(self, name=None, **details):
        return make_wheel(self.root.parent, name or self.package, **details)

    def pinfold(self, *arguments, code=0, env=None):
        return pinfold(self.root, *arguments, code=code, env=self.env | (env or {}))

    def uv(self, *arguments, code=0, env=None):
        return uv(self.folder, *arguments, code=code, env=self.env | (env or {}))

    def plan(self, *options, code=0, env=None):
        return self.uv("run", *options, "launch.py", "plan", "--json", code=code, env=env)

    def forget(self):
        """As on another machine, with a fresh clone."""
        shutil.rmtree(self.folder / ".venv", ignore_errors=True)
        (self.folder / "uv.lock").unlink(missing_ok=True)
        self.uv("cache", "clean", self.package, "jax-cuda13-plugin", "nvidia-fake")
        shutil.rmtree(self.env["PINFOLD_CACHE"], ignore_errors=True)

    def with_a_gpu(self):
        program = self.root.parent / "bin/nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\necho 81559\n")
        program.chmod(0o755)
        return {"PATH": f"{program.parent}:{os.environ['PATH']}"}

    def installed(self, module):
        return bool(list(self.folder.glob(f".venv/lib/*/site-packages/{module}.py")))


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    scratch, real = tmp_path_factory.mktemp("served"), cpu_wheels(ROOT, only=FOR_PLANNING)
    origin = fresh_monorepo(scratch / "origin")
    manifest = origin / "lib/pyproject.toml"
    slim = f"dependencies = {json.dumps(FOR_PLANNING)}"
    manifest.write_text(re.sub(r"(?ms)^dependencies = \[.*?^\]", slim, manifest.read_text()))
    shutil.rmtree(origin / "experiments/exp108")
    commit(origin, "Depend only on what planning needs")
    with Index() as index:
        yield index, real, index.variables(scratch), origin


@pytest.fixture
def lab(served, tmp_path):
    """Locked while the index had everything."""
    index, real, env, origin = served
    git(origin, "clone", "-q", origin, tmp_path / "repo")
    env = env | {"PINFOLD_CACHE": str(tmp_path / "cache"), "JAX_PLATFORMS": ""}
    made = Lab(tmp_path / "repo", index, env, f"p{uuid.uuid4().hex[:8]}")
    index.files, index.yanked, index.gives_hashes = {}, set(), True
    index.authorization = None
    gpu = [made.wheel("jax-cuda13-plugin", requires=["nvidia-fake"]), made.wheel("nvidia-fake")]
    for file in [*real, *gpu, made.wheel("libtpu"), made.wheel()]:
        index.add(file)
    tiny.write_data(made.folder)
    (made.folder / "run.json").write_text(json.dumps(tiny.tiny_run().to_dict()))
    (made.folder / ".python-version").write_text("3.12")
    for name, text in (("pyproject.toml", MANIFEST), ("launch.py", LAUNCH)):
        (made.folder / name).write_text(text.replace("NAME", made.package))
    repin(made.folder)
    made.pinfold("lock", "small")
    index.requests.clear()
    return made
