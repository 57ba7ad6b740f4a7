"""Growing a model's embeddings for tokens that were added to its tokenizer."""

import contextlib
from typing import TypedDict

from pinfold.data.tokens.tokenizer import Tokenizer, tokenizer_digest
from pinfold.nodes.train.spec.data import Data
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.paths import has_revision, why_missing
from pinfold.store.cache import remembered_document


def with_room_for_new_tokens(run: Run) -> Run:
    """Return a run whose embeddings have room for the tokens added to its tokenizer.

    An adapter cannot learn a new token, so the embeddings are then trained beside it.
    """
    data, weights, rows = run.data, run.model.weights, run.model.vocab_size
    # Our own families fit their tokenizers, and those on the hub are not downloaded to plan.
    fits = run.model.is_native and has_revision(data.tokenizer) and data.tokenizer == weights
    may_have_more = data.special_tokens or (weights and not fits)
    if not may_have_more or not data.tokenizer or why_missing(data.tokenizer):
        return run
    sizes = _sizes(data)
    # A tokenizer whose learnt tokens do not fit is another model's, and is refused for that.
    if sizes["learnt"] <= rows < sizes["size"]:
        run = run.override({"model.vocab_size": sizes["size"]})
    if run.adapter and sizes["size"] > _known_tokens(run, sizes, rows):
        return run.override({f"{run.adapter_setting}.embeddings": True})
    return run


class _Sizes(TypedDict):
    size: int
    """The number of tokens, with the run's special tokens."""
    before: int
    """The number of tokens without them."""
    learnt: int


def _known_tokens(run: Run, sizes: _Sizes, rows: int) -> int:
    """Return how many tokens the weights were trained with, by their own tokenizer if any."""
    weights, usual = run.model.weights, min(rows, sizes["before"])
    is_in_doubt = weights and (usual < sizes["size"] or not has_revision(weights))
    if is_in_doubt and weights and not why_missing(weights):
        with contextlib.suppress(InputError):
            return _sizes(run.data.replace(tokenizer=weights, special_tokens=None))["size"]
    return usual


def _sizes(data: Data) -> _Sizes:
    def count() -> _Sizes:
        extended, before = Tokenizer.of(data), Tokenizer.load(data.tokenizer)
        return {"size": extended.size, "before": before.size, "learnt": extended.learnt_size}

    key = ["vocabulary", tokenizer_digest(data.tokenizer), data.special_tokens]
    return remembered_document(key, count)
