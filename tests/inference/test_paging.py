"""Who gets which pages of the key-value cache, and how many texts fit."""

import numpy as np
import pytest

import pinfold as pf
from pinfold.engines.servers.vllm import ranks_for
from pinfold.inference.choosing import NUMPY
from pinfold.inference.generation import Generation
from pinfold.inference.paging import write_paged
from pinfold.inference.sizing import PAGE, Sizing
from pinfold.spec.errors import InputError
from pinfold.spec.sampling import Sampling

GIB, VOCABULARY = 2**30, 97
LLAMA_8B = pf.Transformer(
    layers=32, width=4096, mlp_width=14336, heads=32, kv_heads=8, vocab_size=128_256
).replace(architecture="llama")


def following(tokens):
    return sum((position + 1) * token for position, token in enumerate(tokens)) % VOCABULARY


class SummingModel:
    """Its next token depends on every token and position that a row sees in the cache."""

    arrays = NUMPY

    def __init__(self, texts):
        self.sizing = Sizing(LLAMA_8B.replace(layers=1), "float32", "gpu")
        self.free = self.sizing.working(300) + texts * self.sizing.cache(300)
        self.cache, self.tokens_read = np.zeros(0, int), 0

    def free_bytes(self):
        return self.free

    def start(self, places):
        self.places, self.cache = places, np.resize(self.cache, places.ends.size)

    def read(self, step):
        self.cache[step.places] = step.tokens
        self.tokens_read += np.count_nonzero(step.places)

    def predict(self, step):
        self.cache[step.places] = step.tokens
        positions, orders, ends = (field[step.pages] for field in self.places)
        is_seen = (orders <= step.orders[..., None]) & (step.orders[..., None] < ends)
        terms = is_seen * (positions + 1) * self.cache.reshape(-1, PAGE)[step.pages]
        return np.eye(VOCABULARY, dtype="f4")[terms.sum((1, 2)) % VOCABULARY]


def drafts_for(prompts, limits, count=1):
    return [
        Generation(prompt, index, Sampling(), {0}, str, max_tokens=int(limit), seq_len=300)
        for prompt, limit in zip(prompts, limits, strict=True)
        for index in range(count)
    ]


@pytest.mark.parametrize("texts", [1, 3, 200])
def test_each_text_sees_just_its_own_tokens_and_each_prompt_is_read_once(texts):
    draws = np.random.default_rng(texts)
    prompts = [draws.integers(1, VOCABULARY, n).tolist() for n in (1, *draws.integers(2, 200, 24))]
    model, drafts = SummingModel(texts), drafts_for(prompts, draws.integers(1, 100, 25), count=7)
    assert sorted(map(id, write_paged(model, drafts))) == sorted(map(id, drafts))
    for draft in drafts:
        for number, step in enumerate(draft.steps):
            assert step.token == following(draft.prompt + draft.written[:number])
    assert model.tokens_read == sum(len(prompt) - 1 for prompt in prompts)
    assert model.cache.size * model.sizing.cache(0) / (2 * PAGE) <= model.free


def test_a_text_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match="no room on its device for a text of 300 tokens"):
        list(write_paged(SummingModel(0.9), drafts_for([[1] * 250], [50])))


def test_the_sizes_of_llama_8b():
    whole, halved = (Sizing(LLAMA_8B, "bfloat16", "gpu", devices) for devices in (1, 2))
    assert whole.weights == 2 * 8_030_261_248
    assert whole.cache(8192 - 2 * PAGE) == 2 * halved.cache(8192 - 2 * PAGE) == GIB
    assert halved.weights == whole.weights / 2 + 2 * 128_256 * 4096
    assert whole.batch(8192, 50 * GIB) == 47 and whole.batch(512, 50 * GIB) == 128


def test_a_small_model_with_a_long_context_fits_a_small_gpu():
    shape = LLAMA_8B.replace(layers=24, width=2048, mlp_width=8192, kv_heads=32, vocab_size=49_152)
    sizing = Sizing(shape, "float32", "gpu")
    assert sizing.batch(8192, 14 * GIB - sizing.weights) == 1


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks"), [(32, 8, 8), (9, 3, 3), (28, 4, 4), (16, 2, 8)]
)
def test_vllm_takes_as_many_of_eight_gpus_as_the_heads_allow(heads, kv_heads, ranks):
    assert ranks_for(LLAMA_8B.replace(heads=heads, kv_heads=kv_heads, width=64 * heads), 8) == ranks
