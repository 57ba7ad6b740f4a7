import importlib
import json
import math

import pytest

from pinfold.project.reproduce.results import read_results
from support import ROOT
from support.launching import on_this_harness

FOLDER = ROOT / "experiments/exp82"
SAMPLE = ROOT / "shared/data/contacts-v1-a75b3577"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_the_published_check_value(module):
    found = module("precision").measure(10, {(0, 6), (1, 9)}, {(1, 9): 3, (2, 8): 3, (0, 6): 1})
    assert [found[f"all/{name}_precision"] for name in ("r", "l", "l5")] == [0.5, 0.2, 0.5]
    assert found["all/auc"] == (7.5 + 7) / 16
    assert not any(name.startswith(("medium", "long")) for name in found)


def test_a_rollout_votes_once_for_a_pair_and_positions_wrap_around(module):
    stated = [(1998, 5), (5, 1998), (1998, 1999), (1998, 40), (2000, 7), (3, 9)]
    text = " ".join(f"<contact> <p{a}> <p{b}>" for a, b in stated) + " <contact> <p0> <ALA>"
    assert module("chains").stated_pairs(text, 1998, 12) == {(0, 7), (5, 11)}


def test_probabilities_rank_pairs_that_votes_leave_tied(module, tmp_path):
    chain = module("chains").Chain("one", ["ALA"] * 12, {(2, 9)})
    row, document = module("prompts").draw(chain, 0)
    (tmp_path / "chains").write_text(json.dumps({"entry": "one", "document": document}))
    text = " <contact> <p0> <p7> <contact> <p9> <p2> <contact> <p7> <p0>"
    log_probs = list(map(math.log, [1, 0.5, 0.1, 0.01, 0.5, 0.4, 1, 1, 1, 0.9]))
    rollout = row | {"start": 0, "completion": text, "log_probs": log_probs}
    rollout["stop_reason"] = "stop_text"
    votes = module("votes")
    assert votes.probabilities(rollout, 12) == pytest.approx({(0, 7): 0.05, (2, 9): 0.2})
    (tmp_path / "rollouts").write_text(json.dumps(rollout))
    for by_probability, expected in {False: 0, True: 1}.items():
        found = votes.score(tmp_path, tmp_path / "chains", tmp_path / "rollouts", by_probability)
        assert found["eval/all/r_precision"] == expected


def test_a_drawn_document_is_the_same_chain_from_another_start(module):
    chains = module("chains")
    for chain in chains.read_chains(SAMPLE / "validation.jsonl.gz"):
        drawn = [module("prompts").draw(chain, number) for number in range(3)]
        assert len({row["start"] for row, _ in drawn}) > 1
        for row, document in drawn:
            assert chains.parse(chain.entry, document) == chain and chain.contacts
            assert row["max_tokens"] == 6 * len(chain.residues) + 128


def test_the_nearest_sequence_carries_contacts_across_gaps(module, tmp_path):
    chains = module("chains")
    known = chains.read_chains(SAMPLE / "validation.jsonl.gz")[:3]
    whole = max(known, key=lambda one: len(one.residues))
    kept = [k for k in range(len(whole.residues)) if k >= 4 and not 40 <= k < 44]
    pairs = ((kept.index(i), kept.index(j)) for i, j in whole.contacts if i in kept and j in kept)
    cut = chains.Chain(
        "cut", [whole.residues[k] for k in kept], {p for p in pairs if p[1] - p[0] > 5}
    )
    for name, members in {"asked": [cut], "known": known}.items():
        rows = ({"entry": c.entry, "document": module("prompts").draw(c, 0)[1]} for c in members)
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    found = module("baselines").nearest(tmp_path, tmp_path / "asked", tmp_path / "known")
    assert found["eval/all/r_precision"] > 0.97


@pytest.mark.parametrize("scale", ["smoke", "laptop"])
def test_in_the_committed_results_a_memorized_chain_is_found(scale):
    """Other tests hold the experiment to these results."""
    scores = {one["name"]: one.get("scores") for one in read_results(FOLDER, scale, True)}
    assert scores["memorized"]["eval/all/r_precision"] > 0.9
    assert scores["random"]["eval/all/r_precision"] < 0.05


def test_the_full_scale_asks_for_a_stored_run(tmp_path):
    (tmp_path / "shared").symlink_to(ROOT / "shared")
    experiment = on_this_harness("exp82", tmp_path / "experiments/exp82")
    assert "Pass --run PATH" in experiment("--scale", "full", code=2).err
