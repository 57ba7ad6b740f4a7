"""Making a run's data ready, and refusing data that does not suit the run."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pinfold.data.batching.packing import Packing, pack
from pinfold.data.batching.raw import Raw, open_examples
from pinfold.data.shards.cached import build_once
from pinfold.data.sources.files import content_digest
from pinfold.data.tokens.corpus import Corpus, TokenCache, tokenize
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.task import Task
from pinfold.spec.errors import InputError, warn_once

if TYPE_CHECKING:
    from pinfold.data.batching.transcripts import Transcripts
    from pinfold.data.tokens.questions import Questions

_VOCABULARY_PADDING = 128
"""Models pad their vocabulary by up to this much, or a tenth. More means another tokenizer."""


@dataclass(frozen=True)
class Prepared:
    """A run's data, by split."""

    texts: dict[str, Packing]
    questions: dict[str, "Questions"]
    inputs: Mapping[str, str]
    raw: dict[str, Raw] = field(default_factory=dict)
    chats: dict[str, "Transcripts"] = field(default_factory=dict)

    @property
    def packed(self) -> dict[str, "Packing | Transcripts"]:
        """The splits whose rows are `seq_len` tokens long."""
        return {**self.chats, **self.texts}

    @property
    def splits(self) -> dict[str, "Packing | Transcripts | Questions | Raw"]:
        return {**self.chats, **self.questions, **self.texts, **self.raw}

    @property
    def has_evaluation(self) -> bool:
        return not all(map(is_trained_on, self.splits))

    def describe(self, eval_rows: int | None) -> dict[str, dict[str, Any]]:
        """Return what became of each split's rows, and how many of them an evaluation scores."""
        described: dict[str, dict[str, Any]] = {n: s.describe() for n, s in self.splits.items()}
        for name, split in self.splits.items():
            if not is_trained_on(name):
                described[name]["scored"] = min(split.rows, eval_rows or split.rows)
        return described


def prepare_split(run: Run, split: str, digests: Mapping[str, str], cache: TokenCache) -> Packing:
    """Tokenize, check and pack one split. `digests` has each source's content digest."""
    source = run.data.sources[split]
    corpus = tokenize(source, digests[split], Tokenizer.of(run.data), cache)
    label = f"data.{split} ({source.path})"
    if not corpus.documents:
        raise InputError(f"{label} is empty: it holds no document with any text.")
    if corpus.first_unknown is not None and corpus.unknown > run.data.max_unknown * corpus.tokens:
        raise InputError(
            f"The tokenizer {run.data.tokenizer} does not suit {label}: "
            f"{corpus.unknown / corpus.tokens:.1%} of the tokens are unknown to it, the first at "
            f"{corpus.locate(corpus.first_unknown)}. Set data.tokenizer to the right one, "
            "or raise data.max_unknown."
        )
    if source.max_tokens and corpus.tokens < source.max_tokens:
        warn_once(f"{label} has only {corpus.tokens:,} tokens, fewer than its max_tokens.")
    if source.tokens not in (None, corpus.tokens - corpus.documents):
        raise InputError(
            f"{label} has {corpus.tokens - corpus.documents:,} tokens, not the {source.tokens:,} "
            f"that the experiment declares. Check the data and tokenizer, or data.{split}.tokens."
        )
    if corpus.longest > run.train.seq_len and run.data.long_documents == "refuse":
        raise InputError(
            f"{corpus.locate(corpus.longest_document)}: this document has "
            f"{corpus.longest:,} tokens, and train.seq_len is {run.train.seq_len:,}. Raise that, "
            "or set data.long_documents=split."
        )
    return pack(corpus, run.train.seq_len, run.data.packing, cache.home)


