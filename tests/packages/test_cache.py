"""A lab's own copy of the packages, in a folder and on a real S3 server."""

import base64
import shutil
import sys

import pytest

from pinfold.backends.bundle import make_bundle
from pinfold.backends.slurm.profile import SlurmCluster
from pinfold.nodes.train.spec.job import RunJob
from pinfold.project.locks.lock import BUILDER, Lock
from pinfold.project.packages.installing import install
from pinfold.project.packages.platforms import HERE, PLATFORMS
from pinfold.spec.job import Placement
from pinfold.store.location import Location
from support import tiny
from support.index import Index, make_wheel, sha256
from support.launching import call
from support.repos import replace_in, uv
from support.servers import free_port

pytestmark = pytest.mark.system


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return (
        str(tmp_path / "a lab's copy")
        if request.param == "folder"
        else request.getfixturevalue("s3")
    )


def no_index(tmp_path):
    nowhere = f"http://127.0.0.1:{free_port()}/simple"
    return {"UV_DEFAULT_INDEX": nowhere, "UV_CACHE_DIR": str(tmp_path / "empty")}


def report(outcome):
    (only,) = outcome.json["experiments"]
    return only


def test_after_a_pull_nothing_needs_the_index(lab, store, tmp_path):
    expected = lab.plan().run["id"]
    lab.index.requests.clear()
    pushed = report(lab.pinfold("packages", "push", "small", "--to", store))
    names = {package.name for package in Lock.read(lab.folder).needed_here()} | {BUILDER.name}
    pages = [path for path in lab.index.requests if path.startswith("/simple/")]
    assert lab.index.names_asked == names and len(pages) == len(pushed["copied"]) == len(names)
    wheel = lab.wheel()
    assert f"{sha256(wheel)}/{wheel.name}" in (Location.parse(store) / "packages").paths()

    lab.index.requests.clear()
    again = report(lab.pinfold("packages", "push", "small", "--to", store, "--accelerator", "gpu"))
    assert len(again["copied"]) == 2 and again["present"] == pushed["copied"]
    assert lab.index.names_asked == {"jax-cuda13-plugin", "nvidia-fake"}

    lab.forget()
    lab.index.lose(lab.package)
    lab.plan(code=1)
    lab.pinfold("packages", "pull", "small", "--from", store, "--accelerator", "gpu")
    run = lab.plan(env=no_index(tmp_path) | lab.with_a_gpu()).run
    assert (run["id"], run["hardware"]["platform"]) == (expected, "gpu")

    lab.forget()
    assert lab.plan().run["id"] == expected
    lab.pinfold("lock", "small", "--check")


def test_damage_is_named_and_never_installed(lab, tmp_path):
    store = tmp_path / "store"
    assert (
        "no package cache" in lab.pinfold("packages", "pull", "small", "--from", store, code=2).err
    )
    assert "--to" in lab.pinfold("packages", "push", "small", code=2).err
    lab.pinfold("packages", "push", "small", "--to", store)
    (kept,) = store.glob(f"packages/*/{lab.package}-*")
    shutil.copy(lab.wheel(text="damaged"), kept)
    missing = report(lab.pinfold("packages", "pull", "small", "--from", store, code=1))["missing"]
    assert list(missing) == [f"{lab.package}==1.0"] and str(kept) in missing[f"{lab.package}==1.0"]
    assert not list(lab.root.glob(f"shared/wheels/*{lab.package}*"))

    shutil.copy(kept, lab.root / "shared/wheels")
    lab.index.lose(lab.package)
    assert f"{lab.package}==1.0" in lab.plan(code=2).json["error"]


def test_check_names_what_is_on_neither(lab, tmp_path):
    store = tmp_path / "store"
    assert report(lab.pinfold("packages", "check", "small"))["missing"] == {}
    lab.pinfold("packages", "push", "small", "--to", store)
    lab.index.lose("libtpu")
    lab.index.lose(lab.package)
    lab.index.add(lab.wheel("nvidia-fake", text="replaced"))
    missing = report(lab.pinfold("packages", "check", "small", code=1))["missing"]
    assert set(missing) == {"libtpu==1.0", "nvidia-fake==1.0", f"{lab.package}==1.0"}
    assert "not locked" in missing["nvidia-fake==1.0"] and "refuses" in missing["libtpu==1.0"]

    lab.index.requests.clear()
    missing = report(lab.pinfold("packages", "check", "small", "--from", store, code=1))["missing"]
    assert set(missing) == {"libtpu==1.0", "nvidia-fake==1.0"} and len(lab.index.requests) == 3
    options = ["packages", "check", "small", "--from", store, "--accelerator", "cpu"]
    lab.pinfold(*options, env=no_index(tmp_path))
    pushing = ["packages", "push", "small", "--to", store, "--accelerator", "tpu"]
    assert list(report(lab.pinfold(*pushing, code=1))["missing"]) == ["libtpu==1.0"]


