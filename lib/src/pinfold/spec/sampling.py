"""How a model chooses the tokens that it writes."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pinfold.spec.base import Spec
from pinfold.spec.components import check_options
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, NonNegative, Range, Seed, Use

MOST_ALTERNATIVES = 1024
_Alternatives = Annotated[int, Range(at_least=1, at_most=MOST_ALTERNATIVES)]


class Sampling(Spec):
    max_tokens: Count = 128
    """The most tokens to write after a prompt, unless the model's context ends first."""
    temperature: NonNegative = 0.0
    """The sampling temperature. At 0, the likeliest token is always taken."""
    top_p: Annotated[float, Range(above=0, at_most=1)] = 1.0
    """Draw only from the likeliest tokens, until they have this much probability."""
    stop: tuple[str, ...] = ()
    """Tokens or text to stop at, beside the model's stop tokens. The match is left out."""
    seed: Seed = 0
    count: Annotated[int, Range(at_least=1, at_most=10_000)] = 1
    """The number of samples for each prompt."""
    chat: bool = False
    """Whether to pass a plain-text prompt through the chat template, as a user's turn."""
    log_probs: Annotated[bool, Use.IN_ID_IF_SET] = False
    """Whether to keep each token's log-probability under the model's own distribution."""
    top_log_probs: Annotated[_Alternatives | None, Use.IN_ID_IF_SET] = None
    """How many of the likeliest tokens to keep at each step, with their log-probabilities."""
    regex: Annotated[str | None, Use.IN_ID_IF_SET] = None
    """A regular expression that the whole text must match."""
    json_schema: Annotated[str | None, Use.IN_ID_IF_SET] = None
    """A JSON schema that the text must follow, as a dict or as JSON text."""

    @classmethod
    def _checked(cls, name: str, value: object) -> Any:
        # The order of a schema's properties decides the text, and an id sorts the keys of a dict.
        if name == "json_schema" and isinstance(value, Mapping):
            check_options(value, "json_schema")
            value = json.dumps(value)
        return super()._checked(name, value)

    def _check(self) -> None:
        if not all(self.stop):
            raise InputError("stop holds an empty text, which would end every sample at once.")
        for name in ("top_p", "count") if not self.temperature else ():
            if getattr(self, name) != 1:
                raise InputError(
                    f"{name} would be ignored: at temperature 0 the likeliest token is always "
                    "taken. Set a temperature, such as 1."
                )
        if self.regex is not None and self.json_schema is not None:
            raise InputError("A text is constrained by a regex or by a json_schema. Keep one.")

    @property
    def is_constrained(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    @property
    def keeps_log_probs(self) -> bool:
        return self.log_probs or bool(self.top_log_probs)

    @property
    def sampling(self) -> "Sampling":
        """The sampling settings alone, without the fields that a subclass adds."""
        return Sampling(**{name: getattr(self, name) for name in Sampling.field_types()})
