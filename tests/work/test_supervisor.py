"""The policy around a run's steps, in this process and on a clock that the test sets."""

import threading
import traceback
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pinfold.engines.engine import ALONE, Pending
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.work.loop import _Loop, train
from pinfold.nodes.train.work.supervisor import Supervisor
from pinfold.store.attempts import RecordWriter, new_record
from pinfold.store.claims import Claim
from pinfold.store.location import Remote
from pinfold.store.metrics import read_metrics
from pinfold.store.runs import folder_of
from pinfold.worker.ranks import Ranks
from support.launching import curve, wait_for
from support.numpy_engine import NumpyEngine
from support.tiny import prepared


class Prompt(NumpyEngine):
    """No step begins while a checkpoint is written, so that each test has one outcome."""

    seconds_a_copy = seconds_copying = 0

    def __init__(self, *given):
        super().__init__(*given)
        self.saved = []

    def save(self, target):
        self.saved.append(self.step)
        self.seconds_copying += self.seconds_a_copy
        return super().save(target)

    def updates(self, data):
        steps = super().updates(data)
        while True:
            await_checkpoint()
            yield next(steps)


def await_checkpoint():
    loops = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    next(one for one in loops if isinstance(one, _Loop))._writer.wait()


@pytest.fixture
def attempt(run, tmp_path):
    def train_with(changes, minutes_a_step=0.0, stop_during=None, kind=Prompt, store=None):
        ours = run.override({"checkpoints.keep": None, "checkpoints.every": None} | changes)
        store = store or str(tmp_path / uuid.uuid4().hex)
        job = RunJob(id="a" * 16, store=store, run=ours, header={"inputs": {}})
        folder, engine, stop = folder_of(job), kind(ours, ALONE), threading.Event()
        train_with.folder, train_with.engine = folder, engine
        writer = RecordWriter(folder, Claim.acquire(folder.claims), new_record({}))
        writer.begin_attempt({})

        def clock():
            if getattr(engine, "step", 0) == stop_during:
                stop.set()
            return 60 * minutes_a_step * getattr(engine, "step", 0) + engine.seconds_copying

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


@pytest.mark.parametrize(
    ("seconds_a_copy", "overhead", "saved"),
    [(0.1, 0.01, [0, 2, 4, 6, 8, 10, 12]), (1.4, 0.01, [0, 5, 10, 12]), (0.1, None, [0, 12])],
)
def test_interim_checkpoints_follow_their_cost_and_do_not_stay(
    attempt, seconds_a_copy, overhead, saved
):
    kind = type("Slow", (Prompt,), {"seconds_a_copy": seconds_a_copy})
    assert attempt({"checkpoints.overhead": overhead}, 0.51, kind=kind)[1] == [0, 12]
    assert attempt.engine.saved == saved


def test_steps_go_on_while_the_store_answers_nothing(attempt, monkeypatch):
    is_back, write = threading.Event(), Remote.write

    class Unanswered(NumpyEngine):
        seconds_copying = 0

        def updates(self, data):
            # Fails the test if the steps, or the evaluations among them, wait for a write.
            monkeypatch.setattr(
                Remote, "write", lambda *given: write(*given) if is_back.wait(20) else 1 / 0
            )
            for values in super().updates(data):
                if self.step == 12:
                    is_back.set()
                yield values

    fsspec.register_implementation("bucket", MemoryFileSystem, clobber=True)
    store = f"bucket://{uuid.uuid4().hex}"
    assert attempt({}, 1, kind=Unanswered, store=store) == ("done", [0, 12], ["hf"])
    assert [row["step"] for row in read_metrics(attempt.folder.metrics)] == [*range(1, 13)]


def test_metrics_are_read_a_step_behind_and_the_guard_stops_where_it_would(attempt):
    class Behind(Prompt):
        def updates(self, data):
            for values in super().updates(data):
                yield Pending(lambda step=self.step, values=values: self.once_next(step, values))

        def once_next(self, step, values):
            wait_for(lambda: self.step > step or self.step > last, seconds=20)
            return dict(values)

    class AtOnce(Prompt):
        def updates(self, data):
            return map(dict, super().updates(data))

    ends, changes = [], {"optimizer.lr": 10, "train.steps": 100, "train.eval_every": None}
    for kind in (AtOnce, Behind):
        said = attempt(changes, kind=kind)
        last = attempt.engine.step
        ends.append((said, curve(attempt.folder.location.path), attempt.engine.step))
    assert ends[0][:2] == ends[1][:2] and said[0] == "diverged"
    assert ends[1][2] - 1 == ends[0][2] == len(ends[0][1])
