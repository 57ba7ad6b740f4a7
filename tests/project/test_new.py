"""`pinfold new` outside any checkout, and the archive of what it makes."""

import json
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

from support.launching import call, record, sharing_compiled_programs, switch_to_numpy
from support.repos import fresh_monorepo, git, pinfold, uv

pytestmark = pytest.mark.system
SMOKE = ["run", "launch.py", "--scale", "smoke", "--json"]


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    return fresh_monorepo(tmp_path_factory.mktemp("new") / "repo")


def made_by(source, folder):
    """An experiment made by a pinfold that was installed from a source, with no extras."""
    uv(folder, "venv", "--python", sys.executable, "tool")
    uv(folder, "pip", "install", "--python", "tool/bin/python", source)
    call([folder / "tool/bin/pinfold", "new", "my trial"], folder).expect(0)
    assert pinfold(folder / "my trial", "audit").json["findings"] == []
    return folder / "my trial"


def source_of(experiment):
    manifest = tomllib.loads((experiment / "pyproject.toml").read_text())
    return manifest["tool"]["uv"]["sources"]["pinfold"]


def test_from_a_wheel(origin, tmp_path):
    uv(origin, "build", "--wheel", "lib", "--out-dir", tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    experiment = made_by(wheel, tmp_path)
    assert (experiment / source_of(experiment)["path"]).read_bytes() == wheel.read_bytes()
    wheel.unlink()
    switch_to_numpy(experiment)  # The runbooks train the same template with Levanter.
    run = uv(experiment, *SMOKE).run
    assert (run["state"], run["dirty"]) == ("done", False)


def test_with_torch_on_another_family(origin):
    pinfold(origin, "new", "experiments/exp901", "--engine", "torch")
    experiment = origin / "experiments/exp901"
    assert "marin-levanter" not in (experiment / "requirements.lock").read_text()
    run = uv(experiment, *SMOKE, "--set", "model.architecture=gpt_neox").run
    assert "hf" in run["exports"]
    options = [*SMOKE[2:], "--model", f"{run['path']}/hf"]
    assert uv(experiment, *SMOKE[:2], *options, "--set", "lora.rank=2").run["state"] == "done"
    again = uv(experiment, "run", "python", "-X", "importtime", "launch.py", "plan", *options)
    assert again.run["parameters"] == run["parameters"] and " torch\n" not in again.err


def test_from_a_git_url(origin, tmp_path):
    experiment = made_by(f"git+{origin.as_uri()}#subdirectory=lib", tmp_path)
    rev = git(origin, "rev-parse", "HEAD")
    assert source_of(experiment) == {"git": origin.as_uri(), "rev": rev, "subdirectory": "lib"}
    switch_to_numpy(experiment)
    assert uv(experiment, *SMOKE).run["state"] == "done"


def test_a_copy_has_the_originals_runs_wherever_it_lies(origin, tmp_path):
    def plans(folder):
        return uv(folder, *SMOKE, "plan").runs

    original = plans(origin / "experiments/exp108")
    pinfold(origin, "new", "experiments/exp900", "--from", "exp108")
    assert [run["id"] for run in plans(origin / "experiments/exp900")] == [
        r["id"] for r in original
    ]
    assert not (origin / "experiments/exp900/results").exists()
    pinfold(origin, "new", tmp_path / "outside", "--from", "exp108")
    assert plans(tmp_path / "outside")[0]["inputs"]["train"] == original[0]["inputs"]["train"]


def test_a_failure_leaves_nothing_behind(origin, tmp_path):
    assert "exists already" in pinfold(origin, "new", "experiments/exp108", code=2).err
    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "empty")}
    done = call([Path(sys.executable).with_name("pinfold"), "new", "a/b"], tmp_path, offline)
    assert done.code and "Traceback" not in done.err and not (tmp_path / "a").exists()


def test_an_archive_trains_with_no_network_no_history_and_an_empty_cache(origin, tmp_path):
    isolate = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs a network namespace")
    folder = origin / "experiments/exp108"
    token = {"HF_TOKEN": "planted-0123456789"}
    (folder / ".env").write_text(f"HF_TOKEN={token['HF_TOKEN']}")
    (folder / "notes.txt").write_text(token["HF_TOKEN"])
    options = ["archive", "exp108", "--output", tmp_path / "a.tar"]
    assert (
        "notes.txt holds the value of HF_TOKEN" in pinfold(origin, *options, env=token, code=2).err
    )
    (folder / "notes.txt").unlink()
    summary = pinfold(origin, *options, env=token).json
    assert list(summary["left_out"].values()) == ["it is remote"] * 2
    assert token["HF_TOKEN"].encode() not in (tmp_path / "a.tar").read_bytes()
    with tarfile.open(tmp_path / "a.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    assert json.loads((tmp_path / "exp108/archive.json").read_text())["format"] == 1

    empty = {"UV_CACHE_DIR": str(tmp_path / "uv"), "PINFOLD_CACHE": str(tmp_path / "cache")}
    empty |= sharing_compiled_programs()
    command = [*isolate, "uv", *SMOKE, "--only", "*1e-3"]
    run = call(command, tmp_path / summary["folder"], empty).expect(0).run
    assert (run["state"], run["id"]) == ("done", summary["ids"]["smoke"][run["name"]])
    assert record(run["path"])["harness"]["tree"] == summary["pin"]["tree"]

    small = pinfold(origin, "archive", "exp108", "--output", tmp_path / "b.tar", "--max-data", 0.2)
    (left,) = [path for path, why in small.json["left_out"].items() if "--max-data" in why]
    with tarfile.open(tmp_path / "b.tar") as archive:
        assert left.endswith("train.jsonl.gz") and f"exp108/{left}" not in archive.getnames()
