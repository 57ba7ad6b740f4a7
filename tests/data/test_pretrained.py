"""A model's folder is read as transformers reads it, or is refused before training."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pinfold as pf
from pinfold.models.pretrained import Pretrained
from pinfold.store.location import Location
from support.launching import sets

SHAPE = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 4, "vocab_size": 32}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "num_hidden_layers": 1},
        {"model_type": "qwen3", "num_hidden_layers": 1, "num_attention_heads": 32},
        {"model_type": "olmo3", "num_hidden_layers": 4},
        {"model_type": "llama", "num_hidden_layers": 1, "rope_parameters": {"rope_theta": 500.0}},
    ],
)
def test_what_a_config_leaves_out_is_what_transformers_takes(tmp_path, config):
    from transformers import AutoConfig

    (tmp_path / "config.json").write_text(json.dumps(SHAPE | config))
    ours, theirs = pf.pretrained(str(tmp_path)), AutoConfig.from_pretrained(tmp_path)
    assert (ours.head_size, ours.kv_heads, ours.norm_eps, ours.sliding_window) == (
        getattr(theirs, "head_dim", 4),
        theirs.num_key_value_heads,
        theirs.rms_norm_eps,
        getattr(theirs, "sliding_window", None),
    )
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]


@pytest.fixture
def model(finished, tmp_path):
    """Writes a copy of a real export, with its config and its tensors changed."""
    export = finished.folder / "runs" / finished.outcome.run["id"] / "hf"

    def write(config=(), tensors=lambda weights: {}):
        weights = load_file(export / "model.safetensors")
        weights = {k: v for k, v in (weights | tensors(weights)).items() if v is not None}
        save_file(weights, tmp_path / "model.safetensors")
        changed = json.loads((export / "config.json").read_text()) | dict(config)
        (tmp_path / "config.json").write_text(json.dumps(changed))
        return Pretrained(str(tmp_path))

    return write


@pytest.mark.parametrize(
    ("head", "is_tied"),
    [
        (lambda weights: {}, False),
        (lambda weights: {"lm_head.weight": None}, True),
        (lambda weights: {"lm_head.weight": weights["model.embed_tokens.weight"].copy()}, True),
    ],
)
def test_a_stored_head_is_kept_whatever_the_config_says(model, head, is_tied):
    found = model({"tie_word_embeddings": True}, head)
    found.check_tensors()
    assert found.model.tie_embeddings == is_tied


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({}, {"model.layers.0.mlp.up_proj.bias": np.ones(40, np.float32)}, "up_proj.bias"),
        ({}, {"model.norm.weight": np.ones(16, np.int8)}, "quantized, as I8"),
        ({"num_hidden_layers": 1}, {}, "nothing would use its tensor model.layers.1"),
        ({"model_type": "llama"}, {}, "nothing would use .*_norm"),
        ({"vocab_size": 40}, {}, r"\[32, 16\], not \[40, 16\]"),
        ({"rope_theta": 10_000}, {}, "rope_theta as 10000, and in rope_parameters as 500000"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary_factor 0.5"),
    ],
)
def test_a_model_that_is_not_its_config_is_refused(model, config, tensors, message):
    with pytest.raises(pf.InputError, match=message):
        model(config, lambda _: tensors).check_tensors()


def test_an_index_that_an_earlier_save_left_is_passed_over(model, tmp_path):
    found = model()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "old"}}')
    with found.weight_files() as files:
        assert files == [tmp_path / "model.safetensors"]


def test_plan_names_weights_that_are_cut_short_and_an_adapter(model, tmp_path, finished):
    options = sets({"model.weights": model().path})
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "holds an adapter" in finished("plan", *options, code=2).err
    (tmp_path / "adapter_config.json").unlink()
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    assert "model.safetensors is cut short" in finished("plan", *options, code=2).err


def test_weights_behind_a_link_are_whole(model, tmp_path):
    found, weights = model(), tmp_path / "model.safetensors"
    size = weights.stat().st_size
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    found.check_tensors()
    assert Location.parse(weights).size() == size
