"""A graph on a real MinIO, under kills, stalls and outages at seeded moments."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest

from support.launching import curve, finish, is_alive, record, wait_for, workers_in
from support.relay import Relay
from support.repos import pinfold
from support.servers import Minio

pytestmark = pytest.mark.system
KINDS = [
    "kill worker",
    "kill launcher",
    "preempt",
    "stall",
    "outage",
    "hang",
    "error",
    "stall store",
]
PREPARE = """
import shutil

def copy(out, text):
    shutil.copy(text, out / "train.jsonl")
"""
LAUNCH = """
import json
from pathlib import Path
import pinfold as pf

def runs(scale):
    base = pf.Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))
    corpus = pf.Artifact(name="corpus", function="prepare:copy", inputs={"text": "train.jsonl"})
    changes = {"data.train": corpus / "train.jsonl", "train.steps": STEPS, "train.eval_every": 50}
    base = base.override(changes | {"checkpoints.every": 10, "execution.stall_minutes": 0.02})
    winner = pf.best(pf.sweep(base, {"optimizer.lr": [3e-3, 1e-2]}))
    more = {"name": "more", "train.init": pf.Init(run=winner), "checkpoints.export_on": "cpu"}
    return base.override(more)

pf.launch(runs)
"""
# Steps take long enough for the faults to fall among them, and one can be made to hang.
SLOWLY = """
import itertools, os, sys, time

def hook(event, arguments, folder=os.path.dirname(__file__), rows=itertools.count(1)):
    if event == "open" and str(arguments[0]).endswith("metrics.jsonl") and arguments[1] == "a":
        with open(f"{folder}/steps", "a") as steps:
            steps.write(".")
        time.sleep(0.05 * os.path.exists(f"{folder}/slow"))
        # An attempt's first step has no usual time, so a hang in it is only reported.
        if next(rows) > 2 and os.path.exists(f"{folder}/stall"):
            os.unlink(f"{folder}/stall")
            time.sleep(600)

sys.addaudithook(hook)
"""


class Saboteur:
    def __init__(self, experiment, server, relay, folder):
        self.experiment, self.server, self.relay, self.folder = experiment, server, relay, folder
        self.draws = random.Random(19)
        self.env = server.environment | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}",
            "PINFOLD_STORE_DEADLINE": "2",
            "PYTHONPATH": str(folder),
        }
        self.launcher = None

    def launch(self):
        self.launcher = self.experiment.start("--store", "s3://bucket/soaked", env=self.env)

    def worker(self):
        """Launches again whenever the last launch has ended, as a user would."""
        if self.launcher.poll() is not None:
            said = self.launcher.communicate()[1]
            assert self.launcher.returncode, "the graph was done before the last fault"
            assert "Traceback" not in said and "damaged" not in said, said
            self.launch()
        return next(workers_in(self.experiment.folder), None)

    def strike(self, kind):
        # By steps, so that faults spread over the graph on any machine. Some meet a worker's start.
        steps = self.folder / "steps"
        goal = steps.stat().st_size + self.draws.randrange(-10, 45)
        wait_for(lambda: self.worker() and steps.stat().st_size >= goal, pause=0.05)
        time.sleep(self.draws.uniform(0, 0.3))
        worker = wait_for(self.worker, pause=0.05)
        if kind == "outage":
            self.server.__exit__()
            time.sleep(self.draws.uniform(0.2, 2))
            self.server.__enter__()
        elif kind in ("hang", "error"):
            self.spoil_a_request(kind)
        elif kind == "stall":
            (self.folder / "stall").touch()
            wait_for(lambda: (self.worker(), not (self.folder / "stall").exists())[1], pause=0.05)
        else:
            self.signal(kind, worker)

    def spoil_a_request(self, kind):
        left = [self.draws.randrange(1, 10)]

        def before(method, path):
            left[0] -= 1
            if left[0]:
                return None
            time.sleep(3 * (kind == "hang"))
            return b"HTTP/1.1 503 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

        self.relay.before = before
        wait_for(lambda: (self.worker(), left[0] <= 0)[1], pause=0.05)

    def signal(self, kind, worker):
        first, second, pid = {
            "kill worker": (signal.SIGKILL, 0, worker),
            "kill launcher": (signal.SIGKILL, 0, self.launcher.pid),
            "preempt": (signal.SIGTERM, signal.SIGKILL, worker),
            "stall store": (signal.SIGSTOP, signal.SIGCONT, self.server._process.pid),
        }[kind]
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, first)
            time.sleep(self.draws.uniform(0, 3 if kind == "stall store" else 0.3))
            os.kill(pid, second)
        wait_for(lambda: kind == "stall store" or not is_alive(worker), pause=0.05)


@pytest.mark.parametrize(
    ("framework", "faults", "steps"),
    [("numpy", 54, 600), pytest.param("levanter", len(KINDS), 150, marks=pytest.mark.engine)],
)
def test_it_ends_with_the_bits_of_an_undisturbed_graph(experiment, tmp_path, faults, steps):
    import s3fs

    hooks = tmp_path / "hooks"
    (experiment.folder / "prepare.py").write_text(PREPARE)
    (experiment.folder / "launch.py").write_text(
        experiment.opening + LAUNCH.replace("STEPS", str(steps))
    )
    calm = experiment().runs
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text(SLOWLY)
    (hooks / "slow").touch()
    (hooks / "steps").touch()
    with Minio(tmp_path / "minio") as server, contextlib.closing(Relay(server.port)) as relay:
        saboteur = Saboteur(experiment, server, relay, hooks)
        saboteur.launch()
        try:
            kinds = (KINDS * faults)[:faults]
            for kind in saboteur.draws.sample(kinds, faults):
                saboteur.strike(kind)
            (hooks / "slow").unlink()
            saboteur.launcher.communicate(timeout=300)
        finally:
            saboteur.launcher.kill()
        saboteur.launch()
        soaked = finish(saboteur.launcher).runs
        bucket = s3fs.S3FileSystem(
            key="testkey", secret="testsecret", endpoint_url=server.environment["AWS_ENDPOINT_URL"]
        )
        assert (
            pinfold(tmp_path, "verify", "s3://bucket/soaked", env=server.environment).json["faults"]
            == []
        )
        attempts = []
        for ours, theirs in zip(soaked, calm, strict=True):
            bucket.get(ours["path"], str(copy := tmp_path / ours["id"]), recursive=True)
            assert (ours["id"], ours["weights_sha256"]) == (theirs["id"], theirs["weights_sha256"])
            assert curve(copy) == curve(theirs["path"])
            exports = (Path(one, "hf/model.safetensors") for one in (copy, theirs["path"]))
            assert len({one.read_bytes() for one in exports}) == 1
            attempts += record(copy)["attempts"]
    assert any(one.get("interrupted_by") == "stall" for one in attempts)
    assert len({one.get("start_step") for one in attempts}) > faults // 7 + 1
