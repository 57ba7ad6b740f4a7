"""Real programs from conda-forge, and second environments with a Python of their own."""

import shutil
import tarfile

import pytest

import pinfold as pf
from pinfold.project.locks.lock import Lock
from support import tiny
from support.lab import (
    WORKING_COPY,
    Pinned,
    clone,
    files_of,
    launch_file,
    new_lab,
    record_of,
    without_a_network,
    write,
)
from support.launching import switch_to_numpy
from support.repos import commit, git, pinfold, replace_in, uv
from support.servers import slurm_cluster

pytestmark = pytest.mark.system
SETTINGS = """
[tool.pinfold.tools]
jq = "1.6"

[tool.pinfold.environments.old]
python = "3.10"
dependencies = ["numpy<2"]
"""
MODULES = {
    "rows.jsonl": '{"n": 1}\n{"n": 2}',
    "mine.py": """
        import subprocess

        from labkit.text import greeting

        def query(out, rows):
            for name, arguments in (("version", ["--version"]), ("sum", ["-s", "map(.n) | add", rows])):
                (out / name).write_bytes(subprocess.check_output(["jq", *arguments]))
            (out / "text").write_text(greeting())

        def undeclared(out):
            subprocess.run(["jq", "--version"], check=True)
    """,  # noqa: E501
    "older.py": """
        import subprocess
        import sys

        import numpy
        from labkit import _fast

        def baseline(out):
            child = [sys.executable, "-c", "from labkit import _fast; print(_fast.answer())"]
            answer = int(subprocess.check_output(child))
            return {"python": sys.version_info.minor, "numpy": int(numpy.__version__[0]), "answer": answer}

        def double(rows):
            for row in rows:
                yield {"n": 2 * row["n"], "python": sys.version_info.minor}

        def peek(out, path: str):
            open(path).read()
    """,  # noqa: E501
}
BODY = """
    doubled = pf.Map(name="doubled", function="older:double", source="rows.jsonl", environment="old")
    return [
        own("query", inputs={"rows": "rows.jsonl"}, tools=["jq"]),
        own("baseline", "older", environment="old"),
        doubled,
    ]
"""  # noqa: E501


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    root = new_lab(tmp_path_factory.mktemp("programs") / "repo")
    experiment = Pinned.create(root, "two", BODY, MODULES, SETTINGS)
    uv(experiment.folder, "add", "--frozen", "../../shared/packages/labkit")
    experiment.lock()
    commit(root, "Add an experiment")
    return root


@pytest.fixture
def two(origin, tmp_path):
    return Pinned(clone(origin, tmp_path / "repo") / "experiments/two")


def assert_right(nodes):
    assert files_of(nodes["query"]) == {"version": b"jq-1.6\n", "sum": b"3\n", "text": b"hello!"}
    assert nodes["baseline"]["final"] == {"python": 10, "numpy": 1, "answer": 42}
    assert files_of(nodes["doubled"]) == {
        "rows.jsonl": b'{"n": 2, "python": 10}\n{"n": 4, "python": 10}\n'
    }


def test_a_node_gets_the_locked_versions_and_only_their_changes_rerun_it(two, tmp_path):
    cache = {"PINFOLD_CACHE": str(tmp_path / "cache")}
    two.launch("plan", env=cache)
    assert not list(tmp_path.glob("cache/programs/*")), "only a worker installs anything"
    two.launch("--only", "query", env=cache)
    assert not list(tmp_path.glob("cache/environments/*/env/lib/python3.10"))
    assert_right(first := two.nodes(env=cache))
    assert record_of(first["query"])["inputs"]["tools.jq"].startswith("conda: jq 1.6 ")
    assert [record_of(node)["guard"]["denied"] for node in first.values()] == [[]] * 3
    assert "://" not in (two.folder / "requirements.lock").read_text()
    assert pinfold(two.root, "audit").json["findings"] == []

    def moved():
        return {n for n, node in two.nodes("plan").items() if node["id"] != first[n]["id"]}

    replace_in(two.folder / "pyproject.toml", 'jq = "1.6"', 'jq = "1.8.*"')
    assert "disagree on jq" in two.launch("plan", code=2).err
    assert pinfold(two.root, "audit", code=1).json["findings"][0]["rule"] == "lock-mismatch"
    two.lock()
    assert moved() == {"query"}
    assert files_of(two.nodes("--only", "query")["query"])["version"].startswith(b"jq-1.8")
    assert pinfold(two.root, "reproduce", first["query"]["path"]).json["verdict"] == "identical"
    git(two.root, "checkout", ".")
    replace_in(two.folder / "pyproject.toml", '["numpy<2"]', '["numpy<1.26"]')
    two.lock()
    assert moved() == {"baseline", "doubled"}


def test_the_guard_holds_in_a_second_environment_and_for_a_tool_that_is_not_declared(two):
    secret = two.root / "README.md"
    body = f"""
        peek = own("peek", "older", environment="old", options={{"path": "{secret}"}})
        return [peek, own("undeclared")]
    """
    write(two.folder, {"launch.py": launch_file(body)})
    failed = two.nodes(code=1)
    assert f"may not read {secret}" in failed["peek"]["message"]
    assert "jq" in failed["undeclared"]["message"]


