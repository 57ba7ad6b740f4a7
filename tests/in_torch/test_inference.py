"""The torch runtime on transformers' families, each held against transformers alone."""

import numpy as np
import peft
import pytest
import torch
from test_families import saved
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoModelForCausalLM

from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.engines.torch import families
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.loading import spread
from pinfold.engines.torch.paged import PagedTorch
from pinfold.inference.model import Model
from pinfold.inference.paging import Places, in_steps
from pinfold.inference.sizing import PAGE, Sizing
from pinfold.sampling import Sampler
from pinfold.spec.errors import InputError
from pinfold.spec.sampling import Sampling
from support import sampling, tiny


def opened(family, folder):
    tiny.write_tokenizer(folder / "base")
    path = saved(family, folder)
    return Sampler(path, engine="torch"), AutoModelForCausalLM.from_pretrained(path)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "mistral", "gemma3_text", "mixtral", "bloom", "mamba"]
)
def test_scores_and_greedy_text(family, tmp_path):
    sampler, theirs = opened(family, tmp_path)
    loaded, draws = sampler._loaded, np.random.default_rng(0)
    opening = draws.integers(3, 32, 20)
    rows = [np.r_[opening[:n], draws.integers(3, 32, 3)].astype("i4") for n in (20, 20, 9, 1)]
    options = [Option(row, np.arange(len(row)) >= len(row) - 3) for row in rows]
    for row, found in zip(rows, loaded.runtime.score(options), strict=True):
        log_probs = theirs(torch.tensor(row[None, :-1]).long()).logits[0, -3:].log_softmax(1)
        assert found.log_prob == pytest.approx(log_probs[range(3), row[-3:]].sum().item(), rel=1e-4)
    prompts = [Prompt("", tokens=row.tolist()) for row in rows]
    for prompt, (one,) in loaded.sample(prompts, Sampling(max_tokens=10)):
        written = theirs.generate(torch.tensor([prompt.tokens]), max_new_tokens=10, do_sample=False)
        assert one.tokens + [1] * one.stopped == written[0, len(prompt.tokens) :].tolist()


@pytest.mark.parametrize("architecture", ["llama", "olmo3"])
def test_log_probs_are_those_of_a_plain_forward_pass(architecture, tmp_path):
    model = sampling.random_export(tmp_path, architecture)
    sampling.check_against_the_reference(sampler := Sampler(model, engine="torch"), model)
    assert sampler._loaded.runtime._writer._takes_pages


def test_no_bit_depends_on_the_batch_and_a_mask_is_obeyed(tmp_path):
    sampler = Sampler(sampling.random_export(tmp_path, "qwen2"), engine="torch")
    sampling.check_no_bit_depends_on_the_batch(sampler)
    sampling.check_a_mask_is_obeyed(sampler)


def test_a_mask_is_obeyed_without_pages(tmp_path):
    sampling.check_a_mask_is_obeyed(opened("mamba", tmp_path)[0])


def test_bfloat16(tmp_path):
    model = sampling.random_export(tmp_path, "qwen3", spread=0.1)
    sampling.check_bfloat16_is_near(sampler := Sampler(model, dtype="bfloat16"), model)
    runtime = sampler._loaded.runtime
    assert runtime._writer._takes_pages and {
        p.dtype for p in runtime._decoder.inner.parameters()
    } == {torch.bfloat16}
    assert {buffer.dtype for buffer in runtime._decoder.inner.buffers()} == {torch.float32}


