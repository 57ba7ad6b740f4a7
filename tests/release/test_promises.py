"""The two promises: a release's programs keep working, and what it stored still opens."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import pinfold as pf
from pinfold.project.locks.lock import Lock
from pinfold.project.project import experiment_folders
from pinfold.project.reproduce.results import read_outcome
from pinfold.store.documents import digest
from pinfold.store.runs import NodeFolder
from support import ROOT, releases
from support.curves import assert_are_committed, outcomes_of
from support.launching import Experiment, curve, optimizing_for, record, sets
from support.pipeline import nodes
from support.repos import pinfold
from support.torch_environments import python_of, uses_torch

pytestmark = pytest.mark.system
# tests/experiments/test_exp211.py has those that need a lab package installed.
CURRENT = [folder.name for folder in experiment_folders(ROOT) if not Lock.read(folder).entries]
RELEASED = {
    "87d10e0": ["exp108", "exp16", "exp46", "exp4634", "exp494", "exp75"],
    "ecb8800": ["exp108", "exp16", "exp46", "exp4634", "exp494", "exp5000", "exp75", "exp82"],
}
_NOT_THE_PROGRAM = ("README.md", "pyproject.toml", "requirements.lock", "uv.lock", "losses.png")
_trained = {}


def smoke_on_the_live_lib(folder):
    """Trained once for each program: until an experiment changes, it is the release's."""
    files = sorted(f for f in folder.rglob("*") if f.is_file() and f.name not in _NOT_THE_PROGRAM)
    key = digest([[f.name, f.read_bytes().hex()] for f in files if f.parent.name != "results"])
    if key not in _trained:
        python = python_of(folder.name) if uses_torch(folder) else sys.executable
        experiment = Experiment(folder, python)
        said = experiment("--scale", "smoke", env=optimizing_for(folder.name))
        _trained[key] = outcomes_of(said)
        if folder.name == "exp5000":  # Here, since it has just been trained.
            assert_another_beta_reruns_only_dpo(experiment)
    return _trained[key]


def assert_gives_its_curves(folder):
    assert_are_committed(folder, smoke_on_the_live_lib(folder))


@pytest.mark.parametrize(("release", "name"), [(r, n) for r in RELEASED for n in RELEASED[r]])
def test_a_releases_experiment_gives_its_curves_on_the_live_lib(release, name, tmp_path):
    releases.unpack(release, "experiments", tmp_path)
    assert sorted(folder.name for folder in tmp_path.glob("experiments/*")) == RELEASED[release]
    assert_gives_its_curves(tmp_path / "experiments" / name)


@pytest.mark.parametrize("name", CURRENT)
def test_todays_experiment_gives_its_committed_curves_on_the_live_lib(name, tmp_path):
    derived = shutil.ignore_patterns(".venv", "runs", "corpus", "__pycache__")
    shutil.copytree(ROOT / "experiments" / name, tmp_path / "experiments" / name, ignore=derived)
    shutil.copytree(ROOT / "shared/data", tmp_path / "shared/data")
    assert_gives_its_curves(tmp_path / "experiments" / name)


def assert_another_beta_reruns_only_dpo(experiment):
    def records():
        files = experiment.folder.glob("runs/**/record.json")
        return {file: file.read_bytes() for file in files}

    before = records()
    experiment("--scale", "smoke", "--beta", "0.5")
    made = [json.loads(text) for file, text in records().items() if before.get(file) != text]
    assert sorted(one["name"] for one in made) == ["dpo", "dpo-scores"]


def test_every_release_with_fixtures_is_tested():
    assert list(RELEASED) == releases.RELEASES


@pytest.fixture(params=releases.RELEASES)
def release(request):
    return request.param


@pytest.fixture
def lab(release, tmp_path):
    return releases.unpack(release, "lab", tmp_path / "lab")


@pytest.fixture
def shapes(release):
    return json.loads((ROOT / "tests/release" / release / "shapes.json").read_text())


def experiment_of(folder):
    return Experiment(folder, python_of("exp46") if folder.name == "torch" else sys.executable)


def stored(lab, kind):
    return min(lab.glob(f"{kind}/runs/*/record.json")).parent


def test_json_keeps_its_keys_and_their_types(lab, shapes):
    lost = {}
    for command in releases.LAUNCHER_COMMANDS:
        folder, words = releases.arguments_of(command, lab, by_path=False)
        if "@" not in command and "plan" not in command:
            continue  # It is about the release's ids, and is held to its shape below.
        lost[command] = releases.lost(shapes[command], experiment_of(folder)(*words).json)
    for command in releases.TOOL_COMMANDS:
        folder, words = releases.arguments_of(command, lab, by_path=True)
        lost[command] = releases.lost(shapes[command], pinfold(folder, *words).json)
    # Under this harness the runs have other ids, so `plan` finds no results of theirs.
    of_results = (".runs.[].final.", ".runs.[].exports.", ".runs.[].weights_sha256")
    of_results += (".runs.[].tokens_per_second",)
    # Nor is it pinned here.
    of_pins = (".runs.[].pin", ".runs.[].scale", ".runs.[].message", ".runs.[].inputs.")
    for command in filter(lambda command: " plan" in command, lost):
        lost[command] = [p for p in lost[command] if not p.startswith(of_results + of_pins)]
    assert {command: paths for command, paths in lost.items() if paths} == {}


