"""How a model chooses the tokens that it writes."""

from typing import Annotated

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, NonNegative, Range, Seed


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

    def _check(self) -> None:
        if not all(self.stop):
            raise InputError("stop holds an empty text, which would end every sample at once.")
        for name in ("top_p", "count") if not self.temperature else ():
            if getattr(self, name) != 1:
                raise InputError(
                    f"{name} would be ignored: at temperature 0 the likeliest token is always "
                    "taken. Set a temperature, such as 1."
                )

    @property
    def sampling(self) -> "Sampling":
        """The sampling settings alone, without the fields that a subclass adds."""
        return Sampling(**{name: getattr(self, name) for name in Sampling.field_types()})
