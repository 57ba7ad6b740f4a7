"""The torch engine on transformers' families, each held against transformers alone."""

import itertools
import json
import math

import numpy as np
import psutil
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import pinfold as pf
from pinfold.data.batching.rows import Order, read_addresses
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import open_engine
from pinfold.engines.torch import families
from pinfold.engines.torch.deferred import built_lazily
from pinfold.engines.torch.first_weights import first_weights
from pinfold.engines.torch.sharing import SharedRows
from pinfold.models.export.verify import check_read_back, probe_tokens
from pinfold.models.export.writer import write_export
from pinfold.torch import PackedRows
from support import chat, tiny

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 32, "initializer_range": 0.1}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 1}
LLAMA = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4, 8, 16]}
FAMILIES = {
    "gpt2": {"n_head": 4, "n_positions": 64, **NO_DROPOUT},
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "mistral": LLAMA | {"sliding_window": 6},
    "gemma3_text": LLAMA | {"head_dim": 16, "sliding_window": 6, "sliding_window_pattern": 2},
    "mixtral": LLAMA | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "llama": LLAMA | {"attention_bias": True},
    "qwen3": LLAMA | {"head_dim": 8, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "phi3": LLAMA | {"original_max_position_embeddings": 12, "rope_parameters": LONG_ROPE},
    "bloom": {"n_head": 4},
    "falcon": {"num_attention_heads": 4},
    "mamba": {},
    "gemma2": LLAMA | {"head_dim": 8, "attn_logit_softcapping": 0.1, "query_pre_attn_scalar": 1},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.002},
}
UNPACKED = dict.fromkeys(["bloom", "falcon"], "attention of its own") | {"gemma2": "softcap"}
UNPACKED |= dict.fromkeys(["mamba", "lfm2"], "depend on the tokens before")


def saved(family, folder, **more):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | more)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    return str(folder / "base")


def on_torch(run, base, changes=()):
    own = {"engine": "torch", "model": pf.pretrained(base), "execution.compile": False}
    return run.override(own | {"schedule.warmup": 0, "data.seed": 0}).override(dict(changes))


def documents_of(run, data):
    """Those of the first batch, each with which of its next tokens count."""
    order = Order(run, {split: rows.rows for split, rows in data.packed.items()})
    for row in read_addresses(data.packed, list(map(order.at, range(run.train.batch_size))), 0):
        for own in (row.segments == n for n in set(row.segments) - {-1}):
            yield torch.tensor(row.tokens[own]).long(), torch.tensor(row.targets()[own])


def summed_loss(model, tokens, counts):
    """The last token is no input, so it does not make LongRoPE switch."""
    tokens, counts, targets = tokens[:-1], counts[:-1], tokens[1:]
    logits = model(tokens[None]).logits[0]
    return torch.nn.functional.cross_entropy(logits[counts], targets[counts], reduction="sum")


def stored_names(folder):
    return load_file(f"{folder}/model.safetensors").keys()


