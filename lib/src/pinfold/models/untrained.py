"""Finding the added tokens that a pretrained model has never learnt to write.

Base models reserve tokens for chats and tools. Pretraining pushes the head's rows of all unseen
tokens the same way, so they end up alike. An adapter leaves the head as it is, and can then never
make one of them likelier than the others: the tuned model would not end its turns.
"""

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import read_rows, spread_rows
from pinfold.data.tokens.questions import Questions
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.store.cache import remembered_document

_LEAST_DISTANCE = 0.05
"""A row that is closer to another, as a share of the rows' usual spread, is untrained.

`<|im_end|>` is at 0.02 in SmolLM2-135M and at 0.17 in its Instruct model. Words are near 1.
"""
_ORDINARY_ROWS = 512
"""The first rows give the usual spread. They include bytes that UTF-8 never has."""
_MOST_COMPARED_ROWS, _SAMPLED_TOKENS = 8192, 2**21


def frozen_untrained_ids(run: Run) -> list[int]:
    """Return the added tokens that the model cannot write, and that this run cannot change."""
    if not (run.adapter and run.model.weights and run.data.tokenizer) or run.adapter.embeddings:
        return []
    model, tokenizer = Pretrained(run.model.weights), Tokenizer.of(run.data)
    key = ["untrained", model.digest(), tokenizer.sha256, _LEAST_DISTANCE]
    return list(remembered_document(key, lambda: {"ids": untrained_ids(model, tokenizer)})["ids"])


def untrained_ids(model: Pretrained, tokenizer: Tokenizer) -> list[int]:
    """Return the added tokens whose row in the output head is nearly zero, or nearly another."""
    size = model.model.vocab_size
    added = {tokenizer.eos_id, *tokenizer.backend.get_added_tokens_decoder()}
    spare = range(tokenizer.size, min(size, tokenizer.size + _ORDINARY_ROWS))
    ids = sorted(n for n in {*range(_ORDINARY_ROWS), *added, *spare} if n < size)
    if (rows := model.head_rows(ids)) is None:
        return []
    ordinary = rows[[number not in added and number < tokenizer.size for number in ids]]
    if not len(ordinary):
        return []
    least = _LEAST_DISTANCE * np.median(np.linalg.norm(ordinary - ordinary.mean(0), axis=1))
    is_untrained = np.linalg.norm(rows, axis=1) < least
    # Centred, since the rows share a large mean that would drown small distances in rounding.
    rows = rows - ordinary.mean(0)
    others, squares = rows[:_MOST_COMPARED_ROWS], np.square(rows).sum(1)
    for start in range(0, len(rows), _ORDINARY_ROWS):
        block = slice(start, start + _ORDINARY_ROWS)
        distances = squares[block, None] + squares[: len(others)] - 2 * rows[block] @ others.T
        np.fill_diagonal(distances[:, start:], np.inf)
        is_untrained[block] |= distances.min(1) < least**2
    return [
        number for number, flag in zip(ids, is_untrained, strict=True) if flag and number in added
    ]


def require_learnable(run: Run, data: Prepared, untrained: list[int]) -> None:
    """Refuse a run whose training targets hold one of these tokens."""
    targets = []
    for split, rows in data.splits.items():
        if not is_trained_on(split):
            continue
        sample = spread_rows(rows.rows, max(1, _SAMPLED_TOKENS // run.train.seq_len))
        if isinstance(rows, Questions):
            options = (option for question in rows.read(sample) for option in question.options)
            targets += [option.tokens[option.scored] for option in options]
        else:
            packed = read_rows(data.packed[split], sample, 0)
            targets += [row.tokens[1:][row.targets()[:-1]] for row in packed]
    if len(unlearnable := np.intersect1d(untrained, np.concatenate(targets))):
        names = ", ".join(map(Tokenizer.of(run.data).backend.id_to_token, unlearnable[:5].tolist()))
        raise InputError(
            f"{run.label} is to learn to write {names}, which {run.model.weights} was never "
            "trained on. Its output head cannot tell that from other unused tokens, and an adapter "
            f"leaves the head as it is. Set {run.adapter_setting}.embeddings=true, or start from a "
            "model that was tuned with this template."
        )