def prepare(
    run: Run,
    digests: Mapping[str, str],
    cache: TokenCache,
    own: Mapping[str, "Questions"] | None = None,
    chats: Mapping[str, "Transcripts"] | None = None,
) -> Prepared:
    """Prepare every split, and run the checks that need the tokenizer or more than one split.

    `own` and `chats` hold the splits that an objective has read itself. The rest are tasks or text.
    """
    from pinfold.data.tokens.tasks import prepare_task  # Imports NumPy, which `plan` avoids.

    if run.torch and run.data.train.raw:
        return Prepared({}, {}, digests, _prepare_raw(run, run.torch.load(), digests))
    check_vocabulary(run, reads_plain_text=not (own or chats))
    questions, chats = dict(own or {}), dict(chats or {})
    tasks = [split for split in run.data.sources if split.startswith("tasks.")]
    questions |= {split: prepare_task(run, split, digests) for split in tasks}
    rest = (split for split in run.data.sources if split not in questions and split not in chats)
    texts = {split: prepare_split(run, split, digests, cache) for split in rest}
    for trained, held_out in itertools.product(texts, repeat=2):
        if is_trained_on(trained) and not is_trained_on(held_out) and not run.data.allow_overlap:
            _check_apart(texts, trained, held_out, cache)
    return Prepared(texts, questions, digests, chats=chats)


def _prepare_raw(run: Run, task: Task, digests: Mapping[str, str]) -> dict[str, Raw]:
    for split, source in run.data.sources.items():
        # Skip a large source: if it is remote, each node would have to download all of it.
        if not source.is_large:
            content_digest(source.replace(sha256=digests[split]))
    return {split: Raw(len(open_examples(run, task, split))) for split in run.data.sources}


def _check_apart(
    texts: Mapping[str, Packing], trained: str, held_out: str, cache: TokenCache
) -> None:
    train, validation = texts[trained].corpus, texts[held_out].corpus
    inputs = [train.folder.name, validation.folder.name]
    _, overlap = build_once(
        "overlaps", inputs, lambda _: _find_overlap(train, validation), cache.home
    )
    if overlap["count"]:
        raise InputError(
            f"{overlap['count']:,} of {validation.documents:,} {held_out} documents are also "
            f"in the training data: {validation.locate(overlap['first'])} "
            f"is {train.locate(overlap['twin'])}. Remove them from one side, "
            "or set data.allow_overlap=true."
        )


def check_vocabulary(run: Run, reads_plain_text: bool) -> None:
    if run.data.train.raw:
        return
    tokenizer = Tokenizer.of(run.data)
    if problem := vocabulary_problem(run, tokenizer):
        raise InputError(problem)
    check_tokenizer(run, tokenizer, reads_plain_text)


def vocabulary_problem(run: Run, tokenizer: Tokenizer) -> str | None:
    size, wanted = tokenizer.size, run.model.vocab_size
    if size <= wanted <= size + max(_VOCABULARY_PADDING, size // 10):
        return None
    return (
        f"The tokenizer {run.data.tokenizer} has {size:,} tokens, but model.vocab_size is "
        f"{wanted:,}. Set data.tokenizer to the right one, or model.vocab_size={size}."
    )


def check_tokenizer(run: Run, tokenizer: Tokenizer, reads_plain_text: bool) -> None:
    """Run every check of the tokenizer that needs no data."""
    tokenizer.eos_id  # noqa: B018  (raises if the tokenizer has none)
    if reads_plain_text or run.data.texts or run.data.tasks:
        tokenizer.check_plain_text()
    if tokenizer.is_rebuilt_otherwise():
        warn_once(
            f"transformers 5 builds the class of the tokenizer {tokenizer.path} anew, and may "
            "split text otherwise. This run and its export follow its tokenizer.json."
        )


def _find_overlap(train: Corpus, validation: Corpus) -> dict[str, Any]:
    import numpy as np

    held_out = np.concatenate(list(validation.column("fingerprint")))
    known = np.unique(held_out)
    twins = np.full(len(known), -1)
    start = 0
    for chunk in train.column("fingerprint"):
        at = np.minimum(np.searchsorted(known, chunk), len(known) - 1)
        (hits,) = np.nonzero((known[at] == chunk) & (twins[at] < 0))
        twins[at[hits]] = start + hits
        start += len(chunk)
    twin_of = twins[np.searchsorted(known, held_out)]
    (leaked,) = np.nonzero(twin_of >= 0)
    if not len(leaked):
        return {"count": 0}
    return {"count": len(leaked), "first": int(leaked[0]), "twin": int(twin_of[leaked[0]])}
