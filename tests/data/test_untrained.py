"""An adapter is refused a token that its base cannot write, in the shapes that real heads have."""

import ml_dtypes
import numpy as np
import pytest

import pinfold as pf
from benchmarks.sft import SMOLLM
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.models import untrained
from pinfold.models.pretrained import Pretrained
from support import chat, tiny
from support.launching import Experiment
from support.vocabularies import backend_of, write_model

SMOLLM_BASE = "hf://HuggingFaceTB/SmolLM2-135M@93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
BOS, EOS, START, END = 1, 2, 3, 4
SIZE = backend_of("byte-level").get_vocab_size()


def base(folder, alike=(), zero=(), spare=0, dtype="f4", name="lm_head.weight"):
    """Write a model whose rows share a large mean, as a trained head's do."""
    draws = np.random.default_rng(0)
    head = draws.normal(3, 1, (SIZE + spare, 16))
    unseen = [*alike, *range(SIZE, SIZE + spare)]
    head[unseen], head[list(zero)] = draws.normal(2, 0.01, (len(unseen), 16)), 0
    sizes = {"vocab_size": SIZE + spare, "tie_word_embeddings": name != "lm_head.weight"}
    return write_model(folder, "byte-level", head=head.astype(dtype), name=name, **sizes)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({}, []),
        ({"alike": [START, END], "dtype": ml_dtypes.bfloat16}, [START, END]),
        ({"alike": [END], "spare": 70, "name": "model.embed_tokens.weight"}, [END]),
        ({"alike": [END, 200], "dtype": "f2"}, [END]),
        ({"zero": [END], "name": "transformer.wte.weight"}, [END]),
        ({"spare": 70}, []),
    ],
    ids=["trained", "reserved", "tied and padded", "like an unseen byte", "zero", "only padded"],
)
def test_which_tokens_were_never_trained(tmp_path, shape, expected):
    path = base(tmp_path, **shape)
    assert untrained.untrained_ids(Pretrained(path), Tokenizer.load(path)) == expected


@pytest.mark.system
def test_smollm2_learnt_to_end_its_turns_only_when_it_was_tuned(tmp_path, monkeypatch):
    """The rows come from the hub by ranges of bytes, with no download of the weights."""
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    for path, expected in ((SMOLLM_BASE, True), (SMOLLM, False)):
        tokenizer = Tokenizer.load(path)
        ids = untrained.untrained_ids(Pretrained(path), tokenizer)
        assert (tokenizer.backend.token_to_id("<|im_end|>") in ids) == expected
        assert tokenizer.backend.token_to_id("<|endoftext|>") not in ids


def refusal(run):
    try:
        if ids := untrained.frozen_untrained_ids(run):
            untrained.require_learnable(run, tiny.prepared(run), ids)
    except pf.InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("objective", ["sft", "dpo", "lm"])
def test_only_a_frozen_token_that_is_a_target_is_refused(tmp_path, objective):
    run = {"sft": chat.sft_run, "dpo": chat.dpo_run, "lm": chat.sft_run}[objective](tmp_path)
    setting, token, text = f"{objective}.lora", END, "<|end|>"
    if objective == "lm":
        setting, token, text = "lora", EOS, "</s>"
        run = run.override(
            {"sft": None, "data.train": tiny.write_jsonl(tmp_path / "a.jsonl", ["a b"])}
        )

    def on(path):
        changes = {"model": pf.pretrained(path), "data.tokenizer": path, "data.validation": None}
        return run.override(changes | {setting: pf.Lora(), "train.seq_len": 256})

    assert not refusal(on(base(tmp_path / "prompted", alike=[BOS, START])))
    stuck = on(base(tmp_path / "stuck", alike=[BOS, token]))
    assert f"to write {text}, which" in refusal(stuck) and f"{setting}.embeddings=true" in refusal(
        stuck
    )
    assert not refusal(stuck.override({f"{setting}.embeddings": True}))
    assert not refusal(stuck.override({setting: None}))


@pytest.mark.system
def test_a_launch_on_a_base_model_is_refused_before_it_starts(tmp_path):
    changes = {"model": pf.pretrained(SMOLLM_BASE), "data.tokenizer": SMOLLM, "sft.lora": pf.Lora()}
    run = chat.sft_run(tmp_path / "exp").override(changes | {"train.seq_len": 256})
    experiment = Experiment.create(tmp_path / "exp", run, "levanter")
    deeper = ["--set", "model.layers=30"]  # The experiment's function sets its own depth.
    assert "is to learn to write <|im_end|>" in experiment(*deeper, code=2).err
    assert not list(experiment.folder.glob("runs/*/record.json"))
