"""What an index may do to a locked experiment, with real uv."""

import tomllib

import pytest

from pinfold.project.locks.lock import Lock
from pinfold.project.packages.accelerators import extras_in
from pinfold.project.prologue import _only_watches, _trains_here
from support import ROOT
from support.index import sha256
from support.repos import replace_in

pytestmark = pytest.mark.system
ACCELERATORS_OWN = {"jax-cuda13-plugin", "nvidia-fake", "libtpu"}


def test_a_cpu_run_asks_for_no_accelerators_package_and_a_yanked_version_still_runs(lab):
    lab.index.yanked = {lab.wheel().name}
    outcome = lab.plan()
    assert (outcome.run["name"], outcome.run["hardware"]["platform"]) == ("locked", "cpu")
    assert lab.package in lab.index.names_asked and not lab.index.names_asked & ACCELERATORS_OWN
    assert "again" not in outcome.err
    lab.index.requests.clear()
    lab.plan()
    assert lab.index.requests == []


@pytest.mark.parametrize("gives_hashes", [True, False])
def test_a_gained_file_is_passed_over_and_a_replaced_one_never_runs(lab, gives_hashes):
    expected, lock = lab.plan().run["id"], (lab.folder / "requirements.lock").read_bytes()
    lab.index.gives_hashes = gives_hashes
    lab.index.add(lab.wheel(tag="cp312-none-any", text="gained"))  # uv prefers this one.
    lab.forget()
    assert [lab.plan().run[key] for key in ("name", "id")] == ["locked", expected]
    lab.pinfold("lock", "small", "--check")

    lab.index.lose(lab.package)
    lab.index.add(lab.wheel(text="replaced"))
    lab.forget()
    assert f"{lab.package}==1.0" in lab.plan(code=2).json["error"]
    lab.pinfold("lock", "small")
    assert (lab.folder / "requirements.lock").read_bytes() == lock

    # uv keeps the replaced file, which has the right version, and derives a blameless uv.lock.
    lab.index.add(lab.wheel())
    lab.index.gives_hashes = True
    (lab.folder / "uv.lock").unlink(missing_ok=True)
    assert lab.plan().run["name"] == "locked"


def test_a_hash_counts_only_for_its_own_package(lab):
    other = lab.wheel(text="other")
    lab.index.add(other)
    replace_in(lab.folder / "requirements.lock", sha256(lab.wheel("libtpu")), sha256(other))
    assert f"{lab.package}==1.0" in lab.plan(code=2).json["error"]


def test_an_index_with_no_hashes_still_gives_a_lock_with_them(lab):
    lab.index.gives_hashes = False
    lab.index.add(added := lab.wheel("added"))
    replace_in(lab.folder / "pyproject.toml", '["pinfold", ', '["pinfold", "added==1.0", ')
    lab.pinfold("lock", "small")
    (entry,) = (package for package in Lock.read(lab.folder).packages if package.name == "added")
    assert entry.hashes == (f"sha256:{sha256(added)}",)


def test_a_gpu_gets_its_packages_by_hash_with_no_flag(lab):
    gpu, on_a_cpu = lab.with_a_gpu(), lab.plan().run
    lab.index.add(lab.wheel("nvidia-fake", text="replaced"))
    error = lab.plan(env=gpu, code=1).json["error"]
    assert "nvidia-fake==1.0" in error and not lab.installed("nvidia_fake")
    lab.index.lose("nvidia-fake")
    assert "nvidia-fake was not found" in lab.plan(env=gpu, code=1).json["error"]
    lab.uv("run", "launch.py", "status", env=gpu)
    assert lab.plan(env=gpu | {"JAX_PLATFORMS": "cpu"}).run["hardware"]["platform"] == "cpu"

    lab.index.add(lab.wheel("nvidia-fake"))
    run = lab.plan(env=gpu).run
    assert (run["hardware"]["platform"], run["id"]) == ("gpu", on_a_cpu["id"])
    assert lab.installed("nvidia_fake") and not lab.installed("libtpu")


def test_the_doctor_installs_the_gpus_packages_before_it_looks(lab):
    lab.uv("run", "pinfold", "doctor", "--only", "store", env=lab.with_a_gpu())
    assert lab.installed("nvidia_fake")


def test_an_extra_never_ends_in_a_silent_cpu_run(lab):
    for extra, package in (("gpu", "jax-cuda13-plugin"), ("tpu", "libtpu")):
        error = lab.uv("run", "--extra", extra, "launch.py", "--json", code=2).json["error"]
        assert f"--extra {extra} asks for" in error and f"{package}==1.0" in error
    assert not (lab.folder / "runs").exists()
    assert "overrules --extra gpu" in lab.plan("--extra=gpu", env={"JAX_PLATFORMS": "cpu"}).err
    lab.uv("run", "--extra", "gpu", "launch.py", "plan", "--cluster", "slurm")
    assert lab.plan("--extra", "gpu", env=lab.with_a_gpu()).run["hardware"]["platform"] == "gpu"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("uv run --extra gpu launch.py", ["gpu"]),
        ("uv run --extra=plots,TPU python launch.py", ["tpu"]),
        ("uv run launch.py --extra gpu", []),
        ("uv run pinfold archive exp108 --extra gpu", []),
        ("uv run --all-extras launch.py", ["gpu", "tpu"]),
    ],
)
def test_only_uvs_own_extras_count(command, expected, monkeypatch):
    monkeypatch.setattr("pinfold.project.packages.accelerators.is_present", lambda _: False)
    assert extras_in(command.split()) == expected


