"""How a model writes, and the node that has it write for every row of a source."""

from typing import Annotated, ClassVar

from pinfold.nodes.map.spec import Map
from pinfold.spec.base import Spec
from pinfold.spec.components import check_runtime
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, NonNegative, Range, Seed
from pinfold.spec.paths import check_path


class Sampling(Spec):
    max_tokens: Count = 128
    """The most to write after a prompt. The end of the model's context stops it too."""
    temperature: NonNegative = 0.0
    """At 0, the likeliest token is always taken."""
    top_p: Annotated[float, Range(above=0, at_most=1)] = 1.0
    """Draw only from the likeliest tokens, until they have this much probability."""
    stop: tuple[str, ...] = ()
    """Tokens or other text to stop at, beside the model's own stop tokens. It is left out."""
    seed: Seed = 0
    count: Annotated[int, Range(at_least=1, at_most=10_000)] = 1
    """Samples for each prompt."""
    chat: bool = False
    """Give a prompt that is plain text to the chat template, as a user's turn."""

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
        """Without what a subclass adds."""
        return Sampling(**{name: getattr(self, name) for name in Sampling.field_types()})


class Sample(Map, Sampling):
    """Each row of a source of prompts, with what a model writes after it."""

    uses_a_model: ClassVar[bool] = True
    reads_a_set: ClassVar[bool] = True

    function: str = "pinfold.nodes.map.work.sampling:sample"
    split: bool = True
    part_bytes: Count | None = 2**15
    model: str
    """A run, a folder in Hugging Face format, or `hf://OWNER/MODEL@COMMIT`."""
    chat_template: str | None = None
    """Jinja text, in place of the model's own."""
    into: str = "completion"
    """The field that gets the text."""
    engine: str | None = None
    """`levanter` or `torch`. Default: Levanter, if it is locked and has the model's family."""

    def _check(self) -> None:
        Map._check(self)
        Sampling._check(self)
        check_path(self.model, f"The model of {self.name}")
        check_runtime(self.engine)
        if self.inputs or self.options:
            raise InputError(f"{self.name} takes no inputs or options. Use a Map for those.")

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}

    @property
    def components(self) -> list[str]:
        return [self.function, *filter(None, [self.engine])]
