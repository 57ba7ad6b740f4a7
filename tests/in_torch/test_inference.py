"""The torch runtime on transformers' families, each held against transformers alone."""

import numpy as np
import pytest
import torch
from test_families import saved
from transformers import AutoModelForCausalLM

from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.sampling import Sampler
from pinfold.spec.sampling import Sampling
from support import tiny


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


def test_a_seed_gives_the_same_text_whatever_the_batch(tmp_path):
    sampler, _ = opened("qwen2", tmp_path)
    prompts = list(dict.fromkeys(tiny.sentences(80, seed=0)))

    def texts(chosen):
        written = sampler.sample(chosen, max_tokens=20, temperature=1, top_p=0.9, seed=3)
        return [one.text for one in written]

    together = texts(prompts)
    assert texts(prompts[::-1]) == together[::-1] and len(set(together)) > 60
    assert [text for one in prompts[:8] for text in texts([one])] == together[:8]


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
