"""The policy around a run's steps, in this process and on a clock that the test sets."""

import threading

import pytest

from pinfold.engines.engine import ALONE
from pinfold.spec.job import RunJob
from pinfold.store.attempts import RecordWriter, new_record
from pinfold.store.claims import Claim
from pinfold.store.runs import folder_of
from pinfold.work.train.loop import train
from pinfold.work.train.supervisor import Supervisor
from pinfold.worker.ranks import Ranks
from support.numpy_engine import NumpyEngine
from support.tiny import prepared


@pytest.fixture
def attempt(run, tmp_path):
    def train_with(changes, minutes_a_step=0.0, stop_during=None):
        ours = run.override({"checkpoints.keep": None, "checkpoints.every": None} | changes)
        job = RunJob(id="a" * 16, store=str(tmp_path / "runs"), run=ours, header={"inputs": {}})
        folder, engine, stop = folder_of(job), NumpyEngine(ours, ALONE), threading.Event()
        writer = RecordWriter(folder, Claim.acquire(folder.claims), new_record({}))
        writer.begin_attempt({})

        def clock():
            if getattr(engine, "step", 0) == stop_during:
                stop.set()
            return 60 * minutes_a_step * getattr(engine, "step", 0)

        data = prepared(ours)
        ending = train(job, engine, data, Ranks(), Supervisor(job, data, writer, stop, clock))
        return ending.state, folder.checkpoints.steps(), sorted(writer.record["exports"])

    return train_with


@pytest.mark.parametrize(
    ("changes", "minutes_a_step", "saved"),
    [
        ({}, 0.5, [0, 12]),
        ({}, 3, [0, 4, 8, 12]),
        ({"checkpoints.every": 5}, 3, [0, 4, 5, 9, 10, 12]),
        ({"checkpoints.minutes": None}, 99, [0, 12]),
    ],
)
def test_the_clock_counts_from_the_last_checkpoint(attempt, changes, minutes_a_step, saved):
    assert attempt(changes, minutes_a_step) == ("done", saved, ["hf"])


@pytest.mark.parametrize(
    ("step", "expected"),
    [(6, ("stopped", [0, 6], ["hf-step-6"])), (12, ("done", [0, 12], ["hf", "hf-step-6"]))],
)
def test_a_stop_saves_its_step_after_any_export_and_never_undoes_the_last(attempt, step, expected):
    assert attempt({"checkpoints.export_every": 6}, stop_during=step) == expected
