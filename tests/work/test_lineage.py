import pytest

from pinfold.store.location import Location
from pinfold.store.runs import NodeFolder
from support.launching import curve, on_every_engine, record, sets


@pytest.fixture
def parent(finished):
    return finished.outcome.run


@on_every_engine
def test_the_whole_state_goes_on_as_the_parent_did(experiment, parent):
    init = {"train.init": parent["path"], "train.init.step": 9, "train.init.load": "state"}
    child = experiment(*sets(init)).run
    assert child["id"] != parent["id"]
    assert child["weights_sha256"] == parent["weights_sha256"]
    assert curve(child["path"]) == curve(parent["path"])[9:]
    lineage = record(child["path"])["lineage"]
    assert NodeFolder(Location.parse(parent["path"])).checkpoints.is_protected(9)
    assert (lineage["id"], lineage["step"], lineage["load"]) == (parent["id"], 9, "state")


@pytest.mark.engine
def test_the_whole_state_takes_the_new_runs_rate(experiment, parent):
    init = {"train.init": parent["path"], "train.init.step": 9, "train.init.load": "state"}
    child = experiment(*sets(init | {"optimizer.lr": 2e-2, "optimizer.clip": "none"})).run
    assert child["final"]["train/lr"] == pytest.approx(2 * parent["final"]["train/lr"])


@on_every_engine
def test_weights_alone_start_a_new_schedule(experiment, parent):
    child = experiment("--set", f"train.init={parent['path']}").run
    first, parents_first = curve(child["path"])[0], curve(parent["path"])[0]
    assert (first["step"], first["train/lr"]) == (1, 0)
    assert first["train/loss"] < parents_first["train/loss"] - 0.3
    assert record(child["path"])["inputs"]["init"] == parent["weights_sha256"]


def test_a_parent_counts_by_content_not_by_how_it_is_named(finished, parent):
    def planned(init):
        return finished("plan", *sets(init)).run["id"]

    by_path = planned({"train.init": parent["path"]})
    assert planned({"train.init": parent["id"], "train.init.step": 12}) == by_path
    assert planned({"train.init": parent["id"], "train.init.step": 9}) != by_path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.init": "nowhere"}, "there is no run at"),
        ({"train.init.step": 1}, "Choose from: 9, 12"),
        ({"model.layers": 3}, "It has model.layers=2"),
        ({"train.init.load": "state"}, "Raise train.steps"),
    ],
)
def test_a_parent_that_does_not_suit_is_refused(experiment, parent, changes, message):
    assert message in experiment(*sets({"train.init": parent["path"]} | changes), code=2).err
