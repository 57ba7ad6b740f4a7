"""An experiment's run ids, wherever and however its repository is copied."""

import shutil
import zipfile

import pytest

from pinfold.project.locks.lock import Lock
from pinfold.project.pins.harness import Pin
from pinfold.project.project import pin_of
from support.launching import call
from support.repos import commit, fresh_monorepo, git, repin, replace_in, uv

pytestmark = pytest.mark.system
EXP = "experiments/exp108"
PLAN = ["launch.py", "plan", "--scale", "smoke", "--json"]


def ids(root, *options):
    runs = uv(root / EXP, "run", *options, *PLAN).runs
    assert not any(run["dirty"] for run in runs)
    return [run["id"] for run in runs]


def refusal(root):
    done = uv(root / EXP, "run", *PLAN, code=None)
    assert done.code != 0
    return " ".join(done.err.split())


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    return fresh_monorepo(tmp_path_factory.mktemp("origin") / "repo")


@pytest.fixture(scope="module")
def expected(origin):
    return ids(origin)


def clone(origin, destination, *options):
    git(origin, "clone", "-q", *options, origin.as_uri(), destination)
    return destination


def wreck_lib(root):
    shutil.rmtree(root / "lib")
    (root / "lib").mkdir()
    (root / "lib/pyproject.toml").write_text("not even TOML")
    commit(root, "Start the harness over")


def test_a_clone_that_is_moved_to_a_path_with_spaces_and_accents(origin, expected, tmp_path):
    first = clone(origin, tmp_path / "first", "--config", "core.autocrlf=true")
    assert ids(first) == expected
    moved = first.rename(tmp_path / "Léa's expériences (2)")
    assert ids(moved) == expected
    assert ids(moved, "--offline") == expected
    elsewhere = uv(tmp_path, "run", "--project", moved / EXP, moved / EXP / PLAN[0], *PLAN[1:])
    assert [run["id"] for run in elsewhere.runs] == expected
    assert git(moved, "status", "--porcelain") == ""


def test_a_depth_1_clone(origin, expected, tmp_path):
    shallow = clone(origin, tmp_path / "shallow", "--depth", "1")
    assert git(shallow, "rev-list", "--count", "HEAD") == "1"
    assert ids(shallow) == expected


def test_a_zip_download_until_its_lib_is_edited(origin, expected, tmp_path):
    git(origin, "archive", "-o", tmp_path / "main.zip", "HEAD")
    for name in ("kept", "edited"):
        zipfile.ZipFile(tmp_path / "main.zip").extractall(tmp_path / name)
    for litter in (
        "lib/.DS_Store",
        "lib/src/pinfold/__pycache__/x.pyc",
        "lib/gone/__pycache__/x.pyc",
    ):
        (tmp_path / "kept" / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kept" / litter).touch()
    assert ids(tmp_path / "kept") == expected
    (tmp_path / "edited/lib/src/pinfold/extra.py").touch()
    assert "git fetch --unshallow" in refusal(tmp_path / "edited")


def test_a_squashed_history_and_a_lib_changed_beyond_recognition(origin, expected, tmp_path):
    work = clone(origin, tmp_path / "work")
    pinned = pin_of(work, "HEAD").rev
    git(work, "checkout", "-q", "--orphan", "squashed")
    commit(work, "Everything at once")
    git(work, "branch", "-D", "main")
    wreck_lib(work)
    later = clone(work, tmp_path / "later", "--no-local")
    assert call(["git", "cat-file", "-e", pinned], later).code != 0
    assert ids(later) == expected

    shallow = clone(work, tmp_path / "shallow", "--depth", "1")
    assert "git fetch --unshallow" in refusal(shallow)
    git(shallow, "fetch", "-q", "--unshallow")
    assert ids(shallow) == expected


def test_only_a_change_to_what_a_worker_imports_moves_the_ids(origin, expected, tmp_path):
    work = clone(origin, tmp_path / "work")
    (work / "lib/src/pinfold/extra.py").touch()
    commit(work, "Change what no worker imports")
    repin(work / EXP)
    assert ids(work) == expected
    with (work / "lib/src/pinfold/engines/engine.py").open("a") as file:
        file.write("NEW = 1\n")
    assert ids(work) == expected
    dirty = uv(work / EXP, "run", "--with-editable", "../../lib", *PLAN).runs
    assert all(run["dirty"] and run["id"] not in expected for run in dirty)
    commit(work, "Change the harness")
    repin(work / EXP)
    assert not set(ids(work)) & set(expected)


def test_a_pin_that_is_short_stale_or_at_odds_with_itself_is_refused(origin, tmp_path):
    work = clone(origin, tmp_path / "work")
    old = pin_of(work, "HEAD")
    ids(work)
    (work / "lib/src/pinfold/extra.py").touch()
    new = commit(work, "Change the harness")
    repin(work / EXP, Pin(new, old.tree))
    assert "was built from commit" in uv(work / EXP, "run", "--no-sync", *PLAN, code=2).err
    assert "but that commit's lib/ is" in refusal(work)
    repin(work / EXP, Pin(old.rev[:7], old.tree))
    assert "40 hex digits" in refusal(work)


def test_an_environment_that_differs_from_the_lock_is_refused_by_name(origin, expected, tmp_path):
    work = clone(origin, tmp_path / "work")
    ids(work)
    uv(work / EXP, "pip", "install", "--no-config", "iniconfig==2.1.0")
    assert (
        "iniconfig 2.1.0 is installed, but not locked" in uv(work / EXP, "run", *PLAN, code=2).err
    )
    assert "iniconfig" in uv(work / EXP, "run", "launch.py", "status", "--scale", "smoke").err

    uv(work / EXP, "pip", "install", "--no-config", "--no-deps", "six==1.16.0")
    uv(work / EXP, "pip", "uninstall", "gemmi")
    message = uv(work / EXP, "run", "--no-sync", "launch.py", code=2).err
    assert "six is 1.16.0, but" in message and "is locked, but not installed" in message
    assert not (work / EXP / "runs").exists()

    uv(work / EXP, "sync")
    assert ids(work) == expected
    lock = work / EXP / "requirements.lock"
    for value in Lock.read(work / EXP).packages[0].hashes:
        replace_in(lock, value, "sha256:" + value[:6:-1])
    assert "absl-py==" in uv(work / EXP, "run", *PLAN, code=2).err.partition("with a hash")[2]

    git(work, "checkout", ".")
    (installed,) = (work / EXP).glob(".venv/lib/*/site-packages/pinfold")
    (installed / "extra.py").touch()
    assert "has been edited: pinfold/extra.py" in uv(work / EXP, "run", *PLAN, code=2).err
