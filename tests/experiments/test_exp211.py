"""exp210 and exp211, which need their own environments for the lab package that they pin."""

import shutil

import pytest

from support.curves import assert_are_committed, outcomes_of
from support.lab import Pinned, record_of
from support.launching import sharing_compiled_programs
from support.repos import copy_with_history, git, pinfold

pytestmark = pytest.mark.system
LIVE_LIB = ["--with-editable", "../../lib"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = copy_with_history(tmp_path_factory.mktemp("exp211") / "pinfold")
    yield root
    shutil.rmtree(root)


def test_a_fresh_clone_restores_the_published_table_and_gives_the_committed_results(root):
    env = sharing_compiled_programs()
    assert pinfold(root, "reproduce", "exp210", "exp211", env=env).json["verdict"] != "different"
    assert git(root, "status", "--porcelain") == ""


@pytest.mark.parametrize("name", ["exp210", "exp211"])
def test_the_live_lib_gives_them_too(root, name):
    pinfold(root, "restore", "exp210/chains")
    experiment = Pinned(root / "experiments" / name)
    # A result that the pinned harness has built would be reused, and prove nothing.
    shutil.rmtree(experiment.folder / "runs", ignore_errors=True)
    launched = experiment.launch("--scale", "smoke", with_uv=LIVE_LIB)
    assert_are_committed(experiment.folder, outcomes_of(launched))
    built = [node for node in launched.json["artifacts"] if node["kind"] == "function"]
    assert built and all(record_of(node)["harness"]["dirty"] for node in built)
