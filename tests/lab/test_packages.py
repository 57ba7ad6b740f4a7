"""A lab's own package, with a compiled extension, through real git and uv."""

import shutil
import tarfile

import pytest

from pinfold.project.locks.lock import Lock
from support.lab import (
    WORKING_COPY,
    Pinned,
    clone,
    files_of,
    new_lab,
    record_of,
    without_a_network,
    write,
)
from support.repos import commit, git, pinfold, replace_in, uv

pytestmark = pytest.mark.system
MODULES = {
    "words.py": """
        from labkit.text import greeting

        def greet(out):
            (out / "text").write_text(greeting())
    """,
    "sums.py": """
        from labkit import _fast

        def answer(out):
            return {"eval/answer": _fast.answer()}
    """,
    "mine.py": "def plain(out):\n    (out / 'text').write_text('plain')",
}
BODY = 'return [own("greet", "words"), own("answer", "sums"), own("plain")]'


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    root = new_lab(tmp_path_factory.mktemp("packages") / "repo")
    experiment = Pinned.create(root, "one", BODY, MODULES)
    experiment.lock()
    uv(experiment.folder, "add", "--no-sync", "../../shared/packages/labkit")
    assert "is not pinned" in pinfold(root, "audit", code=1).json["findings"][0]["message"]
    experiment.lock()
    commit(root, "Add an experiment")
    return root


@pytest.fixture
def one(origin, tmp_path):
    return Pinned(clone(origin, tmp_path / "repo") / "experiments/one")


def edit(one, file, old, new):
    replace_in(one.root / "shared/packages/labkit" / file, old, new)


def ids(nodes):
    return {name: node["id"] for name, node in nodes.items()}


def moved(before, after):
    return {name for name in before if before[name]["id"] != after[name]["id"]}


def test_an_edit_reaches_an_experiment_only_with_a_bump_that_names_what_it_reruns(one):
    first = one.nodes()
    pinned = git(one.root, "rev-parse", "HEAD^")
    assert files_of(first["greet"]) == {"text": b"hello!"}
    assert first["answer"]["final"] == {"eval/answer": 42}
    greet = record_of(first["greet"])
    assert greet["lab"]["labkit"]["rev"] == pinned and greet["guard"]["denied"] == []
    assert sorted(greet["imports"]["lab"]) == [
        f"labkit/{name}" for name in ("__init__.py", "marks.py", "text.py", "word.txt")
    ]
    assert "six" in greet["imports"]["packages"] and "lab" not in record_of(first["plain"])
    assert one.lock("--check").json["experiments"][0]["changed"] is False

    edit(one, "labkit/unused.py", "1", "2")
    assert "uncommitted" in pinfold(one.root, "bump", "one", "--package", "labkit", code=2).err
    harmless = commit(one.root, "Edit what no node imports")
    edit(one, "labkit/marks.py", "!", "?")
    culprit = commit(one.root, "Ask")
    edit(one, "labkit/unused.py", "2", "3")
    commit(one.root, "Edit it again")
    one.lock()
    assert git(one.root, "status", "--porcelain") == ""
    assert pinfold(one.root, "audit").json["packages"] == {"labkit": {pinned: ["one"]}}

    report = one.bump("--package", "labkit", "--bisect", code=1)
    assert (report["reruns"], report["other_outputs"]) == (["greet"], ["greet"])
    assert report["changes"] == {"labkit": ["labkit/marks.py", "labkit/unused.py"]}
    assert report["culprit"] == f"{culprit} (Ask)"
    assert git(one.root, "status", "--porcelain") == ""

    report = one.bump("--package", f"labkit@{harmless}")
    assert report["changed"] and report["reruns"] == []
    assert ids(one.nodes("plan")) == ids(first)
    one.lock("--upgrade-package", "labkit")
    planned = one.nodes("plan")
    assert moved(first, planned) == {"greet"} and "labkit/marks.py" in planned["greet"]["why"][0]
    assert pinfold(one.root, "reproduce", first["greet"]["path"]).json["verdict"] == "identical"


def test_a_working_copy_is_compiled_anew_and_marked_in_the_record(one):
    pinned = one.nodes("plan")
    edit(one, "fast.c", "42", "43")
    tried = one.nodes(with_uv=WORKING_COPY)
    assert moved(pinned, tried) == {"answer"} and tried["answer"]["final"] == {"eval/answer": 43}
    assert record_of(tried["answer"])["lab"]["labkit"]["dirty"] and tried["answer"]["dirty"]
    assert not tried["plain"]["dirty"]
    edit(one, "fast.c", "43", "44")
    assert one.nodes(with_uv=WORKING_COPY)["answer"]["final"] == {"eval/answer": 44}
    assert pinfold(one.root, "reproduce", tried["answer"]["path"]).json["verdict"] == "identical"
    assert one.nodes()["answer"]["final"] == {"eval/answer": 42}

    (installed,) = one.folder.glob(".venv/lib/*/site-packages/labkit/marks.py")
    installed.unlink()  # It is a hard link into uv's cache.
    installed.write_text('MARK = "."\n')
    assert "has been edited: labkit/marks.py" in one.launch(code=2).err


