"""Graphs with real training in them."""

import json
import shutil
from pathlib import Path

import pytest

from support.launching import record
from support.pipeline import nodes, pipeline, rewrite, states
from support.repos import pinfold, replace_in
from support.tiny import write_tokenizer

CHAIN = """
    corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=0.2)
    sides = {f"data.{side}": corpus / f"{side}.jsonl" for side in ("train", "validation")}
    base = tiny.override(sides | {"train.epochs": 2})
    winner = pf.best(pf.sweep(base, {"optimizer.lr": [1e-2, 1e30]}))
    more = base.override({"name": "more", "train.init": pf.Init(run=winner)})
    tuned = tiny.replace(
        name="tuned",
        model=pf.pretrained(more),
        dpo=pf.Dpo(lora=pf.Lora(rank=2)),
        data=pf.Data(train="pairs.jsonl", validation="other.jsonl", tokenizer=more),
        train=pf.Training(steps=2, batch_size=2, seq_len=32),
    )
    return made("size", "measure", {"model": tuned})
"""


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    experiment = pipeline(tmp_path_factory.mktemp("chain") / "exp", CHAIN, "levanter")
    template = "{% for turn in messages %}{{ turn.content }} <eos> {% endfor %}"
    write_tokenizer(experiment.folder / "tokenizer", chat_template=template)
    for name, start in (("pairs", 0), ("other", 9)):
        pairs = [{"prompt": f"w{start + n}", "chosen": "w2", "rejected": "w3"} for n in range(4)]
        lines = "".join(json.dumps(pair) + "\n" for pair in pairs)
        (experiment.folder / f"{name}.jsonl").write_text(lines)
    experiment.planned, experiment.outcome = experiment("plan"), experiment()
    return experiment


@pytest.mark.engine
def test_one_launch_goes_from_a_file_through_a_sweep_to_a_tuned_model(chain):
    planned, found = nodes(chain.planned), nodes(chain.outcome)
    assert [run["name"] for run in chain.outcome.runs] == [
        "tiny-lr1e-2",
        "tiny-lr1e+30",
        "more",
        "tuned",
    ]
    assert (planned["more"]["steps"], planned["more"]["fits"]) == (None, True)
    assert planned["tuned"]["parameters"] == found["tuned"]["parameters"]
    best = found["best-tiny"]
    assert (best["winner"], best["left_out"]) == ("tiny-lr1e-2", ["tiny-lr1e+30"])
    assert found["more"]["final"]["eval/loss"] < best["final"]["eval/loss"]
    assert record(found["more"]["path"])["lineage"]["id"] == best["winner_id"]
    needs = record(found["tuned"]["path"])["needs"]
    assert needs["model.weights"] == {"id": found["more"]["id"], "kind": "run", "part": "hf"}
    assert found["size"]["final"] == {"layers": 2}
    assert "metrics.jsonl" not in Path(found["size"]["path"], "files.json").read_text()
    assert {one["action"] for one in nodes(chain("plan")).values()} == {
        "keep it",
        "take tiny-lr1e-2",
    }


@pytest.mark.engine
def test_an_override_with_only_leaves_the_earlier_stages_finished(chain):
    last = nodes(chain("plan", "--only", "tuned", "--set", "optimizer.lr=0.5"))
    assert [name for name, one in last.items() if one["state"] == "planned"] == ["tuned"]
    assert "optimizer.lr: 0.01 -> 0.5" in last["tuned"]["why"][0]
    assert "would also take tiny-lr1e-2 back" in chain("--from-step", 0, code=2).err


@pytest.mark.engine
def test_the_report_draws_the_graph(chain, tmp_path):
    chain("report", "--output", tmp_path / "page.html")
    drawn = (tmp_path / "page.html").read_text().partition("<svg")[2].partition("</svg>")[0]
    assert drawn.count("<rect") == 6 and "tiny-lr1e-2 is train.init.run of more" in drawn


@pytest.mark.engine
def test_a_moved_store_stays_finished_and_its_adapter_finds_its_base(chain, tmp_path):
    ids = {name: one["id"] for name, one in nodes(chain.outcome).items()}
    home = chain.folder / "runs"
    shutil.copytree(home, moved := tmp_path / "moved")
    hidden = home.rename(chain.folder / "hidden")
    try:
        found = nodes(outcome := chain("--store", moved))
    finally:
        hidden.rename(home)
    assert {name: one["id"] for name, one in found.items()} == ids
    assert "has moved" in outcome.err and len(record(found["tuned"]["path"])["attempts"]) == 1
    adapter = json.loads(Path(found["tuned"]["path"], "hf/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == f"{moved}/{ids['more']}/hf"


@pytest.mark.engine
def test_a_whole_chain_is_made_again_from_a_moved_store_without_its_outputs(chain, tmp_path):
    found = nodes(chain.outcome)
    shutil.copytree(chain.folder / "runs", moved := tmp_path / "moved")
    for lost in (f"artifacts/{found['corpus']['id']}/out", f"{found['more']['id']}/hf"):
        shutil.rmtree(moved / lost)
    last = moved / "artifacts" / found["size"]["id"]
    verdicts = pinfold(tmp_path, "reproduce", last, "--chain").runs
    assert [(one["name"], one["verdict"]) for one in verdicts] == [
        (name, "identical") for name in ("corpus", "tiny-lr1e-2", "more", "tuned", "size")
    ]


def test_reuse_takes_a_run_of_other_code_and_says_so(finished, tmp_path):
    experiment = pipeline(tmp_path, 'return made("size", "measure", {"model": tiny})')
    shutil.copytree(finished.folder / "runs", tmp_path / "runs")
    old, lock = finished.outcome.run["id"], tmp_path / "requirements.lock"
    first_hash = lock.read_text().partition("\nfsspec==")[2].partition("sha256:")[2][:64]
    replace_in(lock, first_hash, "0" * 64)
    new = experiment("plan").run["id"]
    assert new != old
    assert experiment("--reuse").run["id"] == old
    run = experiment("status").run
    assert (run["id"], run["reused_for"], run["state"]) == (old, new, "done")
    assert "done (reused)" in experiment.text("status").out
    note = json.loads((tmp_path / f"runs/reused/{new}.json").read_text())
    assert note["id"] == old and note["differences"][0].startswith("lock")
    rewrite(experiment, 'return tiny.override({"train.seed": 1})')
    assert states(experiment("--reuse", "--stop-at", 1)) == {"tiny": "stopped"}
