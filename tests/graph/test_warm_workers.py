"""Workers that are forked from a warm process: what they share, and what they must not."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from pinfold.backends.local.warm import KEEP_VARIABLE, worker_program
from pinfold.machine import usable_cores
from pinfold.nodes.train.spec.job import RunJob
from pinfold.spec.job import Placement
from support.launching import finish, is_alive, record, wait_for
from support.pipeline import held, nodes, pipeline, states

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
ALONE = {KEEP_VARIABLE: "0"}
LOOK = """

def look(out: Path, number: int):
    import random
    import tempfile

    found = {
        "marks": getattr(json, "marks", 0),
        "left": os.listdir(tempfile.gettempdir()) + os.listdir(Path.home()) + os.listdir(),
        "variable": os.environ.get("LEFT_BEHIND"),
        "draw": random.random(),
        "server": os.getppid(),
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "first_variables": start_variables(),
    }
    json.marks = 1
    os.environ["LEFT_BEHIND"] = "1"
    for folder in (tempfile.gettempdir(), Path.home(), "."):
        Path(folder, "left").touch()
    (out / "found.json").write_text(json.dumps(found))


def start_variables():
    import psutil

    return psutil.Process().environ()
"""
SEVERAL = """
    return [made(f"f{n}", "look", number=n) for n in range(times)]
"""


@pytest.fixture
def looking(tmp_path):
    experiment = pipeline(tmp_path / "exp", SEVERAL)
    stages = experiment.folder / "stages.py"
    stages.write_text(stages.read_text() + LOOK)
    return experiment


def found_by(outcome):
    made = nodes(outcome).values()
    return [json.loads(Path(node["path"], "found.json").read_text()) for node in made]


def test_functions_share_a_server_and_no_state_or_secret(looking):
    env = ALONE | {"HF_TOKEN": "planted-0123456789"}
    first, *others = found_by(looking("--times", 3, "--max-runs", 1, env=env))
    assert others == [first, first]
    assert (first["marks"], first["left"], first["variable"]) == (0, [], None)
    assert "PYTHONHASHSEED" in first["first_variables"]
    assert "planted" not in json.dumps(first["first_variables"])
    wait_for(lambda: not is_alive(first["server"]), seconds=10)


def test_a_server_is_kept_only_for_a_launch_with_the_same_variables(looking):
    def server(times, **variables):
        env = {KEEP_VARIABLE: "5", **variables}
        return found_by(looking("--times", times, env=env))[-1]["server"]

    assert server(1) == server(2) != server(3, MKL_VERBOSE="0")
    assert "whole number" in looking("--times", 4, env={KEEP_VARIABLE: "1h"}, code=2).err


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_functions_side_by_side_share_the_cores_and_one_alone_has_all(looking):
    assert found_by(looking())[0]["threads"] is None
    assert found_by(looking("--times", 3))[1]["threads"] == str(usable_cores() // 2)
    assert found_by(looking("--times", 5, env={"OMP_NUM_THREADS": "7"}))[3]["threads"] == "7"


def test_a_killed_server_takes_its_worker_along_and_the_next_launch_goes_on(tmp_path):
    experiment, gate = pipeline(tmp_path / "exp"), tmp_path / "gate"
    gate.touch()
    launcher = experiment.start("--hold", gate, env=ALONE)
    (function,) = wait_for(lambda: held(gate))
    folder = Path(nodes(experiment("status", "--hold", gate))["counted"]["path"]).parent
    psutil.Process(record(folder)["attempts"][-1]["pid"]).parent().kill()
    assert states(finish(launcher, code=1)) == {"loud": "done", "counted": "failed"}
    wait_for(lambda: not is_alive(function), seconds=10)
    gate.unlink()
    assert set(states(experiment("--hold", gate)).values()) == {"done"}


HOLDING_THE_TOKENIZER = """\
import os
import time

import pinfold.nodes.train.plan.kind as starting
from pinfold.nodes.train.plan.tokenizing import token_cache
from pinfold.data.shards.pool import Advance

prepare = starting.prepare_data


def slowly(site, plans, orders):
    while plans and os.path.exists({gate!r}):
        token_cache(site).watch(Advance("corpus", 2, 1, 0.5))
        time.sleep(0.02)
    prepare(site, plans, orders)


starting.prepare_data = slowly
"""
BESIDE_A_RUN = """
    corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=0.2)
    run = tiny.override({"data.train": corpus / "train.jsonl", "data.validation": None})
    loud = made("loud", "upper", {"text": corpus / "validation.jsonl"})
    return [run, made("counted", "count", {"text": loud / "text.txt"}, hold=hold)]
"""


def test_functions_go_on_while_the_launcher_tokenizes(tmp_path):
    experiment, gate = pipeline(tmp_path / "exp", BESIDE_A_RUN), tmp_path / "gate"
    launch = experiment.folder / "launch.py"
    launch.write_text(HOLDING_THE_TOKENIZER.format(gate=str(gate)) + launch.read_text())
    gate.touch()
    launcher = experiment.start()
    wait_for(lambda: list(experiment.folder.glob("runs/artifacts/*/out/count.txt")), seconds=60)
    assert not list(experiment.folder.glob("runs/*/record.json"))
    gate.unlink()
    assert set(states(finish(launcher)).values()) == {"done"}


def test_only_a_run_of_some_size_on_a_cpu_gets_huge_pages(run, monkeypatch):
    def tunables(tokens, platform="cpu"):
        header, placement = (
            {"flops_per_token": 10**6, "tokens": tokens},
            Placement(platform=platform),
        )
        job = RunJob(id="a", store="/store", run=run, header=header, placement=placement)
        return worker_program(job).environment.get("GLIBC_TUNABLES")

    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    tuned = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    assert tunables(10**7) == tuned
    assert tunables(10**5) is None and tunables(10**7, "gpu") is None
    monkeypatch.setenv("GLIBC_TUNABLES", "the user's")
    assert tunables(10**7) == "the user's"
