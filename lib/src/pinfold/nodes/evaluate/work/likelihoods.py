"""The sets that are scored by log-probabilities: texts, preference pairs and multiple choice."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pinfold.data.chat.chat_rows import TOO_LONG
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.choices import Asked
from pinfold.data.sets.pairs import PairEncoder
from pinfold.data.tokens.decoding import CONTEXT_TOKENS
from pinfold.data.tokens.questions import Option, Question, count_unknown, wins
from pinfold.data.tokens.tasks import LOSES_ITS_START, encode_question
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.work.sheet import Sheet
from pinfold.spec.errors import InputError

_CHUNK_TOKENS = 2**19


def score_texts(loaded: Loaded, texts: Iterable[str], max_unknown: float, sheet: Sheet) -> None:
    """Score texts as training does: a document ends in an EOS, and a long one is cut into pieces.

    Nothing predicts a piece's first token, so that token's bytes do not count either.
    """
    model, unknown, total = loaded.model, 0, 0

    def encoded() -> Iterator[tuple[Any, Question]]:
        for number, text in enumerate(texts, 1):
            ids = np.array(model.tokenizer.encode([text])[0], np.int32)
            pieces = np.split(ids, range(model.seq_len, len(ids), model.seq_len))
            options = [
                Option(piece, np.arange(len(piece)) > 0) for piece in pieces if len(piece) > 1
            ]
            size = len(text.encode()) - sum(
                model.detokenizer.count_bytes(ids[:at][-CONTEXT_TOKENS:].tolist(), int(ids[at]))
                for at in range(0, len(ids), model.seq_len)
            )
            if not options:
                sheet.notes["left out: no token to predict"] += 1
                continue
            notes = ["cut into pieces, to fit in seq_len"] if len(pieces) > 1 else []
            yield (
                (number, max(1, size)),
                Question(options, 0, notes, count_unknown(options, model.tokenizer)),
            )

    sheet.declare({"loss": "tokens", "bits_per_byte": "bytes"}, per_token=["loss"])
    for (number, size), question, sums, counts in _scored(loaded, encoded(), sheet):
        nats, tokens = -sums.sum(), counts.sum()
        scores = {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / size}
        sheet.add(number, scores, tokens=int(tokens), bytes=size)
        unknown, total = unknown + question.unknown_tokens, total + tokens
    # One token that stands for any text is easy to predict, and would win on bits per byte.
    if unknown > max_unknown * total:
        raise InputError(
            f"{unknown / total:.1%} of a set of texts is unknown to the model's tokenizer, so its "
            "loss would mean nothing. Score other text, or raise max_unknown."
        )


def score_pairs(loaded: Loaded, records: Iterable[RowRecord], _: object, sheet: Sheet) -> None:
    """Score preference pairs without a reference model.

    Two models' margins differ by what DPO calls the reward margin.
    """
    model = loaded.model
    model.require_template()
    encoder = PairEncoder(model.tokenizer, model.template, model.seq_len)

    def encoded() -> Iterator[tuple[Any, Question]]:
        for number, record in enumerate(records, 1):
            pair = encoder.encode(record)
            if pair == TOO_LONG:
                sheet.notes["left out: longer than seq_len"] += 1
            elif isinstance(pair, str):
                sheet.notes[f"left out: {pair.replace('_', ' ')}"] += 1
            else:
                yield number, pair

    sheet.declare(per_token=["loss", "accuracy_per_token"])
    for number, pair, sums, counts in _scored(loaded, encoded(), sheet):
        scores = _of_choices(pair, sums, counts) | {"margin": sums[0] - sums[1]}
        sheet.add(number, scores, log_probs=sums, tokens=counts)


def score_tasks(loaded: Loaded, questions: Iterable[Asked], _: object, sheet: Sheet) -> None:
    model = loaded.model
    encoded = (
        ((number, asked), encode_question(asked, model.tokenizer, model.seq_len, "seq_len"))
        for number, asked in enumerate(questions, 1)
    )
    sheet.declare(per_token=["loss", "accuracy_per_token"])
    for (number, asked), question, sums, counts in _scored(loaded, encoded, sheet):
        by_length = sums / [len(choice) for choice in asked.choices]
        scores = _of_choices(question, sums, counts)
        scores["accuracy_per_character"] = wins(by_length, asked.answer)
        if any(note.startswith(LOSES_ITS_START) for note in question.losses):
            sheet.cut(number, model.seq_len)
        chosen = int(sums.argmax())
        sheet.add(number, scores, answer=asked.answer, chosen=chosen, log_probs=sums, tokens=counts)


def _of_choices(question: Question, sums: Any, counts: Any) -> dict[str, float]:
    return {
        "accuracy": wins(sums, question.answer),
        "accuracy_per_token": wins(sums / counts, question.answer),
        "loss": -(sums / counts)[question.answer],
    }


def _scored[T](
    loaded: Loaded, rows: Iterator[tuple[T, Question]], sheet: Sheet
) -> Iterator[tuple[T, Question, Any, Any]]:
    """Yield each row with its options' log-probabilities and their numbers of scored tokens."""
    while chunk := _next_chunk(rows):
        options = [option for _, question in chunk for option in question.options]
        sheet.saw(options)
        log_probs = (scored.log_prob for scored in loaded.score(options))
        for label, question in chunk:
            sheet.notes.update(question.notes)
            sums = np.array(list(itertools.islice(log_probs, len(question.options))))
            counts = np.array([option.scored.sum() for option in question.options])
            yield label, question, sums, counts


def _next_chunk[T](rows: Iterator[tuple[T, Question]]) -> list[tuple[T, Question]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        if (size := size + sum(len(option.tokens) for option in row[1].options)) >= _CHUNK_TOKENS:
            break
    return chunk
