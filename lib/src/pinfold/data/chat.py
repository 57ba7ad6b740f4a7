"""Turning a transcript into tokens with a model's chat template, and finding its replies."""

import datetime
import functools
import json
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pinfold.data.layouts import Message
from pinfold.data.questions import Option
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.errors import InputError, describe_error

_MARK = "\ue000\ue001"
"""Stands in for a reply, to show where a template puts it. No template writes these characters."""
_TODAY = datetime.date(2026, 1, 1)
"""For templates that ask. The real date would change a run's tokens overnight."""


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        found: Any = template or tokenizer.chat_template
        if isinstance(found, list):
            named = (one for one in found if isinstance(one, dict))
            found = next(
                (one.get("template") for one in named if one.get("name") == "default"), None
            )
        if not isinstance(found, str):
            raise InputError(
                f"The tokenizer {tokenizer.path} has no chat template. Use a chat model's, or "
                "set data.chat_template."
            )
        self.template: str = found

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template closes a reply with, if it has one."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        _, found, after = self.render(turns).partition(_MARK)
        if not found:
            raise InputError("The chat template leaves out replies. Set data.chat_template.")
        backend = self._tokenizer.backend
        special = {*backend.get_added_tokens_decoder(), self._tokenizer.eos_id}
        ids = backend.encode(after, add_special_tokens=False).ids
        return next((int(one) for one in ids if one in special), None)

    def render(self, turns: Sequence[Message]) -> str:
        tokens = {f"{role}_token": text for role, text in self._tokenizer.special_tokens.items()}
        try:
            return str(self._compiled.render(messages=turns, add_generation_prompt=False, **tokens))
        except Exception as error:  # A template can raise anything.
            raise InputError(f"The chat template fails: {describe_error(error)}") from error

    def without_ending(self, reply: str) -> str:
        """Some data sets close their replies themselves, and the template would do so again."""
        for ending in filter(None.__ne__, (self.end_of_turn, self._tokenizer.eos_id)):
            text = self._tokenizer.backend.id_to_token(ending)
            if reply.rstrip().endswith(text):
                reply = reply.rstrip().removesuffix(text)
        return reply

    def encode(self, prompt: Sequence[Message], rest: Sequence[Message]) -> Option:
        """Scores the assistant's turns in `rest`, each with the token that closes it.

        As in transformers, the template alone decides on a BOS. One that closes a turn with no
        special token gets an EOS at the very end, so that the model still learns to stop.
        """
        turns = [*prompt, *rest]
        text = self.render(turns)
        encoding = self._tokenizer.backend.encode(text, add_special_tokens=False)
        tokens = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
        scored = np.zeros(len(tokens), bool)
        for number in range(len(prompt), len(turns)):
            if turns[number]["role"] == "assistant":
                start, end = self._span(turns, number, text)
                first = int(np.argmax(np.append((ends > start) | (starts >= start), True)))
                last = int(np.argmax(np.append(starts >= end, True)))
                if (closing := np.flatnonzero(tokens[last:] == self.end_of_turn)).size:
                    last += int(closing[0]) + 1
                scored[first:last] = True
        scored[:1] = False
        length = int(np.flatnonzero(scored).max(initial=-1)) + 1
        if self.end_of_turn is None:
            eos = np.int32(self._tokenizer.eos_id)
            return Option(np.append(tokens[:length], eos), np.append(scored[:length], True))
        return Option(tokens[:length], scored[:length])

    def _span(self, turns: list[Message], number: int, text: str) -> tuple[int, int]:
        """Found by swapping the reply out, which needs no help from the template."""
        marked = [*turns[:number], turns[number] | {"content": _MARK}, *turns[number + 1 :]]
        before, _, after = self.render(marked).rpartition(_MARK)
        start = len(os.path.commonprefix([before, text]))
        return start, len(text) - len(os.path.commonprefix([after[::-1], text[start:][::-1]]))

    @functools.cached_property
    def _compiled(self) -> Any:
        """With the options and helpers that transformers gives a template."""
        import jinja2.ext
        import jinja2.sandbox

        class Generation(jinja2.ext.Extension):
            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(["name:endgeneration"], drop_needle=True)

        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=raise_exception, strftime_now=_TODAY.strftime)
        return environment.from_string(self.template)
