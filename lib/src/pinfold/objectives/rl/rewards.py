"""Scoring a group of samples, and working out each token's advantage from that."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pinfold.data.tokens.prompter import Prompter
from pinfold.objectives.rl.episodes import Episode
from pinfold.objectives.rl.functions import Functions
from pinfold.objectives.rl.spec import Rl
from pinfold.spec.errors import brief

Group = Sequence[Episode]
"""The samples for one prompt."""
_LEAST_DEVIATION = 1e-4
"""What is added to a group's deviation before dividing by it, as in TRL."""
_LARGEST_REWARD = 1e15
"""A larger reward is refused, because the square of its gradient could overflow float32."""


class Judge:
    def __init__(self, rl: Rl, prompter: Prompter, functions: Functions, seed: int) -> None:
        self._rl, self._prompter, self._functions, self._seed = rl, prompter, functions, seed

    def score(self, group: Group) -> None:
        """Give each episode of a group its rewards."""
        samples = [episode.fields(self._prompter) for episode in group]
        for setting, reward in self._rl.named_rewards.items():
            if reward.per == "group":
                returned = self._call(setting, group[0], samples, group[0].prompt.row)
                values = self._listed(setting, returned, len(group), "texts", group[0])
                for episode, value in zip(group, values, strict=True):
                    episode.rewards[setting] = self._number(setting, value, episode)
                continue
            for episode, sample in zip(group, samples, strict=True):
                row = episode.prompt.row | episode.returned
                returned = self._call(setting, episode, sample, row)
                if reward.per == "sample":
                    episode.rewards[setting] = self._number(setting, returned, episode)
                    continue
                count = len(sample["tokens"])
                values = self._listed(setting, returned, count, "tokens in text.tokens", episode)
                episode.token_rewards[setting] = [self._number(setting, v, episode) for v in values]
                episode.rewards[setting] = math.fsum(episode.token_rewards[setting])

    def _call(self, setting: str, episode: Episode, sample: object, row: object) -> Any:
        key = [self._seed, episode.index]
        return self._functions.call(setting, str(episode), key, "reward", setting, sample, row)

    def _listed(
        self, setting: str, returned: object, count: int, what: str, episode: Episode
    ) -> list[object]:
        if not (isinstance(returned, list) and len(returned) == count):
            failure = (
                f"It returned {brief(returned)}. Return a number for each of the {count} {what}"
            )
            raise self._functions.error(setting, failure, str(episode))
        return returned

    def _number(self, setting: str, returned: object, episode: Episode) -> float:
        if not (isinstance(returned, int | float) and abs(returned) <= _LARGEST_REWARD):
            failure = (
                f"It returned {brief(returned)}. Return a finite number within "
                f"±{_LARGEST_REWARD:g} for every sample, however poor"
            )
            raise self._functions.error(setting, failure, str(episode))
        return float(returned)


def total_reward(episode: Episode, rl: Rl) -> float:
    rewards = rl.named_rewards.items()
    return math.fsum(reward.weight * episode.rewards[setting] for setting, reward in rewards)


def advantages_of(group: Group, rl: Rl) -> list[Any]:
    """Return the advantage of each token of each episode.

    A sample's reward counts against its group's mean. A token's own reward counts against the
    mean of all the group's tokens, and is not scaled, so that its weight keeps its meaning.
    """
    rewards, lengths = rl.named_rewards, [len(episode.own_tokens) for episode in group]
    of_samples, of_tokens = np.zeros(len(group)), np.zeros(sum(lengths))
    for setting, reward in rewards.items():
        if reward.per == "token":
            of_tokens += reward.weight * np.concatenate([e.token_rewards[setting] for e in group])
        else:
            of_samples += reward.weight * np.array([e.rewards[setting] for e in group])
    of_samples = _centred(of_samples)
    if rl.variant.scale_rewards and of_samples.any():
        of_samples /= of_samples.std(ddof=1) + _LEAST_DEVIATION
    advantages = np.repeat(of_samples, lengths) + _centred(of_tokens)
    return np.split(advantages, np.cumsum(lengths)[:-1])


def _centred(values: Any) -> Any:
    # The mean of equal values may be rounded, and Adam would blow that up into a whole step.
    return values - values.mean() if np.ptp(values) else np.zeros_like(values)
