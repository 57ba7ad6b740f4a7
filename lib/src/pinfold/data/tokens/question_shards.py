"""Tokenizing chats or pairs in shards, and joining the shards into one entry of the cache."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pinfold.data.chat.chat_rows import ChatEncoder
from pinfold.data.formats.records import RowRecord, records_in
from pinfold.data.sets.conversations import ConversationEncoder
from pinfold.data.sets.pairs import PairEncoder
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import build_once, code_digest, entry_for, folder_in, summary_of
from pinfold.data.shards.pool import complete
from pinfold.data.shards.shelf import Held, PartFacts, Recipe, Shelf
from pinfold.data.sources.parts import Part, checked_parts
from pinfold.data.tokens.corpus import IN_PROCESS_BYTES, WHOLE_ROWS, TokenCache, reporter
from pinfold.data.tokens.questions import (
    COLUMNS,
    Question,
    Questions,
    QuestionWriter,
    Tally,
    TallyJson,
)
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.machine import usable_cores
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.sources import Source
from pinfold.store.documents import digest
from pinfold.store.location import Location
from pinfold.store.records import SettingsJson

_PART_BYTES = 2**22
"""The size of a part. It is smaller than for text: chats are slower, and often in one file."""


def question_recipe(run: Run, split: str, home: Location | None) -> Recipe:
    source, tokenizer = run.data.sources[split], Tokenizer.of(run.data)
    rules = {
        "split": split,
        "template": run.data.chat_template,
        "seq_len": run.train.seq_len,
        "replies": run.objective_settings.row_settings.get("replies"),
        "refusing_setting": run.objective_settings.refusing_setting,
    }
    libraries = list(map(importlib.metadata.version, ("tokenizers", "jinja2")))
    key = digest([rules, source.layout, tokenizer.sha256, libraries, code_digest()])[:32]
    return Recipe(
        f"{__name__}:{QuestionMaker.__name__}",
        {"source": source.to_dict(), "tokenizer": tokenizer.to_dict(), **rules},
        Shelf(folder_in(home, "tokens", key)),
        f"Tokenizing {source.path}",
        least_bytes=_PART_BYTES,
        part_bytes=_PART_BYTES,
    )


def tokenize_questions(run: Run, split: str, source_digest: str, cache: TokenCache) -> Questions:
    """Return a split's chats or pairs, in this machine's cache. A store's cache gets a copy."""
    source, recipe = run.data.sources[split], question_recipe(run, split, cache.home)

    def build(folder: Path) -> TallyJson:
        parts = cache.parts.get((source_digest, WHOLE_ROWS)) or checked_parts(
            source, source_digest, part_bytes=recipe.part_bytes
        )
        workers, watch = cache.workers or usable_cores(), cache.watch or reporter()
        held = complete(recipe, parts, workers, watch, in_process_bytes=IN_PROCESS_BYTES)
        return _join(folder, recipe.shelf, parts, held)

    inputs = _inputs(source, source_digest, recipe)
    return Questions.at(*build_once("questions", inputs, build, shared_through=cache.home))


def are_tokenized(run: Run, split: str, source_digest: str, home: Location | None) -> bool:
    inputs = _inputs(run.data.sources[split], source_digest, question_recipe(run, split, home))
    return summary_of(entry_for("questions", inputs, home)) is not None


def _inputs(source: Source, source_digest: str, recipe: Recipe) -> list[object]:
    return [source_digest, source.format, recipe.shelf.folder.name]


def _join(folder: Path, shelf: Shelf, parts: Sequence[Part], held: Mapping[str, Held]) -> TallyJson:
    total, numbers_written = Tally(), 0
    with (folder / "index").open("wb") as index, (folder / "tokens").open("wb") as tokens:
        for part in parts:
            shard, facts = shelf.folder / held[part.key].shard, held[part.key].facts
            entries = ArrayFile(shard / "index", "<i8").read(*facts["index"])
            entries = entries.reshape(-1, len(COLUMNS)).copy()
            entries[:, COLUMNS.index("start")] += numbers_written
            entries[:, COLUMNS.index("row")] += total.counts["read"]
            index.write(entries.tobytes())
            start, count = facts["numbers"]
            for at in range(start, start + count, _PART_BYTES):
                size = min(_PART_BYTES, start + count - at)
                tokens.write(ArrayFile(shard / "tokens", "<i4").read(at, size))
            numbers_written += count
            total.extend(facts["tally"])
    return total.to_dict()


class QuestionMaker:
    """The maker of shards of chats, or of pairs if there is no setting for `replies`."""

    def __init__(
        self,
        source: SettingsJson,
        tokenizer: Mapping[str, Any],
        split: str,
        template: str | None,
        seq_len: int,
        replies: str | None,
        refusing_setting: str | None,
    ) -> None:
        self._source, self._split = Source.from_dict(source), split
        arguments = (Tokenizer.from_dict(tokenizer), template, seq_len, refusing_setting)
        self._encoder: ChatEncoder
        self._encode: Callable[[RowRecord], Question | str]
        if replies:
            self._encoder = chats = ConversationEncoder(*arguments)
            self._encode = functools.partial(chats.encode, only_last=replies == "last")
        else:
            self._encoder = pairs = PairEncoder(*arguments)
            self._encode = pairs.encode

    def write(self, parts: Sequence[Part], folder: Path) -> list[PartFacts]:
        self._encoder.forget_words()
        facts = []
        with (folder / "index").open("wb") as index, (folder / "tokens").open("wb") as tokens:
            for part in parts:
                first_entry, first_number = index.tell() // 8, tokens.tell() // 4
                writer = QuestionWriter(index, tokens)
                for record in records_in(part, self._source, self._split):
                    writer.add(self._encode(record))
                facts.append(
                    {
                        "index": [first_entry, index.tell() // 8 - first_entry],
                        "numbers": [first_number, tokens.tell() // 4 - first_number],
                        "tally": writer.tally.to_dict(),
                    }
                )
        return facts
