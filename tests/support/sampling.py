"""Random models, and what every runtime must do with them."""

import numpy as np
import pytest

from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.models.export.reference import reference_logits
from pinfold.models.export.writer import write_export
from support import tiny

SHAPES = {
    "llama": {},
    "qwen3": {},
    "qwen2": {"rope_scaling": None, "tie_embeddings": True},
    "mistral": {"rope_scaling": None, "sliding_window": 5},
    "olmo3": {"rope_scaling": None, "sliding_window": 5, "layers": 4},
}
OPENING = np.random.default_rng(0).integers(3, 32, 150).tolist()
PROMPTS = [OPENING[:length] for length in (150, 65, 33, 2, 1)]
"""They end at, and just after, the edges of the cache's pages."""


def random_export(folder, architecture, changes=(), spread=0.4):
    tiny.write_data(folder)
    shape = {f"model.{name}": value for name, value in SHAPES[architecture].items()}
    shape |= {"model.architecture": architecture, "train.seq_len": 256, **dict(changes)}
    run = tiny.tiny_run(folder).override(shape)
    run, draws = run.replace(model=run.model.resolved()), np.random.default_rng(0)
    weights = {
        name: draws.normal(len(one.shape) == 1, spread, one.shape).astype("f4")
        for name, one in run.inventory.parameters.items()
    }
    (folder / "model").mkdir()
    write_export(folder / "model", run, Tokenizer.of(run.data), weights)
    return folder / "model"


def reference_log_probs(model, tokens):
    """Return the distribution after each token, by the plain forward pass in NumPy."""
    logits = reference_logits(model, np.array(tokens))
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def check_against_the_reference(sampler, model, tolerance=1e-4):
    """Greedy tokens, sampled log-probabilities and scores are all the plain forward pass's."""
    for prompt, one in zip(PROMPTS, sampler.sample(PROMPTS, max_tokens=12), strict=True):
        expected = reference_log_probs(model, prompt + one.tokens)[len(prompt) - 1 :].argmax(1)
        assert one.tokens + [one.stop_token] * one.stopped == expected[:12].tolist()
    drawing = {"temperature": 1.5, "top_p": 0.95, "count": 5, "top_log_probs": 3}
    samples = sampler.sample(PROMPTS[1:], max_tokens=40, **drawing)
    assert max(len(one.tokens) for one in samples) > 32
    texts = [PROMPTS[1 + number // 5] + one.tokens for number, one in enumerate(samples)]
    for one, text, scored in zip(samples, texts, sampler.score(texts), strict=True):
        expected, start = reference_log_probs(model, text)[:-1], len(text) - len(one.tokens) - 1
        own = expected[range(len(text) - 1), text[1:]]
        assert scored.log_probs == pytest.approx(own, abs=tolerance)
        assert one.log_probs == pytest.approx(scored.log_probs[start:], abs=tolerance)
        for top, row in zip(one.top_log_probs, expected[start:], strict=True):
            assert [token for token, _ in top] == np.argsort(-row)[:3].tolist()
            assert [value for _, value in top] == pytest.approx(np.sort(row)[:-4:-1], abs=tolerance)


def check_no_bit_depends_on_the_batch(sampler):
    prompts = [*PROMPTS, *dict.fromkeys(tiny.sentences(30, seed=0, longest=70))]

    def sampled(chosen, count=2):
        return sampler.sample(chosen, max_tokens=40, temperature=1, top_p=0.9, seed=3, count=count)

    together = sampled(prompts)
    assert len({one.text for one in together}) > 50
    assert sampled(prompts[::-1], count=1) == together[::2][::-1]
    assert [one for prompt in prompts[:7] for one in sampled([prompt])] == together[:14]


def check_a_mask_is_obeyed(sampler):
    def only_even(tokens, logits):
        logits[1::2] = -np.inf
        return logits

    (one,) = sampler.sample([PROMPTS[2]], temperature=1, max_tokens=9, process=only_even)
    assert len(one.tokens) == 9 and not any(token % 2 for token in one.tokens)
    (scored,) = sampler.score([PROMPTS[2] + one.tokens])
    assert one.log_probs == pytest.approx(scored.log_probs[-9:], abs=1e-4)


def check_bfloat16_is_near(narrow, model):
    (one,) = narrow.sample([PROMPTS[2]], temperature=1, max_tokens=20, stop=(), seed=1)
    text = PROMPTS[2] + one.tokens
    expected = reference_log_probs(model, text)[range(len(text) - 1), text[1:]]
    errors = abs(narrow.score([text])[0].log_probs - expected)
    assert 1e-4 < errors.max() < 0.1
    assert one.tokens and one.log_probs == pytest.approx(expected[32:], abs=0.1)
