"""A trained model with its tokenizer, to score and to sample, on whichever engine."""

import collections
import functools
import hashlib
import itertools
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.inference.constraints import Grammar
from pinfold.inference.generation import Completion, Generation, Process
from pinfold.inference.model import Model
from pinfold.spec.sampling import Sampling

_CHUNK_SAMPLES = 1024


class OptionScore(NamedTuple):
    """The result of scoring an option."""

    log_probs: list[float]
    """The log-probability of each scored token."""
    is_greedy: bool
    """Whether each of the scored tokens was the likeliest."""

    @property
    def log_prob(self) -> float:
        return sum(self.log_probs)


class Runtime(Protocol):
    """An engine's or a server's scorer and sampler, made from a `Model`."""

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        """Score each option. A prefix that several options share may be computed only once."""

    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        """Extend drafts that have the same settings, and yield each one as soon as it is done."""

    def hidden_states(self, tokens: Sequence[int], layers: Sequence[int]) -> list[Any]:
        """Return a text's states after each of these numbers of layers, as tokens by width.

        As in transformers, those after the last layer have been through the final norm.
        """

    def close(self) -> None:
        """End any process that the runtime has started."""


class Repeats:
    """How often each prompt has come before, so that a repeated one gets new draws."""

    def __init__(self) -> None:
        self.counts = collections.Counter[bytes]()

    def add(self, tokens: Sequence[int]) -> int:
        """Count a prompt, and return the number of its earlier occurrences."""
        self.counts[key := self.key(tokens)] += 1
        return self.counts[key] - 1

    @staticmethod
    def key(tokens: Sequence[int]) -> bytes:
        return hashlib.blake2b(str(list(tokens)).encode(), digest_size=12).digest()


class Loaded:
    """A model with its runtime, which reads the weights when they are first needed."""

    def __init__(self, model: Model, runtime: str) -> None:
        self.model, self._component = model, runtime

    @functools.cached_property
    def runtime(self) -> Runtime:
        runtime: Runtime = pkgutil.resolve_name(self._component)(self.model)
        return runtime

    def close(self) -> None:
        if "runtime" in vars(self):
            vars(self).pop("runtime").close()

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        for option in options:
            self.model.require_known(int(option.tokens.max()))
        return self.runtime.score(options)

    def sample(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling,
        process: Process | None = None,
        repeats: Repeats | None = None,
    ) -> Iterator[tuple[Prompt, list[Completion]]]:
        """Yield each prompt with its completions. `repeats` counts the prompts before these."""
        model, repeats, sampling = self.model, repeats or Repeats(), sampling.sampling
        grammar = Grammar(sampling, model) if sampling.is_constrained else None

        def drafts_for(prompt: Prompt) -> list[Generation]:
            ids = model.encode_prompt(prompt, sampling.chat)
            is_ids = bool(prompt.tokens) and not prompt.content
            is_chat = not is_ids and (sampling.chat or not isinstance(prompt.content, str))
            start = functools.partial(
                Generation,
                sampling=sampling,
                stop_ids=model.stop_ids,
                decode=prompt.decode or model.decoder_after(ids, is_chat),
                max_tokens=prompt.max_tokens or sampling.max_tokens,
                seq_len=model.seq_len,
                follows_a_chat=is_chat,
                awaited_tag=model.awaited_tag(ids),
                process=process,
            )
            first = repeats.add(ids) * sampling.count
            indices = range(first, first + sampling.count)
            return [start(ids, n, constraint=grammar.start() if grammar else None) for n in indices]

        for chunk in itertools.batched(prompts, max(1, _CHUNK_SAMPLES // sampling.count)):
            drafts = list(map(drafts_for, chunk))
            self._write(list(itertools.chain(*drafts)))
            for prompt, prompt_drafts in zip(chunk, drafts, strict=True):
                yield prompt, [draft.completion() for draft in prompt_drafts]

    def _write(self, drafts: Sequence[Generation]) -> None:
        collections.deque(self.runtime.write(drafts), maxlen=0)