def test_a_refused_accelerator_keeps_its_entries_or_is_left_out(lab):
    before = Lock.read(lab.folder)
    for name in ("libtpu", "jax-cuda13-plugin"):
        lab.index.lose(name)
    for options in (["--check"], ["--upgrade"]):
        (report,) = lab.pinfold("lock", "small", *options).json["experiments"]
        assert Lock.read(lab.folder) == before and not report["changed"]
        kept = [note for note in report["notes"] if "keep their earlier entries" in note]
        assert len(kept) == 2 and "libtpu was not found" in kept[1]

    replace_in(lab.folder / "pyproject.toml", '    "libtpu==1.0",\n]\n', '    "libtpu==2.0",\n]\n')
    (report,) = lab.pinfold("lock", "small").json["experiments"]
    assert any("tpu packages are left out" in note for note in report["notes"])
    assert {package.extra for package in Lock.read(lab.folder).packages} == {None, "gpu"}
    assert lab.pinfold("audit").json["findings"] == []
    problems = lab.uv("run", "launch.py", "plan", "--cluster", "tpu-v5p-8", "--json").run[
        "problems"
    ]
    assert any("can drive a TPU" in problem for problem in problems)

    lab.index.add(lab.wheel("libtpu", version="2.0", requires=[f"{lab.package}>1"]))
    lab.index.add(lab.wheel(version="2.0"))
    assert "cannot be met" in lab.pinfold("lock", "small", code=2).err


def test_a_package_that_a_cpu_comes_to_need_is_locked_with_what_it_needs(lab):
    lab.index.add(lab.wheel("kernels"))
    replace_in(lab.folder / "pyproject.toml", "\ngpu = []", '\ngpu = ["kernels==1.0"]')
    lab.pinfold("lock", "small")
    lab.index.lose("kernels")
    replace_in(lab.folder / "pyproject.toml", '["pinfold", ', '["pinfold", "jax-cuda13-plugin", ')
    lab.pinfold("lock", "small")
    extras = {package.name: package.extra for package in Lock.read(lab.folder).packages}
    assert [extras[n] for n in ("jax-cuda13-plugin", "nvidia-fake", "kernels")] == [
        None,
        None,
        "gpu",
    ]


@pytest.mark.parametrize(
    ("given", "watches", "is_here"),
    [
        ("--json status --cluster=slurm", True, False),
        ("--scale smoke stop --cluster iris-local", True, True),
        ("--suffix report --cluster local", False, True),
        ("--store logs", False, True),
    ],
)
def test_what_the_prologue_reads_of_an_old_launchers_arguments(given, watches, is_here):
    assert (_only_watches(given.split()), _trains_here(ROOT, given.split())) == (watches, is_here)


def test_a_dependency_group_is_locked_as_the_advice_says(lab):
    lab.index.add(lab.wheel("seaborn"))
    lab.uv("add", "--group", "plots", "seaborn==1.0")
    assert "run `uv run pinfold lock`" in lab.plan(code=2).err
    lab.uv("run", "pinfold", "lock")
    lab.plan()
    (entry,) = (package for package in Lock.read(lab.folder).packages if package.name == "seaborn")
    assert entry.extra == "group-plots" and entry.hashes and not entry.applies()
    lab.forget()
    lab.plan()
    assert not lab.installed("seaborn")
    lab.plan("--group", "plots")
    assert lab.installed("seaborn")


def test_a_releases_manifest_is_mended_with_its_lock_untouched(lab):
    manifest = lab.folder / "pyproject.toml"
    written = tomllib.loads(manifest.read_text())
    replace_in(manifest, "\ntpu = []", '\ntpu = ["libtpu==1.0"]')
    replace_in(manifest, "\nfind-links", '\nexclude-newer = "2026-12-25T18:11:13Z"\nfind-links')
    replace_in(manifest, "[tool.uv]\n", "[tool.pinfold]\nfrozen = true\n\n[tool.uv]\n")
    found = lab.pinfold("audit", code=1).json["findings"]
    assert [one["rule"] for one in found] == ["needs-index"] * 2
    assert "--manifest-only" in found[0]["fix"]
    lock = (lab.folder / "requirements.lock").read_bytes()
    lab.pinfold("lock", "small", "--manifest-only")
    written["tool"]["pinfold"]["frozen"] = True
    assert tomllib.loads(manifest.read_text()) == written and lab.index.requests == []
    assert (lab.folder / "requirements.lock").read_bytes() == lock