def exported(engine, run, folder):
    folder.mkdir()
    tokenizer, tokens = Tokenizer.of(run.data), probe_tokens(32, run.train.seq_len)
    write_export(folder, run, tokenizer, engine.hugging_face_weights(), foreign=engine.foreign)
    assert check_read_back(folder, tokenizer, tokens, engine.logits(tokens), engine.foreign) < 1e-4
    return torch.tensor(tokens).long()[None], engine.logits(tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_step_is_that_of_each_document_alone_and_is_exported(family, tmp_path, caplog):
    base = saved(family, tmp_path, **({"router_aux_loss_coef": 0.0} if family == "mixtral" else {}))
    run = on_torch(chat.sft_run(tmp_path), base, {"execution.microbatch": 2})
    data = tiny.prepared(run)
    theirs = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    documents = list(documents_of(run, data))
    loss = sum(summed_loss(theirs, *one) for one in documents) / sum(c.sum() for _, c in documents)
    loss.backward()
    norm = torch.nn.utils.get_total_norm(
        [p.grad for p in theirs.parameters() if p.grad is not None]
    )
    assert len(documents) > 2 * run.train.batch_size and run.parameters == theirs.num_parameters()
    assert run.model.is_native == (family in ("qwen2", "mistral"))
    with open_engine(run) as engine:
        engine.initialize()
        first, *_, last = engine.updates(data)
        assert engine.model.is_packed == (family not in UNPACKED)
        assert UNPACKED.get(family, "") in caplog.text
        assert first["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert first["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert engine.evaluate(data)["eval/loss"] < first["train/loss"] > last["train/loss"]
        tokens, logits = exported(engine, run, tmp_path / "hf")
    assert pf.pretrained(str(tmp_path / "hf")).parameters == run.parameters
    assert stored_names(tmp_path / "hf") == stored_names(base)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager")
    assert loaded(tokens).logits[0].detach().numpy() == pytest.approx(logits, abs=1e-4)


@pytest.mark.parametrize(
    "family", ["gpt2", "qwen2", "gemma3_text", "mixtral", "bloom", "falcon", "mamba"]
)
def test_dpo_of_an_adapter_starts_at_its_reference_and_loads_in_peft(family, tmp_path):
    base = saved(family, tmp_path, **({"resid_pdrop": 0.5} if family == "gpt2" else {}))
    run = on_torch(chat.dpo_run(tmp_path), base, {"dpo.lora.dropout": 0.1})
    data = tiny.prepared(run)
    with open_engine(run) as engine:
        engine.initialize()
        first, *_ = engine.updates(data)
        assert first["train/dpo_loss"] == pytest.approx(math.log(2), abs=1e-5)
        assert engine.evaluate(data)["eval/loss"] < 0.68
        tokens, logits = exported(engine, run, tmp_path / "hf")
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "hf/adapter"
    )
    assert loaded(tokens).logits[0].detach().numpy() == pytest.approx(logits, abs=1e-4)
    adapter = sum(p.numel() for name, p in loaded.named_parameters() if "lora_" in name)
    assert run.trained_parameters == adapter


def test_the_experts_auxiliary_loss_is_transformers(tmp_path):
    tiny.write_data(tmp_path)
    base = saved("mixtral", tmp_path)
    run = on_torch(tiny.tiny_run(tmp_path), base, {"data.packing": "chunks"})
    data, theirs = tiny.prepared(run), AutoModelForCausalLM.from_pretrained(base)
    tokens = torch.stack([tokens for tokens, _ in documents_of(run, data)])
    wanted = theirs(tokens, labels=tokens, output_router_logits=True)
    wanted.loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters()])
    with open_engine(run) as engine:
        engine.initialize()
        first = next(engine.updates(data))
    assert first["train/aux_loss"] == pytest.approx(wanted.aux_loss.item(), rel=1e-5)
    assert first["train/loss"] == pytest.approx(wanted.loss.item(), rel=1e-5)
    assert first["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    experts = sum(p.numel() for name, p in theirs.named_parameters() if ".experts." in name)
    assert run.inventory.multiplied == run.non_embedding_parameters - experts // 2


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "phi3", "gpt_neox", "opt", "qwen3_moe"])
def test_a_family_trains_from_its_sizes(family, tmp_path):
    tiny.write_data(tmp_path)
    few = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = few if family == "qwen3_moe" else None
    model = pf.Transformer(
        architecture=family, layers=2, width=32, mlp_width=40, heads=4, vocab_size=32, config=config
    )
    run = tiny.tiny_run(tmp_path).override(
        {"engine": "torch", "model": model, "execution.compile": False}
    )
    with open_engine(run) as engine:
        engine.initialize()
        first, *_, last = engine.updates(tiny.prepared(run))
        assert last["train/loss"] < first["train/loss"] and engine.model.is_packed
        exported(engine, run, tmp_path / "hf")
    found = pf.pretrained(str(tmp_path / "hf"))
    assert (found.layers, found.width, found.mlp_width, found.parameters) == (
        2,
        32,
        40,
        run.parameters,
    )
    assert run.non_embedding_parameters < 20_000


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_new_tokens_grow_the_tables_which_an_adapter_then_carries(family, tmp_path):
    base = saved(family, tmp_path)
    changes = {"data.special_tokens": ["<turn>"], "model.vocab_size": 33}
    changes |= {"sft.lora": pf.Lora(rank=2, embeddings=True)}
    changes |= {"data.chat_template": chat.TEMPLATE.replace("<end>", "<turn>")}
    run, theirs = (
        on_torch(chat.sft_run(tmp_path), base, changes),
        AutoModelForCausalLM.from_pretrained(base),
    )
    with open_engine(run) as engine:
        engine.initialize()
        row = engine.model.inner.get_input_embeddings().weight[32].detach().clone()
        torch.testing.assert_close(row, theirs.get_input_embeddings().weight.mean(0))
        list(engine.updates(tiny.prepared(run)))
        assert not torch.equal(row, engine.model.inner.get_input_embeddings().weight[32])
        tokens, logits = exported(engine, run, tmp_path / "hf")
    theirs.resize_token_embeddings(33, mean_resizing=False)
    loaded = PeftModel.from_pretrained(theirs, tmp_path / "hf/adapter")
    assert loaded(tokens).logits[0].detach().numpy() == pytest.approx(logits, abs=1e-4)
    assert 32 in json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").encode("w1<turn>")[-1] == 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sft.lora": pf.Lora(targets=["c_atn"])}, "Did you mean 'c_attn'"),
        ({"model.config.n_layer": 3}, "model.layers would be ignored"),
        ({"model.kv_heads": 2}, "a gpt2 has no such size"),
        ({"model.architecture": "gtp2"}, "runs no remote code. Did you mean 'gpt2'"),
        ({"model.config.n_positions": 128}, "mismatched keys"),
    ],
)
def test_what_does_not_suit_the_family_is_named(changes, message, tmp_path):
    run = on_torch(chat.sft_run(tmp_path), saved("gpt2", tmp_path), changes)
    with pytest.raises(pf.InputError, match=message), open_engine(run):
        pass


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    base = saved("bert", tmp_path, num_attention_heads=4, intermediate_size=8)
    with (
        pytest.raises(pf.InputError, match="sees later tokens"),
        open_engine(on_torch(chat.sft_run(tmp_path), base)),
    ):
        pass


