"""Every project starts behind a plain index with only its CPU wheels, from an empty uv cache."""

import importlib.metadata
import shutil

import pytest

from pinfold.project.locks.lock import BUILDER, Lock
from pinfold.project.project import experiment_folders
from support import ROOT
from support.index import Index, cpu_wheels, hollow_wheel, make_wheel
from support.launching import optimizing_for, record, sharing_compiled_programs
from support.repos import copy_with_history, git, pinfold, uv
from support.torch_environments import uses_torch

pytestmark = pytest.mark.system
ON_TORCH = [folder for folder in experiment_folders(ROOT) if uses_torch(folder)]
# tests/experiments/test_exp211.py has those that also need a channel, or a published result.
ON_LEVANTER = [f for f in experiment_folders(ROOT) if not (uses_torch(f) or Lock.read(f).entries)]
SMOKE = ["launch.py", "--scale", "smoke", "--json"]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("fresh")
    with Index(cpu_wheels(ROOT, *ON_LEVANTER)) as index:
        yield copy_with_history(scratch / "pinfold"), index, index.variables(scratch)
    shutil.rmtree(scratch)


def installed_by(folder):
    return {package.name for package in Lock.read(folder).needed_here()} | {BUILDER.name}


def test_the_root_project(machine):
    root, index, env = machine
    index.requests.clear()
    assert uv(root, "run", "pinfold", "audit", "--json", env=env).json["findings"] == []
    assert index.names_asked == installed_by(root)


def assert_reproduces(root, name, env):
    """Check that an experiment's own pin gives the committed curves of its smoke scale."""
    planned = uv(root / "experiments" / name, "run", *SMOKE, "plan", env=env).runs
    assert not any(run["dirty"] for run in planned)
    if name != "exp5000":  # The test of the runbooks trains it, and holds it to its curves.
        env = env | optimizing_for(name) | sharing_compiled_programs()
        assert pinfold(root, "reproduce", name, env=env).json["verdict"] != "different"
    assert git(root, "status", "--porcelain") == ""


@pytest.mark.parametrize("name", [folder.name for folder in ON_LEVANTER])
def test_an_experiment_gives_its_committed_curves_on_its_own_pin(machine, name):
    root, index, env = machine
    index.requests.clear()
    assert_reproduces(root, name, env)
    assert index.names_asked | {BUILDER.name} == installed_by(root / "experiments" / name)


@pytest.mark.parametrize("name", [folder.name for folder in ON_TORCH])
def test_so_does_a_torch_experiment_and_it_resolves_behind_the_plain_index(machine, name, tmp_path):
    """A torch experiment reproduces its curves, and uv can resolve it from its CPU wheels alone.

    The install comes from the usual index, since another copy of each torch would take 8 GB.
    """
    root, *_ = machine
    folder = root / "experiments" / name
    assert_reproduces(root, name, {})
    (packages,) = folder.glob(".venv/lib/*/site-packages")
    installed = importlib.metadata.distributions(path=[str(packages)])
    wheels = [hollow_wheel(tmp_path, one) for one in installed if one.name != "pinfold"]
    (folder / "uv.lock").unlink()
    with Index([*cpu_wheels(ROOT, only=()), *wheels]) as plain:
        uv(folder, "sync", "--dry-run", env=plain.variables(tmp_path))
    assert plain.names_asked | {BUILDER.name} == installed_by(folder)


def test_the_frozen_exp75_has_its_published_size(machine):
    root, _, env = machine
    full = ["launch.py", "plan", "--scale", "full", "--json"]
    assert uv(root / "experiments/exp75", "run", *full, env=env).run["parameters"] == 1_471_374_336


def test_a_new_experiment(machine):
    root, _, env = machine
    notes = uv(root, "run", "pinfold", "new", "experiments/exp900", "--json", env=env).json["notes"]
    assert sum("packages are left out" in note for note in notes) == 2
    run = uv(root / "experiments/exp900", "run", *SMOKE, env=env).run
    assert run["state"] == "done" and "hf" in run["exports"]
    assert pinfold(root, "audit").json["findings"] == []


def test_the_frozen_exp75_meets_a_gained_file_a_replaced_one_and_an_extra(machine, tmp_path):
    root, index, env = machine
    folder, env = root / "experiments/exp75", env | {"JAX_PLATFORMS": ""}
    version, kept = Lock.read(folder).versions["six"], dict(index.files)

    def plan(*options, code=0):
        return uv(folder, "run", *options, *SMOKE, "plan", env=env, code=code)

    def offer(wheel):
        index.add(wheel)
        (folder / "uv.lock").unlink(missing_ok=True)
        uv(folder, "sync", "--reinstall-package", "six", env=env)

    try:
        offer(make_wheel(tmp_path, "six", version, tag="cp312-none-any", text="gained"))
        assert plan().run["id"] == "28da9fa99b680b10"
        uv(folder, "run", "python", "-c", "import six; six.PY3", env=env)
        assert "libtpu==" in plan("--extra", "tpu", code=2).json["error"]
        index.lose("six")
        offer(make_wheel(tmp_path, "six", version, tag="py2.py3-none-any", text="replaced"))
        assert f"six=={version}" in plan(code=2).json["error"]
    finally:
        index.files = kept


def test_reproduce_and_archive_take_their_packages_from_a_cache(machine, tmp_path):
    root, index, env = machine
    store, folder = tmp_path / "store", root / "experiments/exp108"
    env = env | sharing_compiled_programs()
    options = ["--only", "*1e-3", "--store", store, "--stop-at", 2]
    run = uv(folder, "run", *SMOKE, *options, env=env).run
    pinfold(root, "packages", "push", "exp108", "--to", store, env=env)
    index.requests.clear()
    env = env | {"PINFOLD_CACHE": str(tmp_path / "elsewhere")}
    assert pinfold(root, "reproduce", run["path"], env=env).run["verdict"] == "identical"
    archive = ["archive", "exp108", "--packages", store, "--output", tmp_path / "a.tar"]
    assert (
        pinfold(root, *archive, env=env).json["pin"]["tree"]
        == record(run["path"])["harness"]["tree"]
    )
    assert index.requests == []


def test_a_pull_needs_no_levanter_and_brings_it_back(machine, tmp_path):
    root, index, env = machine
    folder, kept = root / "experiments/exp75", dict(index.files)
    pinfold(root, "packages", "push", "exp75", "--to", tmp_path, env=env)
    shutil.rmtree(folder / ".venv", ignore_errors=True)
    try:
        index.lose("marin-levanter")
        light = ["run", "--no-project", "--with", "./lib", "pinfold", "packages", "pull", "exp75"]
        uv(root, *light, "--from", tmp_path, env=env)
        index.files = {}
        index.requests.clear()
        assert uv(folder, "run", *SMOKE, "plan", env=env).run["id"] == "28da9fa99b680b10"
        assert index.requests == []
    finally:
        index.files = kept
