"""An SFT run's chats: which are kept, and which of them validate."""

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
    found = {split: read_split(run, split, digests, "chat", cache) for split in splits}
    if sft.holdout:
        found["train"], found["validation"] = hold_out(run, found["train"], sft.holdout, "chat")
    for trained, held_out in itertools.product(
        filter(is_trained_on, found), found.keys() & {"validation"}
    ):
        require_apart(run, found[trained], found[held_out], "chat")
    return {
        split: Transcripts.packed(chats, run.train.seq_len, run.data.packing)
        for split, chats in found.items()
    }
