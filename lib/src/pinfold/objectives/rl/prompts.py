"""A run's prompts as tokens, each with the row that its rewards get."""

import array
import functools
import importlib.metadata
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from pinfold.data.batching.held_out import hold_out, require_apart, require_known_tokens
from pinfold.data.formats.records import RowRecord, read_records
from pinfold.data.formats.writing import as_line
from pinfold.data.sets.prompts import read_prompt
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import build_once
from pinfold.data.sources.files import require_unchanged
from pinfold.data.tokens.prompter import Prompter
from pinfold.data.tokens.questions import (
    Option,
    Question,
    Questions,
    QuestionWriter,
    TallyJson,
    count_unknown,
)
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.rl.spec import Rl
from pinfold.spec.errors import InputError

_LACKS_ROOM = "train.seq_len leaves room for fewer than rl.max_tokens"


class RunPrompter(Prompter):
    """The encoder of prompts for the model that a run trains."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.data.tokenizer, run.data.chat_template)
        self._run = run

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.of(self._run.data)

    @property
    def seq_len(self) -> int:
        return self._run.train.seq_len

    @property
    def vocab_size(self) -> int:
        return self._run.model.vocab_size

    @property
    def configured_stop_ids(self) -> list[int]:
        weights = self._run.model.weights
        return Pretrained(weights).stop_ids if weights else []


class EncodedPrompt(NamedTuple):
    number: int
    """The number of the prompt's row in its source, counted from 1."""
    tokens: list[int]
    text: str
    is_chat: bool
    variables: dict[str, Any]
    """The variables that the chat template gets beside the turns."""
    max_tokens: int | None
    row: dict[str, Any]


class Prompts(Questions):
    """Questions with one option, the prompt. The file `prompts` has the rest as JSON lines."""

    def encoded(self, rows: Iterable[int]) -> list[EncodedPrompt]:
        starts = ArrayFile(self.folder / "starts", "<i8")
        lines = ArrayFile(self.folder / "prompts", "|u1")
        spans = (starts.read(int(self.numbers[row]), 2).tolist() for row in rows)
        return [EncodedPrompt(**json.loads(lines.read_bytes(at, end - at))) for at, end in spans]


def prepare_prompts(run: Run, digests: Mapping[str, str]) -> dict[str, Questions]:
    """Return the training prompts, and the validation prompts if the run has any."""
    splits: dict[str, Questions] = {
        split: _read_split(run, split, digests[split])
        for split in ("train", "validation")
        if split in run.data.sources
    }
    if share := run.objective_settings.holdout:
        splits["train"], splits["validation"] = hold_out(run, splits["train"], share, "prompt")
    if "validation" in splits:
        require_apart(run, splits["train"], splits["validation"], "prompt")
    return splits


def encode_prompt(record: RowRecord, number: int, prompter: Prompter, rl: Rl) -> EncodedPrompt:
    prompt = read_prompt(record)
    if prompt.content == "" and not prompt.tokens and rl.chat:
        raise prompt.error("this prompt is empty. Fill it in, or remove its row.")
    tokens = prompter.encode_prompt(prompt, rl.chat)
    is_chat = not prompt.tokens and (rl.chat or not isinstance(prompt.content, str))
    details = (dict(prompt.variables), prompt.max_tokens, dict(prompt.row))
    return EncodedPrompt(number, tokens, prompt.shown, is_chat, *details)


def _read_split(run: Run, split: str, source_digest: str) -> Prompts:
    source, prompter, rl = run.data.sources[split], RunPrompter(run), cast(Rl, run.rl)

    def build(folder: Path) -> TallyJson:
        with (
            (folder / "index").open("wb") as index,
            (folder / "tokens").open("wb") as tokens,
            (folder / "prompts").open("wb") as lines,
        ):
            writer, starts = QuestionWriter(index, tokens), array.array("q", [0])
            for number, record in enumerate(read_records(source, split, has_plain_text=True), 1):
                prompt = encode_prompt(record, number, prompter, rl)
                writer.add(_as_question(prompt, prompter, rl))
                try:
                    starts.append(starts[-1] + lines.write(as_line(prompt._asdict())))
                except InputError as error:
                    raise record.error(str(error)) from None
        (folder / "starts").write_bytes(starts.tobytes())
        require_unchanged(source, source_digest)
        return writer.tally.to_dict()

    sizes = [run.train.seq_len, run.model.vocab_size, rl.max_tokens]
    settings = [sizes, run.data.chat_template, rl.chat, source.format, source.layout]
    code = [importlib.metadata.version("tokenizers"), Path(__file__).read_text("utf-8")]
    key = ["prompts", source_digest, prompter.tokenizer.sha256, settings, code]
    prompts = cast(Prompts, Prompts.at(*build_once("questions", key, build)))
    if not prompts.rows:
        raise InputError(f"data.{split} ({source.path}) is empty: it holds no prompt.")
    require_known_tokens(run, split, prompts)
    return prompts


def _as_question(prompt: EncodedPrompt, prompter: Prompter, rl: Rl) -> Question:
    options = [Option(np.array(prompt.tokens, np.int32), np.zeros(len(prompt.tokens), bool))]
    lacks_room = len(prompt.tokens) + (prompt.max_tokens or rl.max_tokens) > prompter.seq_len
    notes = [_LACKS_ROOM] if lacks_room else []
    return Question(options, 0, notes, count_unknown(options, prompter.tokenizer))
