"""Every project starts behind a plain index with only its CPU wheels, from an empty uv cache."""

import shutil

import pytest

from pinfold.project.lock import BUILDER, Lock
from pinfold.project.project import experiment_folders
from pinfold.project.results import read_outcome, read_results
from pinfold.project.verdict import compare_sweeps
from pinfold.store.runs import NodeFolder
from support import ROOT
from support.disk import room
from support.index import Index, cpu_wheels, make_wheel
from support.launching import record
from support.repos import copy_with_history, git, pinfold, uv

pytestmark = pytest.mark.system
NAMES = [folder.name for folder in experiment_folders(ROOT)]
SMOKE = ["launch.py", "--scale", "smoke", "--json"]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with (
        room(tmp_path_factory.mktemp("fresh"), gb=25) as scratch,
        pytest.MonkeyPatch.context() as patch,
    ):
        # The wheels of two builds of torch must not outlast these tests in the shared cache.
        patch.setenv("PINFOLD_CACHE", str(scratch / "cache"))
        with Index(cpu_wheels(ROOT, *experiment_folders(ROOT))) as index:
            yield copy_with_history(scratch / "pinfold"), index, index.variables(scratch)


def installed_by(folder):
    return {package.name for package in Lock.read(folder).needed_here()} | {BUILDER.name}


def test_the_root_project(machine):
    root, index, env = machine
    index.requests.clear()
    assert uv(root, "run", "pinfold", "audit", "--json", env=env).json["findings"] == []
    assert index.names_asked == installed_by(root)


@pytest.mark.parametrize("name", NAMES)
def test_an_experiment_gives_a_committed_curve_on_its_own_pin(machine, name):
    root, index, env = machine
    folder = root / "experiments" / name
    index.requests.clear()
    first, *_ = read_results(folder, "smoke")
    run = uv(folder, "run", *SMOKE, "--only", first["name"], env=env).run
    (verdict,) = compare_sweeps([first], [read_outcome(NodeFolder.open(run["path"]))], None, False)
    assert verdict.verdict != "different" and not run["dirty"], verdict
    assert index.names_asked | {BUILDER.name} == installed_by(folder)
    assert git(root, "status", "--porcelain") == ""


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
    env = env | {"PINFOLD_CACHE": str(tmp_path / "pushing")}
    options = ["--only", "*1e-3", "--store", store, "--stop-at", 2]
    run = uv(folder, "run", *SMOKE, *options, env=env).run
    pinfold(root, "packages", "push", "exp108", "--to", store, env=env)
    index.requests.clear()
    env |= {"PINFOLD_CACHE": str(tmp_path / "elsewhere")}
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