def test_what_cannot_be_locked_or_run_is_named_before_any_job(two):
    manifest, lock = two.folder / "pyproject.toml", two.folder / "requirements.lock"
    for old, new, message in [
        ('jq = "1.6"', 'jq = "99"', "jq 99.* cannot be locked from conda-forge"),
        ('jq = "1.6"', "jq = 1.6", 'as in jq = "1.8.*"'),
        ("pinfold.tools]", "pinfold.tool]", "Did you mean 'tools'?"),
        ('python = "3.10"', "python = 3.10", "python in quotes"),
        ('["numpy<2"]', '["numpy>=2.5"]', "In the environment old"),
    ]:
        replace_in(manifest, old, new)
        assert message in two.lock(code=2).err
        assert git(two.root, "diff", "--name-only") == "experiments/two/pyproject.toml"
        git(two.root, "checkout", ".")

    locked = Lock.read(two.folder)
    files = locked.entries["tools"]["jq"]["files"]
    locked.entries["tools"]["jq"]["files"] = {"macos-arm64": next(iter(files.values()))}
    lock.write_text(str(locked))
    assert "jq 1.6 is locked for macos-arm64, and not for linux" in two.launch("plan", code=2).err
    git(two.root, "checkout", ".")
    replace_in(two.folder / "launch.py", '"older", environment="old"', '"older", environment="olb"')
    assert "Did you mean 'old'?" in two.launch("plan", code=2).err
    git(two.root, "checkout", ".")
    replace_in(two.folder / "launch.py", '"older:double",', '"older:double", batches=True,')
    assert "its environment needs pyarrow" in two.launch("plan", code=2).err
    replace_in(two.folder / "launch.py", '["jq"]', '["jqq"]')
    assert "Did you mean 'jq'?" in two.launch("plan", code=2).err
    assert not (two.folder / "runs").exists()


def test_a_runs_own_functions_get_the_tools_and_the_package_also_as_a_working_copy(two):
    ideas = """
        import subprocess

        from labkit.text import greeting

        def rate(step, steps):
            return 1 / len(greeting())

        def same(row, *_, **__):
            assert subprocess.check_output(["jq", "--version"]) == b"jq-1.6\\n" and greeting()
            return row
    """
    own = {"schedule": pf.Schedule(function="ideas:rate"), "train.steps": 2}
    own["data.transform"] = pf.Transform(function="ideas:same", tools=["jq"])
    run = tiny.tiny_run().override(own)
    tiny.write_data(two.folder)
    body = f"return [pf.Run.from_dict({run.to_dict()})]"
    write(two.folder, {"ideas.py": ideas, "launch.py": launch_file(body)})
    switch_to_numpy(two.folder)
    pinned = two.launch().run
    assert pinned["final"]["train/lr"] == pytest.approx(run.optimizer.lr / 6)
    two.launch("inspect")

    write(two.root / "shared/packages/labkit", {"labkit/word.txt": "hey"})
    assert "Leave out --detach" in two.launch("--detach", with_uv=WORKING_COPY, code=2).err
    tried = two.launch(with_uv=WORKING_COPY).run
    assert tried["final"]["train/lr"] == pytest.approx(run.optimizer.lr / 4) and tried["dirty"]
    assert record_of(tried)["guard"]["denied"] == []


def test_an_archive_outlives_the_index_and_the_channel(two, tmp_path):
    planned = two.nodes("plan")
    pinfold(two.root, "archive", "two", "--output", tmp_path / "two.tar")
    shutil.rmtree(two.root)
    with tarfile.open(tmp_path / "two.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    again = Pinned(tmp_path / "two/experiments/two").nodes(env=without_a_network(tmp_path))
    assert_right(again)
    assert [node["id"] for node in again.values()] == [node["id"] for node in planned.values()]


def test_slurms_nodes_install_everything_from_the_package_cache(two, tmp_path):
    store, offline = tmp_path / "store", without_a_network(tmp_path)
    pinfold(two.root, "packages", "push", "two", "--to", store)
    pinfold(two.root, "packages", "check", "two", "--from", store, env=offline)
    planned = two.nodes("plan")
    (profile := tmp_path / "slurm.toml").write_text('backend = "slurm"\ncpus = 1\n')
    with slurm_cluster(accounting=False) as slurm:
        options = ["--cluster", profile, "--store", store]
        made = two.nodes(*options, env=slurm | offline, with_uv=["--no-sync"])
    assert_right(made)
    assert [node["id"] for node in made.values()] == [node["id"] for node in planned.values()]
    assert all(node["job"] for node in made.values())

    (pushed,) = store.glob("packages/*/jq-*")
    pushed.write_bytes(b"another file")
    elsewhere = offline | {"PINFOLD_CACHE": str(tmp_path / "another cache")}
    failed = two.launch(
        "--only",
        "query",
        "--cluster",
        write_profile(tmp_path, store),
        code=1,
        env=elsewhere,
        with_uv=["--no-sync"],
    )
    assert "does not have the hash that is locked" in failed.out


def write_profile(folder, store):
    (profile := folder / "local.toml").write_text(f'backend = "local"\npackages = "{store}"\n')
    return profile
