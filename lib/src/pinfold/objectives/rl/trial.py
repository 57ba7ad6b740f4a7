"""Trying a run's rewards and its rollout on made-up samples, before its job is started."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import cast

from pinfold.data.formats.records import read_records
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.rl.episodes import Episode, Roller
from pinfold.objectives.rl.functions import Functions
from pinfold.objectives.rl.prompts import RunPrompter, encode_prompt
from pinfold.objectives.rl.rewards import Judge
from pinfold.objectives.rl.spec import Rl
from pinfold.objectives.tokenwise import Request, Turn
from pinfold.spec.errors import PinfoldError
from pinfold.store.records import SettingsJson

_PROMPTS, _ECHOED_TOKENS, _MOST_TURNS = 2, 8, 4


class _EnoughTurns(Exception):
    """The rollout goes on for longer than a trial should wait."""


def try_functions(run: SettingsJson) -> None:
    """Raise if a function fails on an empty sample, or on one that repeats its prompt's end.

    Any model may write either of those.
    """
    settings = Run.from_dict(run)
    rl, prompter = cast(Rl, settings.rl), RunPrompter(settings)
    records = itertools.islice(read_records(settings.data.train, has_plain_text=True), _PROMPTS)
    with contextlib.closing(Functions(rl)) as functions:
        roller, judge = Roller(rl, prompter, functions, 0), Judge(rl, prompter, functions, 0)
        for number, record in enumerate(records, 1):
            prompt, first = encode_prompt(record, number, prompter, rl), number * rl.group_size
            # Only a reward of groups needs a whole one.
            needs_all = any(reward.per == "group" for reward in rl.named_rewards.values())
            size = rl.group_size if needs_all else min(2, rl.group_size)
            group = [Episode(prompt, first + member) for member in range(size)]
            try:
                with contextlib.suppress(_EnoughTurns):
                    roller.roll_out(group, _MadeUpModel(prompter))
                judge.score(group)
            except PinfoldError as error:
                raise PinfoldError(f"{error}. This sample was made up, to try the run.") from None


class _MadeUpModel:
    def __init__(self, prompter: RunPrompter) -> None:
        self._prompter, self._turns = prompter, 0

    def __call__(self, requests: Sequence[Request]) -> list[Turn]:
        self._turns += 1
        if self._turns > _MOST_TURNS:
            raise _EnoughTurns
        return list(map(self._turn, requests))

    def _turn(self, request: Request) -> Turn:
        prompter = self._prompter
        room = min(request.max_tokens, prompter.seq_len - len(request.tokens), _ECHOED_TOKENS)
        ordinary = [token for token in request.tokens if token not in prompter.stop_ids]
        echoed = ordinary[-room:] if request.episode % 2 else []
        text, tokens = prompter.detokenizer.decode(echoed), echoed or [prompter.tokenizer.eos_id]
        return Turn(tokens, [0.0] * len(tokens), text, text, is_cut=bool(echoed))
