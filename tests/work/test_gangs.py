"""Two real processes, joined by JAX's or torch's distributed runtime."""

import os
import signal
import time
from pathlib import Path

import pytest

from pinfold.worker.gang import _hold_port
from support.launching import (
    assert_same_but_for_rounding,
    finish,
    is_alive,
    on_every_engine,
    record,
    workers_in,
)
from support.servers import free_port


def ranks(experiment):
    """Each worker by its rank. The record has the first one's id."""
    first = record(experiment.path())["attempts"][-1]["pid"]
    (second,) = set(workers_in(experiment.folder)) - {first}
    return [first, second]


@on_every_engine
def test_a_dead_rank_ends_the_attempt_and_one_host_goes_on_with_the_same_batches(
    experiment, finished, hooks
):
    hooks.hold(5)
    # Ranks join each other directly, whatever proxy their job inherits.
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    launcher = experiment.start("--nodes", 2, env=hooks.env | proxy)
    hooks.await_held()
    pids = ranks(experiment)
    killed = time.monotonic()
    os.kill(pids[1], signal.SIGKILL)
    assert finish(launcher, code=1).run["state"] == "failed"
    assert time.monotonic() - killed < 90, "it waited for JAX's own heartbeat to run out"
    assert not is_alive(pids[0])
    message = experiment("status").run["message"]
    assert message.startswith("Rank 1 on ") and "died" in message

    run = experiment().run
    attempts = record(run["path"])["attempts"]
    assert [(len(a["hosts"]), a["start_step"]) for a in attempts] == [(2, 0), (1, 3)]
    assert_same_but_for_rounding(run["path"], finished.outcome.run["path"])
    logs = sorted(file.name for file in Path(run["path"], "logs").iterdir())
    assert logs == ["attempt-1-rank-0.log", "attempt-1-rank-1.log", "attempt-2-rank-0.log"]


@pytest.mark.engine
def test_status_shows_the_error_of_the_rank_that_failed_first(experiment, hooks):
    with (hooks.folder / "sitecustomize.py").open("a") as file:
        file.write('if os.environ.get("PINFOLD_RANK") == "1":\n    sys.modules["jmp"] = None\n')
    experiment("--nodes", 2, env=hooks.env, code=1)
    message = experiment("status").run["message"]
    assert message.startswith("Rank 1 on ") and "import of jmp halted" in message
    assert "Traceback" in experiment("logs", "--rank", 1).run["log"]
    assert "attempt 1 is 1" in experiment("logs", "--rank", 2, code=2).err


def test_no_two_runs_on_a_host_are_given_one_port():
    held = [_hold_port("127.0.0.1") for _ in range(500)]
    ports = {one.getsockname()[1] for one in held}
    for one in held:
        one.close()
    assert len(ports) == len(held)
