"""The graph from Python, as in a notebook."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import pinfold as pf
from pinfold.graph.scheduling import background
from support import tiny
from support.launching import Experiment, call, wait_for
from support.pipeline import held, nodes, pipeline

MAIN = "from pinfold.cli.main import main; main()"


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


def test_starting_returns_although_the_first_job_ended_between_two_polls(tmp_path, monkeypatch):
    pipeline(tmp_path / "exp")
    (gate := tmp_path / "gate").touch()
    clock = mock.Mock(wraps=time)
    clock.sleep.side_effect = lambda _: wait_for(lambda: held(gate))
    monkeypatch.setattr(background, "time", clock)
    workspace, (_, counted) = pf.Workspace(tmp_path / "exp"), stages(hold=str(gate))
    workspace.run(counted, wait=False)
    gate.unlink()
    assert workspace.wait(counted, timeout=60)[counted]["state"] == "done"
    assert clock.sleep.call_count == 1


def test_an_objective_is_read_afresh_after_an_edit_and_keeps_its_text(tmp_path):
    source = (
        "from pinfold.extend import LanguageModelling, Settings\n"
        "class Own(LanguageModelling):\n"
        "    class Options(Settings):\n"
        "        marker: str = ' {}'\n"
    )
    run = tiny.tiny_run().override({"objective": "mine:Own"})
    folders = [Experiment.create(tmp_path / name).folder for name in "ab"]
    for folder, marker in zip([folders[0], *folders], "xyz", strict=True):
        (folder / "mine.py").write_text(source.format(marker))
        planned = pf.Workspace(folder).plan(run)[run]
        assert planned["spec"]["objective"]["options"] == {"marker": f" {marker}"}


def test_the_verbs_of_pinfold_return_what_json_prints(finished):
    store = str(finished.folder / "runs")
    verified = pf.Workspace.verify([store])
    assert verified.succeeded and verified.checked > 3 and verified.faults == []
    printed = call([sys.executable, "-c", MAIN, "verify", store, "--json"], finished.folder)
    assert printed.json == verified.to_dict()
