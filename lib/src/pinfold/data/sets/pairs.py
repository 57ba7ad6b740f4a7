"""One preference pair as tokens, or the reason that it is dropped."""

import os

import numpy as np

from pinfold.data.chat.chat_rows import ChatEncoder
from pinfold.data.chat.formatting import Transcript
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.pair_layouts import read_pair
from pinfold.data.tokens.questions import Option, Question, count_unknown


class PairEncoder(ChatEncoder):
    def encode(self, record: RowRecord) -> Question | str:
        pair = read_pair(record)
        transcripts = self.transcripts(
            record, pair.prompt, [pair.chosen, pair.rejected], pair.variables
        )
        if isinstance(transcripts, str):
            return transcripts
        first, second = transcripts
        if np.array_equal(first.tokens, second.tokens):
            return "identical"
        options = _scored_alike(first, second)
        if not all(option.scored.any() for option in options):
            return "blank"
        losses = [*pair.losses, *first.losses, *second.losses]
        return Question(options, 0, losses, count_unknown(options, self.tokenizer))


def _scored_alike(*sides: Transcript) -> list[Option]:
    """Return both sides, scored from the same token so that nothing biases the margin.

    Scoring starts where the replies' texts do, or where their tokens diverge if a template opens
    them differently, as with an empty block of reasoning.
    """
    masks = [side.scored.copy() for side in sides]
    replies = [side.replies[0] for side in sides if 0 in side.replies]
    parting = len(os.path.commonprefix([side.tokens.tolist() for side in sides]))
    if len(replies) == len(sides) and all(reply.prompt_end <= parting for reply in replies):
        starts = {reply.text_start for reply in replies}
        start = max(1, min(parting, *starts) if len(starts) == 1 else parting)
        for mask, reply in zip(masks, replies, strict=True):
            mask[:start], mask[start : reply.end] = False, True
    return [Option(side.tokens, mask) for side, mask in zip(sides, masks, strict=True)]