def test_a_git_dependency_is_fixed_by_commit_and_all_rebuilds_from_an_archive(one, tmp_path):
    other = tmp_path / "other"
    manifest = """
        [build-system]
        requires = ["flit_core>=4,<5"]
        build-backend = "flit_core.buildapi"

        [project]
        name = "farkit"
        version = "1"
        description = "From another repository"
    """
    write(other, {"pyproject.toml": manifest, "farkit.py": "DISTANCE = 1"})
    git(other, "init", "-q", "-b", "trunk")
    first = commit(other, "Start")
    # labkit needs it, and the experiment only learns of it through labkit.
    edit(one, "pyproject.toml", '["six"]', '["six", "farkit"]')
    with (one.root / "shared/packages/labkit/pyproject.toml").open("a") as file:
        file.write(
            f'[tool.uv.sources]\nfarkit = {{ git = "{other.as_uri()}", branch = "trunk" }}\n'
        )
    write(one.folder, {"mine.py": "import farkit\ndef plain(out): return {'far': farkit.DISTANCE}"})
    commit(one.root, "Depend on another repository")
    one.lock("--upgrade-package", "labkit")
    commit(one.root, "Lock")
    replace_in(other / "farkit.py", "1", "2")
    second = commit(other, "Go further")
    made = one.nodes("--scale", "smoke")
    assert made["plain"]["final"] == {"far": 1}
    assert pinfold(one.root, "audit").json["findings"] == []

    pinfold(one.root, "archive", "one", "--output", tmp_path / "one.tar")
    report = one.bump("--package", "farkit", code=1)
    assert report["packages"] == {"farkit": [first[:12], second[:12]]}
    assert report["other_outputs"] == ["plain"]
    shutil.rmtree(other)
    with tarfile.open(tmp_path / "one.tar") as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    unpacked = Pinned(tmp_path / "unpacked/one/experiments/one")
    again = unpacked.nodes("--scale", "smoke", env=without_a_network(tmp_path))
    assert ids(again) == ids(made) and files_of(again["greet"]) == files_of(made["greet"])
    assert [again[name]["final"] for name in made] == [node["final"] for node in made.values()]


def test_the_audit_finds_a_pin_that_is_wrong_lost_or_moved_after_freezing(one):
    def rules():
        return sorted({f["rule"] for f in pinfold(one.root, "audit", code=1).json["findings"]})

    (one.folder / "pins/labkit/pinned_backend.py").unlink()
    assert rules() == ["lock-mismatch"]
    git(one.root, "checkout", ".")
    tree = git(one.root, "rev-parse", "HEAD:shared/packages/labkit")
    replace_in(one.folder / "pyproject.toml", tree, "0" * 40)
    assert rules() == ["lock-mismatch", "pin-tree"]
    git(one.root, "checkout", ".")

    git(one.root, "switch", "-qc", "side")
    edit(one, "labkit/unused.py", "1", "2")
    commit(one.root, "Only on a branch")
    git(one.root, "switch", "-q", "main")
    one.lock("--upgrade-package", "labkit@side")
    assert rules() == ["pin-unreachable"]
    git(one.root, "checkout", ".")

    frozen = "[tool.pinfold]\nfrozen = true\n\n[tool.uv]\n"
    replace_in(one.folder / "pyproject.toml", "[tool.uv]\n", frozen)
    commit(one.root, "Freeze")
    replace_in(one.folder / "requirements.lock", tree, "0" * 40)
    assert "frozen-moved" in rules()


def test_a_copy_keeps_the_pin_and_a_moved_package_brings_the_sibling_of_its_extra(one):
    pinfold(one.root, "new", "experiments/copy", "--from", "one")
    copy = Pinned(one.root / "experiments/copy")
    assert ids(copy.nodes("plan")) == ids(one.nodes("plan"))

    packages = one.root / "shared/packages"
    git(one.root, "mv", packages / "labkit", packages / "renamed")
    uv(
        packages,
        "init",
        "--lib",
        "--no-workspace",
        "--vcs=none",
        "--build-backend=hatch",
        "Side_Kit",
    )
    with (packages / "renamed/pyproject.toml").open("a") as file:
        file.write('[project.optional-dependencies]\nmore = ["side-kit"]\n')
        file.write('[tool.uv.sources]\nside-kit = { path = "../Side_Kit" }\n')
    commit(one.root, "Move it, and add a sibling")
    uv(copy.folder, "add", "--frozen", "../../shared/packages/renamed", "--extra", "more")
    copy.lock()
    pins = Lock.read(copy.folder).entries["lab"]
    assert [pin["path"] for pin in pins.values()] == [
        f"shared/packages/{name}" for name in ("renamed", "Side_Kit")
    ]
    assert pinfold(one.root, "audit").json["findings"] == []


def test_a_key_in_a_lab_package_reaches_no_store(one):
    edit(one, "labkit/unused.py", "1", f"'hf_{'aB3d' * 9}'")
    assert "labkit/unused.py" in one.launch(with_uv=WORKING_COPY, code=2).err
    assert not list(one.folder.glob("runs/**/record.json"))
