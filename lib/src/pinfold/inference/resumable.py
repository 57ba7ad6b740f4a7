"""A loaded model that takes finished work from a journal, and adds what it does itself."""

import hashlib
from collections.abc import Iterator, Sequence

from pinfold.data.tokens.questions import Option
from pinfold.inference.generation import Chosen, Generation
from pinfold.inference.journal import Journal
from pinfold.inference.runtime import Loaded, OptionScore, Runtime
from pinfold.store.documents import digest

_BLOCK_TOKENS = 2**15
"""The size of a block of options, which are scored together and kept as one result.

An option's rounding depends on the others of its block. Single options from the journal would
therefore not give the bits of a fresh start.
"""


class Resumable(Loaded):
    """A model that does only the work which its journal lacks.

    With a `share`, it does only the work of one of several workers. The others' results are then
    blank, so that the caller can go through the whole set as usual.
    """

    def __init__(self, loaded: Loaded, journal: Journal, share: tuple[int, int] = (0, 1)) -> None:
        """`share` is this worker's number and the number of workers."""
        self.model, self._loaded, self._journal = loaded.model, loaded, journal
        self._worker, self._workers = share
        self._blocks = 0

    @property
    def runtime(self) -> Runtime:
        return self._loaded.runtime

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        try:
            return [score for block in _in_blocks(options) for score in self._score_block(block)]
        finally:
            self._journal.flush()

    def _score_block(self, options: Sequence[Option]) -> list[OptionScore]:
        self._blocks += 1
        if self._blocks % self._workers != self._worker:
            return [OptionScore([0.0], False)] * len(options)
        hasher = hashlib.sha256()
        for option in options:
            hasher.update(len(option.tokens).to_bytes(4) + option.tokens.astype("<i4").tobytes())
            hasher.update(option.scored.tobytes())
        if (totals := self._journal.get(key := hasher.hexdigest()[:32])) is None:
            # A set needs only each option's total, and a text has millions of tokens.
            totals = [[score.log_prob, score.is_greedy] for score in self._loaded.score(options)]
            self._journal.add(key, totals)
        return [OptionScore([total], is_greedy) for total, is_greedy in totals]

    def _write(self, drafts: Sequence[Generation]) -> None:
        # The seed and the index are in `draft.seed`, so a larger count keeps the earlier samples.
        settings = digest(drafts[0].sampling.replace(count=1, max_tokens=1).to_dict())

        def key_of(draft: Generation) -> str:
            ending = [draft.limit, sorted(draft.stop_ids), draft.follows_a_chat]
            return digest([settings, draft.seed, ending])[:32]

        left = []
        for draft in filter(self._is_own, drafts):
            for token, log_prob, top in self._journal.get(key_of(draft)) or ():
                draft.append(Chosen(token, log_prob, top and [(n, value) for n, value in top]))
            if not draft.is_done:
                left.append(draft)
        try:
            for draft in self.runtime.write(left) if left else ():
                self._journal.add(key_of(draft), draft.steps)
        finally:
            self._journal.flush()

    def _is_own(self, draft: Generation) -> bool:
        """Deal drafts out by their prompts, so that a prompt is read by one worker."""
        return self._workers == 1 or int(digest(draft.prompt), 16) % self._workers == self._worker


def _in_blocks(options: Sequence[Option]) -> Iterator[Sequence[Option]]:
    start = size = 0
    for end, option in enumerate(options, 1):
        if (size := size + len(option.tokens)) >= _BLOCK_TOKENS or end == len(options):
            yield options[start:end]
            start, size = end, 0
