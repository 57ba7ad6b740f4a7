"""A tokenizer's files give the ids that transformers gives, or are refused."""

import json
import shutil

import pytest

from pinfold.data.tokens.tokenizer import Tokenizer
from support import ROOT
from support.chat import write_chat_tokenizer

TEXT = "The <a> students <b>said <|endoftext|> that <c> they would bring the answer."
PLAIN = {"eos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}


def saved(folder, config=(), **files):
    shutil.copy(ROOT / "experiments/exp4634/tokenizer/tokenizer.json", folder)
    for name, content in {"tokenizer_config": PLAIN | dict(config), **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def listed(*tokens, first=512):
    return {"added_tokens_decoder": {str(n): one for n, one in enumerate(tokens, first)}}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        (listed({"content": "<a>", "special": True}, {"content": "<b>", "lstrip": True}), {}),
        ({"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"}, {}),
        ({"extra_special_tokens": {"image_token": "<a>"}, "mask_token": "<b>"}, {}),
        ({"cls_token": "<a>", "bos_token": "<b>", "unk_token": "<c>"}, {}),
        ({}, {"added_tokens": {"<b>": 513, "<a>": 512}}),
        ({"pad_token": "<a>"}, {"special_tokens_map": {"pad_token": {"content": "<b>"}}}),
        (listed({"content": "<a>"}), {"special_tokens_map": {"pad_token": "<b>"}}),
        ({"split_special_tokens": True}, {}),
        ({"add_bos_token": True, "bos_token": "<|endoftext|>", "add_prefix_space": True}, {}),
    ],
)
def test_what_the_other_files_add_is_read_as_transformers_reads_it(tmp_path, config, files):
    from transformers import AutoTokenizer

    path = saved(tmp_path, config, **files)
    ours, theirs = Tokenizer.load(path), AutoTokenizer.from_pretrained(path)
    assert ours.encode([TEXT]) == [[*theirs(TEXT).input_ids, theirs.eos_token_id]]
    assert (ours.size, ours.special_id("pad")) == (len(theirs), theirs.pad_token_id)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizer"])
def test_it_is_known_when_transformers_5_builds_other_rules(tmp_path, kind):
    from transformers import AutoTokenizer

    path, text = saved(tmp_path, {"tokenizer_class": kind}), "So.\nIt was  1990's cafe\u0301"
    ours = Tokenizer.load(path)
    is_same = ours.encode_open([text]) == [AutoTokenizer.from_pretrained(path)(text).input_ids]
    assert ours.is_rebuilt_otherwise() != is_same and is_same == (kind == "GPT2Tokenizer")


def test_dropout_is_off(tmp_path):
    clean = Tokenizer.load(saved(tmp_path)).encode([TEXT])
    content = json.loads((tmp_path / "tokenizer.json").read_text())
    content["model"]["dropout"] = 0.5
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert Tokenizer.load(str(tmp_path)).encode([TEXT] * 20) == clean * 20


LLAMA = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|endoftext|>"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"eos_token": None}, "no end-of-document token"),
        ({"eos_token": "</s>"}, "no end-of-document token"),
        (listed({"content": "<a>"}, first=600), "the id 600, and it comes out as 512"),
        (LLAMA | {"add_bos_token": True}, "add_bos_token: true"),
        (LLAMA | {"add_prefix_space": True}, "add_prefix_space: true"),
    ],
)
def test_plan_refuses_what_cannot_be_read_one_way(experiment, config, message):
    saved(experiment.folder / "tokenizer", config)
    assert message in experiment("plan", code=2).err


def test_plan_warns_that_added_tokens_outgrow_the_model(experiment):
    saved(experiment.folder / "tokenizer", listed({"content": "<a>"}))
    assert "has 513 tokens" in experiment("plan", "--set", "model.vocab_size=512").err


def test_a_text_that_spells_its_own_bos_and_eos_has_each_once(tmp_path):
    tokenizer = Tokenizer.load(write_chat_tokenizer(tmp_path))
    assert tokenizer.encode(["w1", "<bos> w1 <eos>", "w1<eos><eos>"]) == [[30, 4, 1]] * 3
