"""Driving a `launch.py` from the outside, as a user or an agent does."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from pinfold.engines import processor
from pinfold.store.cache import cache_folder
from support import ROOT, tiny, warm_launcher
from support.torch_environments import python_of, uses_torch

_MOST_SECONDS = 1500
AS_USERS_RUN = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
LEVANTER, TORCH = (pytest.param(name, marks=pytest.mark.engine) for name in ("levanter", "torch"))
TRANSFORMERS = pytest.param("transformers", marks=pytest.mark.engine)
on_both_engines = pytest.mark.parametrize("framework", [LEVANTER, TRANSFORMERS])
"""With the harness's own model, where `torch` is a task's."""
on_levanter = pytest.mark.parametrize("framework", [LEVANTER])
on_both_frameworks = pytest.mark.parametrize("framework", [LEVANTER, TORCH])
on_every_engine = pytest.mark.parametrize("framework", ["numpy", LEVANTER, TORCH])
USE_NUMPY = """\
from pinfold.engines.registry import ENGINES, RUNTIMES

ENGINES["levanter"] = "numpy_engine:open_numpy"
RUNTIMES["levanter"] = "numpy_engine:NumpyRuntime"
"""
LAUNCH = """\
import json
from pathlib import Path

from pinfold import Run, launch, sweep


def runs(scale: str, rates: tuple[float, ...] = (1e-2,), deep: bool = False) -> list[Run]:
    base = Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))
    return sweep(base.override({"model.layers": 4 if deep else 2}), {"optimizer.lr": rates})


launch(runs)
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def runs(self):
        return self.json["runs"]

    @property
    def run(self):
        (only,) = self.runs
        return only

    def expect(self, code):
        assert code in (self.code, None), f"exit {self.code}\n{self.out}\n{self.err}"
        assert "Traceback" not in self.err
        return self


def optimizing_for(name):
    """Return the variables that turn XLA's optimizations on for exp82, which samples too slowly."""
    return AS_USERS_RUN if name == "exp82" else {}


def sharing_compiled_programs():
    """Return the variables with which a process whose cache is empty still finds XLA's programs."""
    return {"JAX_COMPILATION_CACHE_DIR": str(cache_folder("xla") / processor.features())}


def in_a_shell(env=None):
    """A user's variables: outside the development environment, and the same in every test."""
    ours = ("VIRTUAL_ENV", "PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER")
    return {name: value for name, value in os.environ.items() if name not in ours} | (env or {})


def call(command, cwd, env=None):
    command, variables = list(map(str, command)), in_a_shell(env)
    if script := warm_launcher.script_of(command, variables):
        return Outcome(*warm_launcher.run_script(script, cwd, variables, _MOST_SECONDS))
    options = {"capture_output": True, "text": True, "timeout": _MOST_SECONDS}
    done = subprocess.run(command, cwd=cwd, env=variables, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


@dataclass
class Experiment:
    """One that runs on the harness under test."""

    folder: Path
    python: str = sys.executable
    opening: str = ""
    """What its `launch.py` must start with."""

    @classmethod
    def create(cls, folder, run=None, framework="numpy"):
        tiny.write_data(folder)
        source, names, python = ROOT, ["pyproject.toml", "requirements.lock"], sys.executable
        if framework == "torch":
            source, python, run = ROOT / "experiments/exp46", python_of("exp46"), tiny.torch_run()
            names += ["recipe.py", "decoder.py", "linear.py", "nvfp4.py"]
        if framework == "transformers":
            source, python = ROOT / "experiments/exp46", python_of("exp46")
            run = (run or tiny.tiny_run()).override({"engine": "torch", "execution.compile": False})
        for name in names:
            shutil.copy(source / name, folder)
        (folder / "run.json").write_text(json.dumps((run or tiny.tiny_run()).to_dict()))
        (folder / "launch.py").write_text(LAUNCH)
        if framework != "numpy":
            return cls(folder, python)
        switch_to_numpy(folder)
        return cls(folder, python, USE_NUMPY)

    def command(self, *arguments):
        return [self.python, str(self.folder / "launch.py"), *map(str, arguments)]

    def __call__(self, *arguments, code=0, env=None):
        return call(self.command(*arguments, "--json"), self.folder, env).expect(code)

    def text(self, *arguments, code=0, env=None):
        return call(self.command(*arguments), self.folder, env).expect(code)

    def start(self, *arguments, env=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command, variables = self.command(*arguments, "--json"), in_a_shell(env)
        return subprocess.Popen(command, cwd=self.folder, env=variables, **pipes)

    def profile(self, text, name="cluster"):
        """The options that select a profile with this text."""
        (self.folder / f"{name}.toml").write_text(text)
        return ["--cluster", self.folder / f"{name}.toml"]

    def path(self, *arguments):
        return Path(self("plan", *arguments).run["path"])


def finish(process, code=0, seconds=300):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err).expect(code)


def sets(changes):
    return [part for path, value in changes.items() for part in ("--set", f"{path}={value}")]


def record(path):
    return json.loads(Path(path, "record.json").read_text())


def curve(path):
    """Every metric that does not depend on the clock."""
    lines = Path(path, "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if "throughput" not in k} for line in lines]


def assert_same_but_for_rounding(path, other):
    ours, theirs = curve(path), curve(other)
    assert [row["step"] for row in ours] == [row["step"] for row in theirs]
    for one, two in zip(ours, theirs, strict=True):
        assert one == pytest.approx(two, rel=1e-4, abs=1e-4 if "eval/dpo_loss" in ours[0] else None)


def steps_logged(path):
    file = Path(path, "metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0


def kept_steps(path):
    return sorted(int(p.name.removeprefix("step-")) for p in Path(path, "checkpoints").iterdir())


def wait_for(condition, seconds=300, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


def is_alive(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers_in(folder):
    """The local workers of the launches in a folder. A fork server has no pipe to its launcher."""
    import psutil

    for process in psutil.process_iter(["cmdline", "cwd"]):
        if "pinfold.worker" in (process.info["cmdline"] or ()) and process.info["cwd"] == str(
            folder
        ):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:"):
                    yield process.pid


def on_this_harness(name, destination):
    """A copy of a real experiment that runs on the harness under test."""
    skipped = shutil.ignore_patterns(".venv", "runs", "uv.lock")
    shutil.copytree(ROOT / "experiments" / name, destination, ignore=skipped)
    if uses_torch(destination):
        return Experiment(destination, python_of(name))
    for file in ("pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / file, destination)
    return Experiment(destination)


def switch_to_numpy(folder):
    """Have the experiment in this folder train with the NumPy engine in place of Levanter."""
    (folder / "launch.py").write_text(USE_NUMPY + (folder / "launch.py").read_text())
    shutil.copy(ROOT / "tests/support/numpy_engine.py", folder)
