"""Rolling prompts out: the model's turns, and what the experiment's rollout puts between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pinfold.data.chat.turns import read_turns
from pinfold.data.formats.records import RowRecord
from pinfold.data.tokens.prompter import Prompter
from pinfold.data.tokens.questions import Option
from pinfold.objectives.rl.functions import Functions
from pinfold.objectives.rl.prompts import EncodedPrompt
from pinfold.objectives.rl.serving import SampleFields
from pinfold.objectives.rl.spec import Rl
from pinfold.objectives.tokenwise import Request, Turn, Write
from pinfold.spec.errors import InputError, brief
from pinfold.spec.secrets import refuse_secrets, secret_values, without_words

_ROLLOUT = "rl.rollout"
_REPLY_MARK = "<pinfold: the model's reply>"
_SHOWN_CHARACTERS = 600


@dataclass
class Episode:
    """One sample for one prompt. Tokens are only ever appended, and never encoded again."""

    prompt: EncodedPrompt
    index: int
    """A number that no other episode of the run has. The episode's draws follow from it."""
    turns: list[Turn] = field(default_factory=list)
    answers: list[list[int]] = field(default_factory=list)
    """The tokens that the experiment's rollout put after each turn but the last."""
    returned: dict[str, Any] = field(default_factory=dict)
    """The fields that the rollout returned, which the rewards find in their row."""
    lacks_room: bool = False
    rewards: dict[str, float] = field(default_factory=dict)
    """Each reward by its setting. For a reward of each token, this is their sum."""
    token_rewards: dict[str, list[float]] = field(default_factory=dict)

    @property
    def is_cut(self) -> bool:
        return self.lacks_room or self.turns[-1].is_cut

    @property
    def own_tokens(self) -> list[int]:
        return [token for turn in self.turns for token in turn.tokens]

    @property
    def log_probs(self) -> list[float]:
        return [value for turn in self.turns for value in turn.log_probs]

    def sequence(self) -> Option:
        """Return all the tokens, of which only the model's own are scored."""
        parts = [(self.prompt.tokens, False)]
        for turn, answer in zip(self.turns, [*self.answers, []], strict=False):
            parts += [(turn.tokens, True), (answer, False)]
        tokens = np.array([token for part, _ in parts for token in part], np.int32)
        is_own = np.repeat([is_own for _, is_own in parts], [len(part) for part, _ in parts])
        return Option(tokens, is_own)

    def fields(self, prompter: Prompter) -> SampleFields:
        tokens, last = self.own_tokens, self.turns[-1]
        decode = prompter.tokenizer.backend.decode
        return {
            "text": last.text,
            "reply": last.reply,
            "turns": [turn.text for turn in self.turns],
            "tokens": tokens,
            "pieces": [decode([token], skip_special_tokens=False) for token in tokens],
            "is_cut": self.is_cut,
        }

    def __str__(self) -> str:
        prompt = brief(self.prompt.text, _SHOWN_CHARACTERS)
        text = brief(self.turns[-1].text, _SHOWN_CHARACTERS)
        return f"The sample is {text}, for prompt {self.prompt.number:,}: {prompt}"


class Roller:
    """The writer of episodes, which takes one turn of all of them at a time."""

    def __init__(self, rl: Rl, prompter: Prompter, functions: Functions, seed: int) -> None:
        self._rl, self._prompter, self._functions, self._seed = rl, prompter, functions, seed
        self._secrets = without_words(secret_values())

    def roll_out(self, episodes: Sequence[Episode], write: Write) -> None:
        while episodes:
            turns = write(list(map(self._request, episodes)))
            for episode, turn in zip(episodes, turns, strict=True):
                episode.turns.append(turn)
            episodes = [episode for episode in episodes if self._goes_on(episode)]

    def _request(self, episode: Episode) -> Request:
        prompt = episode.prompt
        # After plain text from a rollout, the model is still within its reply.
        opens_a_reply = prompt.is_chat and not episode.turns
        limit = prompt.max_tokens or self._rl.max_tokens
        return Request(episode.sequence().tokens.tolist(), episode.index, limit, opens_a_reply)

    def _goes_on(self, episode: Episode) -> bool:
        """Hand the last turn to the rollout, and return whether the model has another."""
        if not self._rl.rollout:
            return False
        asked = (_ROLLOUT, str(episode), [self._seed, episode.index, len(episode.turns)])
        sample = episode.fields(self._prompter)
        has_ended, given = self._functions.call(
            *asked, "go_on", episode.index, sample, episode.prompt.row
        )
        try:
            refuse_secrets(repr(given).encode(), "What it gave", self._secrets)
            if has_ended:
                episode.returned = _as_fields(given)
                return False
            answer = self._encode(given, episode)
        except InputError as error:
            raise self._functions.error(_ROLLOUT, str(error), str(episode)) from None
        if len(episode.sequence().tokens) + len(answer) >= self._prompter.seq_len:
            episode.lacks_room = True
            self._functions.call(*asked, "abandon", episode.index)
            return False
        episode.answers.append(answer)
        return True

    def _encode(self, given: object, episode: Episode) -> list[int]:
        """Return the tokens of what a rollout has yielded: text, token ids, or turns of a chat."""
        entries: Any = (
            [given] if isinstance(given, dict) else given if isinstance(given, list) else None
        )
        if isinstance(given, str):
            tokens = self._ids(given)
        elif entries is not None and all(type(entry) is int for entry in entries):
            tokens = entries
        elif entries is not None and all(isinstance(entry, dict) for entry in entries):
            tokens = self._ids_of_turns(entries, episode)
        else:
            raise InputError(
                f"It yielded {brief(given)}. Yield text, a list of token ids, or a list of turns."
            )
        if unknown := [token for token in tokens if not 0 <= token < self._prompter.vocab_size]:
            raise InputError(f"It yielded the token {unknown[0]}, which the model does not have.")
        return tokens

    def _ids_of_turns(self, given: list[Any], episode: Episode) -> list[int]:
        """Return what the chat template writes between a reply and the next, around these turns."""
        turns = read_turns(RowRecord.of({}, "Its turns", split=""), given, "user")
        variables = episode.prompt.variables
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY_MARK}]
        chat = self._prompter.chat("tool_use" if "tools" in variables else "default")
        text = chat.template.render([*before, *turns], variables | {"add_generation_prompt": True})
        tokens = self._ids(text.partition(_REPLY_MARK)[2])
        if not tokens:
            raise InputError("The chat template drops earlier replies. Yield text, and not turns.")
        # The model has usually closed its turn itself.
        last = episode.turns[-1].tokens[-1]
        return tokens[1:] if tokens[0] == last and last in self._prompter.stop_ids else tokens

    def _ids(self, text: str) -> list[int]:
        return list(self._prompter.tokenizer.backend.encode(text, add_special_tokens=False).ids)


def _as_fields(returned: object) -> dict[str, Any]:
    if not isinstance(returned, Mapping | None):
        raise InputError(
            f"It returned {brief(returned)}. Return nothing, or a dict of fields for the rewards."
        )
    return dict(returned or {})