def test_hidden_states_are_those_of_transformers(tmp_path):
    sampler, theirs = opened("qwen2", tmp_path)
    expected = theirs(torch.tensor([text := sampling.OPENING[:20]]), output_hidden_states=True)
    for layer, states in sampler.score([text], layers=[0, 1, -1])[0].hidden_states.items():
        assert states == pytest.approx(expected.hidden_states[layer][0].detach().numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {"fan_in_fan_out": True}), ("qwen2", {"use_rslora": True, "lora_alpha": 3})],
)
def test_an_adapter_is_scored_as_peft_scores_it(family, settings, tmp_path):
    base, theirs = opened(family, tmp_path)
    adapted = peft.get_peft_model(theirs, peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.save_pretrained(tmp_path / "adapter")
    text = sampling.OPENING[:20]
    expected = adapted(torch.tensor([text])).logits[0].log_softmax(1)[range(19), text[1:]].tolist()
    (scored,) = Sampler(tmp_path / "base", adapter=tmp_path / "adapter").score([text])
    assert scored.log_probs == pytest.approx(expected, abs=1e-5)
    assert scored.log_probs != pytest.approx(base.score([text])[0].log_probs, abs=1e-3)


def test_an_adapter_that_unties_the_head_is_refused(tmp_path):
    settings = peft.LoraConfig(fan_in_fan_out=True, modules_to_save=["wte"])
    peft.get_peft_model(opened("gpt2", tmp_path)[1], settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="unties the embeddings from the head"):
        Sampler(tmp_path / "base", adapter=tmp_path / "adapter")


def test_attention_in_chunks_of_rows_changes_no_bit(tmp_path, monkeypatch):
    sampler = Sampler(sampling.random_export(tmp_path, "qwen2"), engine="torch")
    prompts = [sampling.OPENING[:length] for length in (3, 20, 40)]
    whole = sampler.sample(prompts, temperature=1, count=3, max_tokens=30)
    monkeypatch.setattr("pinfold.engines.torch.paged.GATHERED_TOKENS", 4 * PAGE)
    assert sampler.sample(prompts, temperature=1, count=3, max_tokens=30) == whole


def test_blocks_on_several_gpus_pass_their_tensors_on(tmp_path):
    """The GPUs are torch's fake ones, which compute nothing and refuse to mix devices."""
    model = Model(str(sampling.random_export(tmp_path, "qwen2", {"model.layers": 4})))
    inner = families.empty_model(model.shape, model.seq_len)
    devices = [torch.device("cuda", number) for number in range(2)]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        spread(inner, devices, torch.float32)
        decoder = Decoder(inner, devices[0])
        decoder.use_packed_attention()
        paged = PagedTorch(decoder, Sizing(model.shape, "float32", "gpu", 2), devices[0])
        paged.start(Places(*np.zeros((3, 2, PAGE), int)))
        logits = paged.predict(next(in_steps([([3], [0], [0], [PAGE], [1])], (4, 1), 1)))
    assert (logits.device, logits.shape) == (devices[0], (4, 32))
    assert [keys.device.index for keys, _ in paged._caches] == [0, 0, 1, 1]
    assert [block.mlp.up_proj.weight.device.index for block in inner.model.layers] == [0, 0, 1, 1]


@pytest.mark.parametrize("is_packed", [True, False])
def test_longrope_follows_each_texts_own_length(tmp_path, monkeypatch, is_packed):
    if not is_packed:
        monkeypatch.setattr(
            "pinfold.engines.torch.runtime.why_not_packed", lambda *_: "this test forbids it"
        )
    tiny.write_tokenizer(tmp_path / "base")
    path = saved("phi3", tmp_path)
    loaded, theirs = (
        Sampler(path, engine="torch")._loaded,
        AutoModelForCausalLM.from_pretrained(path),
    )
    opening = np.random.default_rng(0).integers(3, 32, 30).astype("i4")
    rows = [opening[:length] for length in (4, 10, 13, 14, 30)]
    options = [Option(row, np.arange(len(row)) > 0) for row in rows]
    for row, found in zip(rows, loaded.score(options), strict=True):
        log_probs = theirs(torch.tensor(row[None, :-1]).long()).logits[0].log_softmax(1)
        expected = log_probs[range(len(row) - 1), row[1:]].sum().item()
        assert found.log_prob == pytest.approx(expected, rel=1e-5)
    loaded.model.stop_ids = frozenset()
    prompts = [Prompt("", tokens=row.tolist()) for row in rows]
    for prompt, (one,) in loaded.sample(prompts, Sampling(max_tokens=8)):
        ids = list(prompt.tokens)
        for _ in range(8):
            ids.append(int(theirs(torch.tensor([ids])).logits[0, -1].argmax()))
        assert one.tokens == ids[-8:]


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_token_after_a_full_context_is_scored(tmp_path, monkeypatch, is_packed):
    if not is_packed:
        monkeypatch.setattr(
            "pinfold.engines.torch.runtime.why_not_packed", lambda *_: "this test forbids it"
        )
    sampler, theirs = opened("gpt2", tmp_path)
    row = np.random.default_rng(0).integers(3, 32, theirs.config.n_positions + 1).astype("i4")
    (found,) = sampler._loaded.score([Option(row, np.arange(len(row)) == len(row) - 1)])
    log_probs = theirs(torch.tensor(row[None, :-1]).long()).logits[0, -1].log_softmax(0)
    assert found.log_prob == pytest.approx(log_probs[row[-1]].item(), rel=1e-4)
