"""The graph from Python, as in a notebook."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pinfold as pf
from support.launching import wait_for
from support.pipeline import held, nodes, pipeline


def stages(**options):
    loud = pf.Artifact(name="loud", function="stages:upper", inputs={"text": Path("words.txt")})
    inputs = {"text": loud / "text.txt"}
    return loud, pf.Artifact(
        name="counted", function="stages:count", inputs=inputs, options=options
    )


def test_plan_run_and_read_give_what_the_launcher_gives(tmp_path):
    experiment, (loud, counted) = pipeline(tmp_path), stages()
    workspace = pf.Workspace(tmp_path)
    assert workspace.plan(counted)[loud]["action"] == "build"
    with pytest.raises(pf.InputError, match="counted has no log"):
        workspace.logs(counted)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(workspace.run, counted).result()
    assert results.unfinished == [] and results["counted"]["final"] == {"words": 3}
    assert "words 3" in repr(results) and workspace.logs(counted) == "counting\n"
    assert workspace.status([counted]).artifacts == list(nodes(experiment("status")).values())
    stages_py = tmp_path / "stages.py"
    stages_py.write_text(stages_py.read_text().replace(".upper()", ".upper() * 2"))
    assert workspace.run(counted)[counted]["final"] == {"words": 6}


def test_start_wait_and_stop(tmp_path):
    pipeline(tmp_path / "exp")
    (gate := tmp_path / "gate").touch()
    workspace, (_, counted) = pf.Workspace(tmp_path / "exp", max_runs=1), stages(hold=str(gate))
    assert workspace.run(counted, wait=False).launcher["pid"]
    wait_for(lambda: held(gate))
    with pytest.raises(TimeoutError):
        workspace.wait(counted, timeout=0)
    assert workspace.stop(counted)[counted]["state"] == "stopped"
    workspace.run(counted, wait=False)
    gate.unlink()
    assert workspace.wait(counted, timeout=60)[counted]["state"] == "done"
