"""An adapter that lets lm-evaluation-harness use pinfold's runtime as its model.

It tokenizes and decodes as that library's own model for transformers does. It differs only where
that model loses something: a BOS that is cut off, or the start of a choice that a token spans.
"""

import collections
import functools
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pinfold.data.chat.reasoning import REASONING_DID_NOT_END, holds_a_tag
from pinfold.data.chat.turns import Message
from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.continuations import ENCODED_APART, continuation_ids, last_tokens
from pinfold.data.tokens.decoding import Decode
from pinfold.data.tokens.questions import Option
from pinfold.inference.runtime import Loaded
from pinfold.spec.errors import InputError
from pinfold.spec.sampling import Sampling

_END_OF_PREFILL = "\ue000 "
"""The marker of an unfinished reply's end. Its space shows whether a template trims replies."""


class HarnessModel(TemplateLM):
    def __init__(self, loaded: Loaded, notes: collections.Counter[str]) -> None:
        super().__init__()
        self._loaded, self._model, self._notes = loaded, loaded.model, notes

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._model.opening_id

    @property
    def tokenizer_name(self) -> str:
        return self._model.tokenizer.sha256

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        backend = self._model.tokenizer.backend
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(backend.id_to_token(self.prefix_token_id))
        return list(backend.encode(string, add_special_tokens=add_special_tokens).ids)

    def apply_chat_template(self, turns: list[Message], add_generation_prompt: bool = True) -> str:
        """Render a chat. Without a generation prompt, its last turn is the start of the reply."""
        try:
            return self._render(turns, add_generation_prompt)
        except InputError:
            if len(others := [turn for turn in turns if turn["role"] != "system"]) == len(turns):
                raise
        self._notes["the template takes no system turn, so the task's description is left out"] += 1
        return self._render(others, add_generation_prompt)

    def _render(self, turns: list[Message], add_generation_prompt: bool) -> str:
        template = self._model.chat("default").template
        if add_generation_prompt:
            return template.render(turns, {"add_generation_prompt": True})
        unfinished = turns[-1] | {"content": turns[-1]["content"] + _END_OF_PREFILL}
        text, mark, rest = template.render([*turns[:-1], unfinished]).rpartition(_END_OF_PREFILL[0])
        if not mark:
            raise InputError(f"The {template.label} leaves out the start of the task's reply.")
        return text if rest.startswith(" ") else text.rstrip()

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        whole, context = context + continuation, context.rstrip()
        context_ids = self.tok_encode(context)
        ids, is_apart = continuation_ids(
            self._model.tokenizer, context_ids, self.tok_encode(whole), whole[len(context) :]
        )
        if is_apart:
            self._notes[ENCODED_APART] += 1
        return context_ids or [self.prefix_token_id], ids

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        options, most = [], self._model.seq_len + 1  # The last token is no input.
        for _texts, context, continuation in requests:
            if not continuation:
                raise InputError("A choice is empty, so it has no probability. Check the task.")
            if len(continuation) >= most:
                raise InputError(f"A choice has {len(continuation):,} tokens. Raise seq_len.")
            kept = last_tokens(self._model.tokenizer, context, most - len(continuation))
            if len(kept) < len(context):
                self._notes["a request loses its start, to fit in seq_len"] += 1
            ids = np.array([*kept, *continuation], np.int32)
            options.append(Option(ids, np.arange(len(ids)) >= len(kept)))
        return [(scored.log_prob, scored.is_greedy) for scored in self._loaded.score(options)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        def windows(text: str) -> list[Any]:
            ids, length = self.tok_encode(text), self._model.seq_len
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, length, context_len=1)
            return [(None, *make_disjoint_window(window)) for window in rolling]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for text in texts for window in text]))
        return [sum(next(scores)[0] for _ in text) for text in texts]

    def generate_until(self, requests: list[Any]) -> list[str]:
        groups = collections.defaultdict(list)
        for number, request in enumerate(requests):
            groups[_sampling(request.args[1])].append(number)
        replies: dict[int, str] = {}
        for sampling, members in groups.items():
            decode = self._decoder(sampling)
            prompts = [self._prompt(requests[n].args[0], sampling, decode) for n in members]
            written = self._loaded.sample(prompts, sampling)
            for number, (_, (completion,)) in zip(members, written, strict=True):
                replies[number] = completion.reply
                if completion.is_reasoning:
                    self._notes[REASONING_DID_NOT_END] += 1
        return [replies[number] for number in range(len(requests))]

    def _prompt(self, text: str, sampling: Sampling, decode: Decode) -> Prompt:
        if (room := self._model.seq_len - sampling.max_tokens) < 1:
            raise InputError(f"The task writes {sampling.max_tokens:,} tokens. Raise seq_len.")
        if len(ids := self.tok_encode(text)) > room:
            self._notes["a prompt loses its start"] += 1
        kept = last_tokens(self._model.tokenizer, ids, room) or [self.prefix_token_id]
        return Prompt("", tokens=kept, decode=decode)

    def _decoder(self, sampling: Sampling) -> Decode:
        """Decode as lm-evaluation-harness does: only new tokens, without most special tokens."""
        skipped = {
            number
            for number, token in self._model.detokenizer.special_tokens.items()
            if not holds_a_tag(token) and not any(token in stop for stop in sampling.stop)
        }
        return functools.partial(self._model.detokenizer.decode, skipped=skipped)


def _sampling(gen_kwargs: dict[str, Any]) -> Sampling:
    asked = dict(normalize_gen_kwargs(gen_kwargs))
    temperature = asked.pop("temperature", 1.0) * asked.pop("do_sample")
    top_p = asked.pop("top_p", 1.0)
    stop, most = tuple(filter(None, asked.pop("until"))), asked.pop("max_gen_toks")
    if asked:
        raise InputError(f"The task generates with {', '.join(asked)}, which pinfold lacks.")
    drawing = {"temperature": temperature, "top_p": top_p} if temperature else {}
    return Sampling(max_tokens=most, stop=stop, **drawing)
