"""A trained model with its tokenizer, to score and to sample, on whichever engine."""

import collections
import functools
import itertools
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.spec.sampling import Sampling

_CHUNK_PROMPTS = 1024


class OptionScore(NamedTuple):
    """The result of scoring an option."""

    log_prob: float
    is_greedy: bool
    """Whether each of the scored tokens was the likeliest."""


class Runtime(Protocol):
    """An engine's scorer and sampler, made from a `Model`. It computes in float32 on one device."""

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        """Score each option. A prefix that several options share may be computed only once."""

    def write(self, drafts: Sequence[Generation]) -> None:
        """Extend each draft until it is done. On a CPU, no draft depends on the others."""


@dataclass(frozen=True)
class Completion:
    text: str
    """The generated text, without the prompt and without what it stopped at."""
    tokens: list[int]
    stopped: bool
    """Whether the text ended before `max_tokens` and before the end of the model's context."""
    reply: str
    """The text after any reasoning. It is empty if the reasoning did not end."""
    is_reasoning: bool
    """Whether the text ends inside reasoning."""


class Loaded:
    """A model with its runtime, which reads the weights when they are first needed."""

    def __init__(self, model: Model, runtime: str) -> None:
        self.model, self._component = model, runtime

    @functools.cached_property
    def runtime(self) -> Runtime:
        runtime: Runtime = pkgutil.resolve_name(self._component)(self.model)
        return runtime

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        for option in options:
            self.model.require_known(int(option.tokens.max()))
        return self.runtime.score(options)

    def sample(
        self, prompts: Iterable[Prompt], sampling: Sampling, salt: Any = None
    ) -> Iterator[tuple[Prompt, list[Completion]]]:
        """Yield each prompt with its completions.

        A repeated prompt gets new random draws, and so does every prompt with another `salt`.
        """
        model, seen = self.model, collections.Counter[int]()

        def drafts_for(prompt: Prompt) -> list[Generation]:
            ids = prompt.tokens or model.encode_prompt(prompt, sampling.chat)
            model.require_known(max(ids))
            limit = min(prompt.max_tokens or sampling.max_tokens, model.seq_len - len(ids))
            before = seen[hash(tuple(ids))]
            seen[hash(tuple(ids))] += 1
            keys = ([number, before, salt] for number in range(sampling.count))
            is_chat = sampling.chat or not isinstance(prompt.content, str)
            decode = prompt.decode or model.decoder_after(ids, is_chat)
            tag = model.awaited_tag(ids)
            return [Generation(ids, limit, sampling, k, model.stop_ids, decode, tag) for k in keys]

        for chunk in itertools.batched(prompts, max(1, _CHUNK_PROMPTS // sampling.count)):
            drafts = list(map(drafts_for, chunk))
            self.runtime.write(list(itertools.chain(*drafts)))
            for prompt, prompt_drafts in zip(chunk, drafts, strict=True):
                yield prompt, list(map(_completion, prompt_drafts))


def _completion(draft: Generation) -> Completion:
    written = draft.read()
    return Completion(
        written.text, draft.written, draft.has_stopped, written.reply, written.is_reasoning
    )