@pytest.mark.parametrize("window", [None, 1, 7, 600])
def test_packed_attention_and_its_gradients_are_those_of_a_dense_mask(window):
    torch.manual_seed(0)
    segments = torch.tensor([[0] * 3 + [1] * 1100 + [-1] * 5, [-1] * 4 + [0] * 1 + [1] * 1103])
    query, key, value = (torch.randn(2, n, 1108, 8, requires_grad=True) for n in (4, 2, 2))
    behind = torch.arange(1108)[:, None] - torch.arange(1108)
    mask = (segments[:, :, None] == segments[:, None]) & (behind >= 0) & (behind < (window or 1108))
    attend = torch.nn.functional.scaled_dot_product_attention
    sides = (
        PackedRows(segments).attend(query, key, value, window=window),
        attend(query, key, value, mask[:, None], enable_gqa=True),
    )
    ours, theirs = (
        [one, *torch.autograd.grad(one.square().sum(), (query, key, value))] for one in sides
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_muon_sizes_an_update_by_the_outputs_and_inputs_even_of_a_transposed_matrix(tmp_path):
    base = saved("gpt2", tmp_path)
    for scaling, wanted in (("original", 2.0), ("match_adamw", 0.2 * 128**0.5)):
        muon = pf.Muon(lr=0.01, scaling=scaling, weight_decay=0, adam_lr=1e-4)
        run = on_torch(chat.sft_run(tmp_path), base, {"optimizer": muon})
        with open_engine(run) as engine:
            engine.initialize()
            before = {name: one.copy() for name, one in engine.hugging_face_weights().items()}
            list(itertools.islice(engine.updates(tiny.prepared(run)), 1))
            moved = {
                name: one - before[name] for name, one in engine.hugging_face_weights().items()
            }
        sizes = np.linalg.svd(moved["transformer.h.0.mlp.c_fc.weight"], compute_uv=False)
        assert np.median(sizes) == pytest.approx(0.01 * wanted, rel=0.3)
        assert np.abs(moved["transformer.wte.weight"]).max() == pytest.approx(1e-4, rel=1e-2)


def test_what_documents_open_with_is_computed_once():
    documents = [[5, 6, 7], [9], [5, 6, 8, 1], [5, 6, 7, 2], [6]]
    tokens, positions = (
        torch.tensor([*itertools.chain(*documents)]),
        torch.cat([torch.arange(len(d)) for d in documents]),
    )
    rows = SharedRows(tokens, positions, shares=True)
    assert len(rows.kept) == 8 and torch.equal(tokens[rows.kept][rows.places], tokens)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("start", ["seed", "files", "grown"])
def test_a_seed_gives_the_weights_and_the_adapter_of_transformers_and_peft(family, start, tmp_path):
    shape, lora = pf.pretrained(saved(family, tmp_path)), pf.Lora(rank=2)
    changes = {"seed": {"weights": None}, "files": {}, "grown": {"vocab_size": 33}}[start]
    run = tiny.tiny_run().override(
        {"engine": "torch", "model": shape.replace(**changes), "lora": lora}
    )
    torch.manual_seed(run.train.seed)
    if start == "seed":
        theirs = families.from_config(run.model, run.train.seq_len)
    else:
        theirs = AutoModelForCausalLM.from_pretrained(shape.weights)
        theirs.resize_token_embeddings(run.model.vocab_size, mean_resizing=False)
    families.adapt(theirs, lora)
    make = first_weights(run, run.model.weights)
    for name, wanted in reversed([*theirs.named_parameters(), *theirs.named_buffers()]):
        is_grown = start == "grown" and wanted.shape[:1] == (33,)
        assert is_grown or torch.equal(make(name), wanted), name


def test_a_model_that_is_drawn_takes_no_memory_until_a_tensor_is_asked_for():
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(6)))

    before = psutil.Process().memory_info().rss
    make = built_lazily(build)
    assert psutil.Process().memory_info().rss - before < 2.5 * make("5.weight").nbytes


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tensors_of_a_huge_model_follow_the_familys_own_initialization(
    family, tmp_path, monkeypatch
):
    monkeypatch.setattr("pinfold.engines.torch.first_weights._MOST_DRAWN_IN_ORDER", 0)
    shape = pf.pretrained(saved(family, tmp_path)).replace(weights=None)
    run = tiny.tiny_run().override({"engine": "torch", "model": shape})
    theirs = families.from_config(shape, run.train.seq_len)
    make, under_another_seed = (
        first_weights(each, None) for each in (run, run.override({"train.seed": 9}))
    )
    for name, wanted in [*theirs.named_parameters(), *theirs.named_buffers()]:
        drawn, wanted = make(name), wanted.detach()
        if torch.equal(drawn, under_another_seed(name)):
            assert torch.equal(drawn, wanted), name
        else:
            assert torch.equal(drawn, make(name))
            assert drawn.std().item() == pytest.approx(wanted.std().item(), rel=0.3), name


def test_a_tied_head_that_is_not_the_embeddings_is_refused(tmp_path):
    file = f"{saved('gpt2', tmp_path)}/model.safetensors"
    save_file(load_file(file) | {"lm_head.weight": torch.ones(32, 32)}, file, {"format": "pt"})
    run = on_torch(chat.sft_run(tmp_path), str(tmp_path / "base"))
    with pytest.raises(pf.InputError, match="tie_word_embeddings is true"), open_engine(run):
        pass


def test_experts_multiply_in_the_runs_precision(tmp_path, monkeypatch):
    seen, product = set(), torch.nn.functional.grouped_mm
    run = on_torch(chat.sft_run(tmp_path), saved("mixtral", tmp_path))
    with open_engine(run := run.override({"train.precision": "bfloat16"})) as engine:
        engine.initialize()
        monkeypatch.setattr(
            torch.nn.functional,
            "grouped_mm",
            lambda rows, weight, **more: seen.add(weight.dtype) or product(rows, weight, **more),
        )
        next(engine.updates(tiny.prepared(run)))
    assert seen == {torch.bfloat16}
