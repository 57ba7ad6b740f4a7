"""A chat template, rendered as transformers renders it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from pinfold.data.chat.turns import REASONING_FIELDS, Message
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.spec.errors import InputError, describe_error

_TODAY = datetime.date(2026, 1, 1)
"""The date for templates that ask. The real date would change a run's tokens overnight."""


class Template:
    def __init__(self, text: str, tokenizer: Tokenizer, label: str) -> None:
        self.text, self.label = text, label
        self._words = set(re.findall(r"\w+", text))
        self._tokens = {f"{role}_token": token for role, token in tokenizer.special_tokens.items()}
        for key in sorted(self._words & {"bos_token", "pad_token"} - self._tokens.keys()):
            if tokenizer.leaves_to_its_class(key):
                raise InputError(
                    f"The chat template writes {key}, which the tokenizer {tokenizer.path} leaves "
                    f"to its class. Give {key} in its tokenizer_config.json, as a token or null."
                )

    @classmethod
    def choose(cls, tokenizer: Tokenizer, override: str | None, name: str) -> "Template":
        """Return the override or the tokenizer's template: of several, `name` or the default."""
        chosen: Any = override or tokenizer.chat_template
        if isinstance(chosen, list):
            chosen = {
                entry.get("name"): entry.get("template")
                for entry in chosen
                if isinstance(entry, dict)
            }
        if isinstance(chosen, dict):
            chosen = chosen.get(name, chosen.get("default"))
        if not isinstance(chosen, str):
            raise InputError(
                f"The tokenizer {tokenizer.path} has no chat template. Use a chat model's, or "
                "set data.chat_template."
            )
        owner = "in data.chat_template" if override else f"of {tokenizer.path}"
        return cls(chosen, tokenizer, f"chat template {owner}")

    def mentions(self, name: str) -> bool:
        return name in self._words

    def render(self, turns: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        context = {**usual, **self._tokens, **(variables or {})}
        try:
            return str(self._compiled.render(context, messages=list(map(self._spelled, turns))))
        except Exception as error:  # A template can raise anything.
            raise InputError(f"The chat template fails: {describe_error(error)}") from error

    def _spelled(self, turn: Message) -> Message:
        """Rename a turn's reasoning field to what this template calls it. Templates differ."""
        if len(turn) == 2:
            return turn
        present = [name for name in REASONING_FIELDS if name in turn]
        if len(present) != 1 or not self._reasoning_names or present[0] in self._reasoning_names:
            return turn
        return {self._reasoning_names[0] if k == present[0] else k: v for k, v in turn.items()}

    @functools.cached_property
    def _reasoning_names(self) -> list[str]:
        return [name for name in REASONING_FIELDS if re.search(rf"""[.'"]{name}\b""", self.text)]

    @functools.cached_property
    def _compiled(self) -> Any:
        """The compiled template, with the options and helpers that transformers provides."""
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
        return environment.from_string(self.text)
