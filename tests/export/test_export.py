import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import export_check
from pinfold import PinfoldError
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import open_engine
from pinfold.models.export import verify, writer
from pinfold.models.export.tensors import write_tensors
from support import tiny
from support.launching import record

pytestmark = pytest.mark.engine
LLAMA = {"model.architecture": "llama", "model.tie_embeddings": True, "model.rope_scaling": None}


def trained(folder, changes):
    tiny.write_data(folder)
    tiny.write_tokenizer(folder / "tokenizer", chat_template="{{ messages[0].content }}")
    run = tiny.tiny_run(folder).override(changes)
    tokenizer = Tokenizer.load(run.data.tokenizer)
    tokens = verify.probe_tokens(tokenizer.size, run.train.seq_len)
    with open_engine(run) as engine:
        engine.initialize()
        list(itertools.islice(engine.updates(tiny.prepared(run)), 4))
        return run, engine.hugging_face_weights(), (tokenizer, tokens, engine.logits(tokens))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("qwen"), {})


def edit_config(**changes):
    """`...` removes a key."""

    def edit(folder):
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(
            json.dumps({k: v for k, v in config.items() if v is not ...})
        )

    return edit


def edit_weights(change):
    def edit(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file(weights, folder / "model.safetensors")

    return edit


KEY = "model.layers.1.self_attn.k_proj.weight"
UNSCALED = {"rope_type": "default", "rope_theta": 500_000}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (edit_config(rope_theta=..., rope_scaling=...), "different RoPE settings"),
        (edit_config(rope_scaling=None, rope_parameters=UNSCALED), "trainer's logits"),
        (edit_config(rms_norm_eps=1e-6), "trainer's logits"),
        (edit_config(tie_word_embeddings=True), "no layer uses: lm_head"),
        (edit_weights(lambda w: w.update({KEY: w[KEY].T.copy()})), "trainer's logits"),
        (edit_weights(lambda w: w.update({KEY: w[KEY] * float("nan")})), "trainer's logits"),
        (edit_weights(lambda w: w.pop(KEY)), "lacks the weight"),
        (lambda folder: tiny.write_tokenizer(folder, tiny.WORDS[::-1]), "ids that training used"),
    ],
)
def test_reading_back_catches_a_fault_in_the_files(qwen, tmp_path, fault, message):
    run, weights, probe = qwen
    writer.write_export(tmp_path, run, probe[0], weights)
    assert verify.check_read_back(tmp_path, *probe) < 1e-5
    fault(tmp_path)
    with pytest.raises(PinfoldError, match=message):
        verify.check_read_back(tmp_path, *probe)


def test_a_tied_sharded_llama_loads_in_both_transformers(tmp_path, monkeypatch):
    run, weights, probe = trained(tmp_path, LLAMA)
    folder = tmp_path / "hf"
    folder.mkdir()
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 10_000)
    writer.write_export(folder, run, probe[0], weights)
    assert len(list(folder.glob("*.safetensors"))) > 2
    config = json.loads((folder / "tokenizer_config.json").read_text())
    assert config["chat_template"] == (folder / "chat_template.jinja").read_text() != ""
    assert verify.check_read_back(folder, *probe) < 1e-5
    assert max(verify.check_in_transformers(folder, *probe).values()) < 1e-5


def test_transformers_4_would_notice_lost_rope_settings(qwen, tmp_path):
    run, weights, probe = qwen
    writer.write_export(tmp_path, run, probe[0], weights)
    edit_config(rope_theta=..., rope_scaling=...)(tmp_path)
    with pytest.raises(
        PinfoldError, match=r"in transformers 4.* does not give the trainer's logits"
    ):
        verify.check_in_transformers(tmp_path, *probe)


def test_any_kept_checkpoint_exports_and_loads_in_both_transformers(finished, tmp_path):
    shutil.copytree(finished.folder / "runs", tmp_path / "runs")
    store = ["--store", tmp_path / "runs"]
    assert "Choose from: 9, 12" in finished("export", *store, "--step", 1, code=2).err
    run = finished("export", *store, "--step", 9, "--verify").run
    export = run["exports"]["hf-step-9"]
    assert [name[:14] for name in export["logit_error"]] == [
        "read_back",
        "transformers 4",
        "transformers 5",
    ]
    assert export["verified_tokens"] == 32 and export["weights_sha256"] != run["weights_sha256"]
    generation = json.loads(Path(export["path"], "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["pad_token_id"]) == (1, 0)
    assert record(run["path"])["state"] == "done" and "hf" in run["exports"]


def test_weights_are_written_one_at_a_time_as_the_library_would(qwen, tmp_path):
    _, weights, _ = qwen
    write_tensors(weights, tmp_path / "ours")
    whole = {name: np.ascontiguousarray(one) for name, one in weights.items()}
    save_file(whole, tmp_path / "theirs", metadata={"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_at_8192_tokens_rounding_passes_and_a_wrong_setting_fails(tmp_path):
    """On the first two layers of SmolLM2. `benchmarks/export_check.py` takes all of them."""
    found = dict(export_check.outcomes(tmp_path, layers=2))
    assert [name for name in found if not found[name].passes] == list(export_check.FAULTS)
