"""`pinfold lock`, with real uv, on experiments that need only the harness's core."""

import tomllib

import pytest

from pinfold import InputError
from pinfold.project.locks.lock import Lock
from support.repos import commit, git, pinfold, replace_in, uv

pytestmark = pytest.mark.system
MANIFEST = """\
[project]
name = "small"
version = "0"
requires-python = "==3.12.*"
dependencies = ["pinfold", "six>=1.15,<1.17"]
optional-dependencies.more = ["iniconfig==2.1.0"]

[tool.uv]
required-version = ">=0.13"

[tool.uv.sources]
pinfold = { path = "../../shared/pin" }

[tool.uv.config-settings-package]
pinfold = { rev = "", tree = "" }
"""


def add_experiment(root, name):
    folder = root / "experiments" / name
    folder.mkdir()
    (folder / ".python-version").write_text("3.12")
    (folder / "pyproject.toml").write_bytes(MANIFEST.replace("\n", "\r\n").encode("utf-8-sig"))
    pinfold(root, "lock", name, "--pin")
    return folder


@pytest.fixture
def small(monorepo):
    return add_experiment(monorepo, "small")


def test_the_lock_has_hashes_and_no_address_and_installs_as_it_stands(small, tmp_path):
    text, lock = (small / "requirements.lock").read_text(), Lock.read(small)
    assert "://" not in text and str(tmp_path) not in text + (small / "pyproject.toml").read_text()
    assert all(package.hashes for package in lock.packages)
    generated = tomllib.loads((small / "pyproject.toml").read_text())["tool"]["uv"]
    assert "six==1.16.0" in generated["constraint-dependencies"]
    assert "exclude-newer" not in generated
    uv(small, "venv", tmp_path / "env")
    python = ["--python", tmp_path / "env/bin/python"]
    uv(small, "pip", "install", *python, "--require-hashes", "-r", "requirements.lock")
    installed = uv(small, "pip", "freeze", *python).out
    assert "six==1.16.0" in installed and "iniconfig" not in installed


def test_relocking_moves_only_what_it_must_or_is_asked_to(monorepo, small):
    def moved(*options, code=0):
        return pinfold(small, "lock", *options, code=code).json["experiments"][0]["packages"]

    replace_in(small / "pyproject.toml", "six>=1.15,<1.17", "six>=1.15,<1.16")
    commit(monorepo, "Change a dependency")
    assert moved("--check", code=1) == {"six": ["1.16.0", "1.15.0"]}
    assert git(monorepo, "status", "--porcelain") == ""
    assert moved() == {"six": ["1.16.0", "1.15.0"]}
    replace_in(small / "pyproject.toml", "six>=1.15,<1.16", "six>=1.15,<1.17")
    assert moved("--check") == {}
    assert moved("--upgrade-package", "Six") == {"six": ["1.15.0", "1.16.0"]}


def test_two_pins_keep_their_own_dependencies(monorepo, small):
    replace_in(monorepo / "lib/pyproject.toml", '"numpy>=2,<3",', '"numpy>=2,<3", "toml==0.10.2",')
    assert "uncommitted" in pinfold(monorepo, "lock", "small", "--pin", code=2).err
    commit(monorepo, "The harness needs more")
    newer = add_experiment(monorepo, "newer")
    for folder, code in ((newer, 0), (small, 1)):
        probe = "import importlib.util as u, pinfold; exit(not u.find_spec('toml'))"
        uv(folder, "run", "python", "-c", probe, code=code)


def test_a_lock_that_fails_or_is_frozen_changes_nothing(monorepo, small):
    replace_in(small / "pyproject.toml", '"six>=1.15,<1.17"', '"numpy<1"')
    commit(monorepo, "Ask for the impossible")
    assert "cannot be met" in pinfold(monorepo, "lock", "small", code=2).err
    assert "Did you mean 'small'?" in pinfold(monorepo, "lock", "smal", code=2).err
    assert "not a commit" in pinfold(small, "lock", "--pin", "nowhere", code=2).err
    replace_in(
        small / "pyproject.toml", "[tool.uv]\n", "[tool.pinfold]\nfrozen = true\n[tool.uv]\n"
    )
    commit(monorepo, "Freeze")
    assert "is frozen" in pinfold(small, "lock", code=2).err
    assert git(monorepo, "status", "--porcelain") == ""
    (small / "pyproject.toml").write_text("")
    assert "has no [project]" in pinfold(small, "lock", code=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a==1 \\\n  --hash=sha256:aa\n<<<<<<< HEAD\n", "lock:3: .* is not a locked package"),
        ("a>=1\n", "lock:1:"),
        ("# Written by `pinfold lock`; do not edit. Format 2.\n", "a newer pinfold"),
    ],
)
def test_a_broken_lock_is_named_by_line(text, message):
    with pytest.raises(InputError, match=message):
        Lock.parse(text, "lock")
