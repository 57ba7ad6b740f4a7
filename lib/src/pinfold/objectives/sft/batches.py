"""Choosing which of an SFT run's chats are kept, and which are used for validation."""

import itertools
from collections.abc import Mapping

from pinfold.data.batching.held_out import hold_out, read_split, require_apart
from pinfold.data.batching.transcripts import Transcripts
from pinfold.data.tokens.corpus import TokenCache
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.sft.spec import Sft


def prepare_chats(
    run: Run, sft: Sft, splits: list[str], digests: Mapping[str, str], cache: TokenCache
) -> dict[str, Transcripts]:
    by_split = {split: read_split(run, split, digests, "chat", cache) for split in splits}
    if sft.holdout:
        by_split["train"], by_split["validation"] = hold_out(
            run, by_split["train"], sft.holdout, "chat"
        )
    for trained, held_out in itertools.product(
        filter(is_trained_on, by_split), by_split.keys() & {"validation"}
    ):
        require_apart(run, by_split[trained], by_split[held_out], "chat")
    return {
        split: Transcripts.packed(chats, run.train.seq_len, run.data.packing)
        for split, chats in by_split.items()
    }