def test_a_lost_key_or_a_changed_type_is_seen():
    then = releases.shape({"runs": [{"step": 1, "job": None, "id": "a"}]})
    assert releases.lost(then, {"runs": [{"step": 1.5, "job": {}, "id": "b", "new": 1}]}) == []
    assert releases.lost(then, {"runs": [{"step": "1", "job": None}]}) == [
        ".runs.[].step",
        ".runs.[].id",
    ]


@pytest.mark.parametrize("kind", releases.KINDS)
def test_a_stored_run_opens_whole(lab, kind):
    path = stored(lab, kind)
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    run = experiment_of(lab / kind)("status", "--only", path.name).run
    then = record(path)
    assert (run["state"], run["final"]) == (then["state"], then["final"])
    assert run["exports"].keys() == then["exports"].keys()
    assert read_outcome(NodeFolder.open(str(path)))["curve"] == curve(path)
    assert path.name in set(pf.load_runs(path.parent).reset_index()["id"])
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize(("kind", "step"), [("stopped", 5), ("torch", 9)])
def test_a_stored_checkpoint_goes_on_to_the_releases_curve(lab, shapes, kind, step):
    init = {"train.init": stored(lab, kind), "train.init.step": step, "train.init.load": "state"}
    whole = stored(lab, kind.replace("stopped", "finished"))
    outcome = experiment_of(lab / kind)(*sets(init))
    for now, then in zip(curve(outcome.run["path"]), curve(whole)[step:], strict=True):
        assert now == pytest.approx(then, rel=1e-4)
    finished = shapes[f"{kind.replace('stopped', 'finished')} run"]
    assert releases.lost(finished, outcome.json) == [".runs.[].pin"]


@pytest.mark.parametrize("kind", ["finished", "dpo", "ladder"])
def test_a_stored_checkpoint_exports_to_the_releases_weights(lab, kind, tmp_path):
    from safetensors.numpy import load_file

    path = stored(lab, kind)
    # Records name their inputs by path, and these are those of the machine that wrote them.
    file = path / "record.json"
    file.write_text(file.read_text().replace("/example/lab", str(lab)))
    then = load_file(shutil.move(path / "hf", tmp_path / "then") / Path("model.safetensors"))
    experiment_of(lab / kind)("export", "--only", path.name)
    now = load_file(path / "hf/model.safetensors")
    assert now.keys() == then.keys()
    for name, weights in then.items():
        assert now[name] == pytest.approx(weights, abs=1e-6)


def test_a_stored_run_is_reproduced_by_its_own_harness(lab):
    verdict = pinfold(lab, "reproduce", stored(lab, "finished"), "--steps", 3).run
    assert verdict["verdict"] != "different" and verdict["steps"] == 3


@pytest.mark.parametrize("release", releases.WITH_A_GRAPH)
def test_a_stored_graph_opens_whole_and_its_program_makes_it_again(lab, shapes):
    store = lab / "graph/runs"
    files = {file: file.read_bytes() for file in store.rglob("*") if file.is_file()}
    stored = [record(file.parent) for file in store.glob("**/record.json")]
    then = {one["name"]: one for one in stored}
    assert {"corpus", "kept", "scores", "size", "tiny-lr1e-3", "tiny-lr1e-2"} <= then.keys()
    pinfold(lab, "verify", store)
    table = pf.load_runs(store).reset_index().set_index("name")
    metric = "eval/texts/news/loss"
    assert table.loc["tiny-lr1e-2", metric] == then["scores"]["final"][metric]

    outcome = experiment_of(lab / "graph")()
    now = nodes(outcome)
    for name, one in then.items():
        assert now[name]["final"].keys() >= one["final"].keys()
        for key in (key for key in one["final"] if "throughput" not in key):
            assert now[name]["final"][key] == pytest.approx(one["final"][key], rel=1e-3)
    assert [p for p in releases.lost(shapes["graph run"], outcome.json) if ".pin" not in p] == []
    assert {file: file.read_bytes() for file in files} == files


def test_plan_does_not_take_a_releases_fingerprints_for_an_edit(lab):
    experiment = experiment_of(lab / "torch")
    said = experiment.text("plan")
    assert " and is now " in said.out and "the experiment's code" not in said.out
    with (lab / "torch/linear.py").open("a") as module:
        module.write("\nEDITED = True\n")
    assert "the experiment's code changed (linear.py)" in experiment.text("plan").out


def test_a_built_in_node_that_a_release_saved_opens_as_todays():
    saved = {"name": "bpe", "source": {"path": "train.jsonl"}, "vocab_size": 300}
    old = pf.TrainTokenizer.from_dict(
        saved | {"function": "pinfold.work.corpus.bpe:train_tokenizer"}
    )
    assert old == pf.TrainTokenizer(name="bpe", source="train.jsonl", vocab_size=300)


def test_the_fixtures_name_no_machine(lab):
    for file in lab.glob("*/runs/**/record.json"):
        assert {attempt["host"] for attempt in record(file.parent)["attempts"]} == {"example"}
    contents = [file.read_bytes() for file in lab.rglob("*") if file.is_file()]
    assert not any(start in one for one in contents for start in (b"/home/", b"/root/", b"/tmp/"))
