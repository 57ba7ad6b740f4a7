import json
import struct
from pathlib import Path

import pytest

from support.launching import Experiment, curve, kept_steps, record, sets

pytestmark = pytest.mark.engine


def test_nothing_leaves_the_machine_unasked(experiment, hooks, monkeypatch):
    for switch in ("WANDB_MODE", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "MARIN_PREFIX"):
        monkeypatch.delenv(switch)
    run = experiment(env=hooks.env | {"WANDB_API_KEY": "0" * 40}).run
    hooks.assert_stayed_home(processes=2)
    assert not Path(run["path"], "wandb").exists()


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    knobs = {"execution.profiler.start": 4, "execution.profiler.steps": 2}
    knobs |= {"checkpoints.every": "none", "checkpoints.minutes": 1e-9, "checkpoints.keep": "none"}
    flags = ["--suffix", "probe", "--trackers", "wandb,tensorboard"]
    experiment = Experiment.create(tmp_path_factory.mktemp("probe"), framework="levanter")
    return experiment(*flags, *sets(knobs), env={"WANDB_MODE": "offline"}).run


def test_a_probe_has_its_own_folder_and_the_same_result(probe, finished):
    assert probe["name"] == "tiny-lr1e-2-probe" and probe["id"] != finished.outcome.run["id"]
    assert probe["weights_sha256"] == finished.outcome.run["weights_sha256"]


def test_checkpoints_by_the_clock(probe):
    # Which steps depends on the disk: one that falls due while another is written is put off.
    assert {0, 12} < set(kept_steps(probe["path"]))


def test_the_trace_holds_the_window_and_no_other_step(probe):
    import jax

    (trace,) = Path(probe["path"], "profile").rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    events = [
        e for plane in planes for line in plane.lines for e in line.events if e.name == "train"
    ]
    # Levanter numbers a step by the updates before it.
    assert [int(dict(event.stats)["step_num"]) + 1 for event in events] == [4, 5]


def test_tensorboard_gets_the_curve(probe):
    from tensorboardX.proto.event_pb2 import Event

    (file,) = Path(probe["path"], "tensorboard").iterdir()
    content, losses = file.read_bytes(), []
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        losses += [v.simple_value for v in event.summary.value if v.tag == "train/loss"]
    assert losses == [row["train/loss"] for row in curve(probe["path"])]


def test_wandb_gets_the_curve(probe):
    (file,) = Path(probe["path"], "wandb").rglob(f"run-{probe['id']}.wandb")
    logged = file.read_bytes()
    assert all(json.dumps(row["train/loss"]).encode() in logged for row in curve(probe["path"]))


def test_bfloat16_on_several_devices(experiment, finished):
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    run = experiment("--set", "train.precision=bfloat16", env=two).run
    (attempt,) = record(run["path"])["attempts"]
    assert attempt["hardware"]["devices"] == 2
    assert attempt["environment"]["XLA_FLAGS"] == two["XLA_FLAGS"]
    expected = finished.outcome.run["final"]["eval/loss"]
    assert 1e-5 < abs(run["final"]["eval/loss"] - expected) < 0.1