def test_a_named_platform_gets_its_own_wheels_and_what_uv_resolves_for_others(lab, tmp_path):
    tags = ["manylinux_2_17_x86_64", "manylinux_2_28_aarch64", "macosx_15_0_arm64", "win_amd64"]
    for tag in tags:
        lab.index.add(lab.wheel("native", tag=f"cp312-cp312-{tag}"))
    lab.index.add(lab.wheel("linuxonly", tag="py3-none-manylinux_2_17_x86_64"))
    added = '["pinfold", "native==1.0", "linuxonly==1.0 ; sys_platform == \'linux\'", '
    replace_in(lab.folder / "pyproject.toml", '["pinfold", ', added)
    notes = report(lab.pinfold("lock", "small"))["notes"]
    assert any("no file for linux-aarch64 of linuxonly" in note for note in notes)
    options = ["--to", tmp_path / "store", "--platform", "macos-arm64"]
    # This index has only Linux wheels of the real packages.
    pushed = report(lab.pinfold("packages", "push", "small", *options, code=1))
    assert [name for name in pushed["copied"] if name.startswith(("native", "linuxonly"))] == [
        "linuxonly-1.0-py3-none-manylinux_2_17_x86_64.whl",
        "native-1.0-cp312-cp312-macosx_15_0_arm64.whl",
    ]
    assert any(pin.startswith("numpy==") for pin in pushed["missing"])


def test_a_named_platform_gets_the_wheels_that_this_machine_passed_over(lab, tmp_path):
    wheels = [lab.wheel("native", tag=f"py3-none-manylinux_2_{n}_{HERE.machine}") for n in (17, 28)]
    for wheel in wheels:
        lab.index.add(wheel)
    replace_in(lab.folder / "pyproject.toml", '["pinfold", ', '["pinfold", "native==1.0", ')
    lab.pinfold("lock", "small")
    push = ["packages", "push", "small", "--to", tmp_path / "store"]
    assert wheels[1].name in report(lab.pinfold(*push))["copied"]
    assert report(lab.pinfold(*push, "--platform", f"linux-{HERE.machine}"))["copied"] == [
        wheels[0].name
    ]


def test_an_index_with_a_login_is_pushed_from_and_its_password_is_not_shown(lab, tmp_path):
    lab.index.authorization = f"Basic {base64.b64encode(b'lab:planted/0123').decode()}"
    env = {"UV_DEFAULT_INDEX": lab.index.url.replace("://", "://lab:planted%2F0123@")}
    outcome = lab.pinfold("packages", "push", "small", "--to", tmp_path / "store", env=env)
    assert lab.wheel().name in report(outcome)["copied"]
    assert "planted" not in outcome.out + outcome.err


def test_which_files_suit_a_platform():
    tags = (
        "cp311-cp311-linux_x86_64 cp39-abi3-manylinux2014_x86_64 cp312-cp312-musllinux_1_2_x86_64"
    )
    names = [f"a-1-{tag}.whl" for tag in [*tags.split(), "py2.py3-none-any"]] + ["a-1.tar.gz"]
    assert PLATFORMS["linux-x86_64"].choose(names) == [names[1], names[3]]
    assert PLATFORMS["linux-aarch64"].choose(names) == [names[3]]
    assert PLATFORMS["macos-arm64"].choose([names[1], names[4]]) == [names[4]]
    assert HERE.choose([names[3], "a-1-cp312-none-any.whl"]) == ["a-1-cp312-none-any.whl"]


def test_a_node_installs_from_the_cache_with_no_index_or_names_what_it_lacks(lab, store, tmp_path):
    lab.pinfold("packages", "push", "small", "--to", store)
    cluster, lock = SlurmCluster(packages=store), Lock.read(lab.folder)

    def start(platform):
        """The job's own script, up to where it would start the worker."""
        placement, runs = Placement(platform=platform), str(tmp_path / "runs")
        job = RunJob(id="0" * 16, store=runs, run=tiny.tiny_run(), header={}, placement=placement)
        files, folder = make_bundle(job, cluster, lock).files, tmp_path / platform
        for name, content in files.items():
            assert b"testsecret" not in content
            (Location.parse(folder) / name).write(content)
        script = files["start.sh"].decode().rpartition("\nexec ")[0]
        probe = f'\n"$python" -c "import {lab.package}, pinfold; print({lab.package}.TEXT)"'
        # With uv's usual retries, as on a node: an S3 server may drop a connection.
        env = lab.env | no_index(tmp_path) | {"UV_HTTP_RETRIES": "3"}
        return call(["bash", "-c", script + probe], folder, env)

    assert start("cpu").expect(0).out == "locked\n"
    failed = start("tpu").expect(1).err.splitlines()[-1]
    assert failed.startswith("pinfold: Could not install") and "cache lacks libtpu" in failed


@pytest.mark.parametrize("source", ["index", "links"])
def test_a_second_environment_unpacks_no_wheel_again(tmp_path, monkeypatch, source):
    wheel = make_wheel(tmp_path, "large")
    lock = Lock.parse(f"large==1.0 --hash=sha256:{sha256(wheel)}\n", "requirements.lock")
    links = [f"{wheel.as_uri()}#sha256={sha256(wheel)}"] if source == "links" else []
    with Index([wheel]) as index:
        for name, value in index.variables(tmp_path).items():
            monkeypatch.setenv(name, value)
        for name in ("first", "second"):
            uv(tmp_path, "venv", "--python", sys.executable, name)
            assert install(tmp_path, tmp_path / name, lock.packages, links) is None
    assert len(list(tmp_path.glob("uv-cache/archive-*/*/large.py"))) == 1
