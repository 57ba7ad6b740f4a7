"""What the settings of all objectives share, and the section that names an objective."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pinfold.objectives.registry import OBJECTIVES
from pinfold.spec.base import Spec
from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import Declarations
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.field_types import Range
from pinfold.spec.lora import Lora
from pinfold.spec.signature import Call

Layout = Literal["rows", "chats", "sequences", "tokenwise"]
"""How an objective's examples reach the model. Each engine has one trainer for each layout.

`rows` are packed rows with a weight for each token. `chats` are such rows in which documents are
scored only in part, and often open alike. `sequences` are groups of replies to one prompt, each
scored as a whole. `tokenwise` sequences are made as the run goes, by a `Procedure`.
"""


def is_worth_caching(seen: float, total: float) -> bool:
    """Return whether a frozen model should score all the data once, given how much a run sees.

    Otherwise it scores only what the run sees, as the run goes.
    """
    return seen >= total / 2


class ObjectiveSettings(Spec):
    """The section of a run that says what its data is, and how it is trained on.

    Planning and the engines ask this, so that they need not import the objective or know its name.
    """

    objective: ClassVar[str]
    """The name in `OBJECTIVES` of the objective that this section selects."""
    layout: ClassVar[Layout] = "rows"
    row_noun: ClassVar[str] = "rows"
    """What the rows of the objective's data are called, in the plural."""
    has_falling_loss: ClassVar[bool] = True
    """Whether the loss falls as the model learns, so that a rise means that it has diverged."""
    replies_per_example: ClassVar[int] = 0
    """The number of replies in one example, in the `sequences` layout."""
    headline_metric: ClassVar[str | None] = None
    """A metric that ranks runs ahead of their loss. Its highest value is the best."""
    metric_prefix: ClassVar[str | None] = None
    """The prefix of the objective's own metrics, which a loss term's names cannot use."""
    scoring_settings: ClassVar[tuple[str, ...]] = ()
    """The settings of a run in which two runs must agree for their metrics to be compared."""
    loss_settings: ClassVar[tuple[str, ...]] = ()
    """The further settings in which two runs must agree for losses and rewards to be compared."""
    default_evaluations: ClassVar[int | None] = None
    """The value of `train.evaluations` for a run that does not say when to evaluate."""
    has_rewards: ClassVar[bool] = False
    """Whether rewards come from functions, so that `decides_reward` says when they compare."""

    lora: Lora | None = None
    """The LoRA adapter to train. None trains every weight."""
    holdout: Annotated[float, Range(above=0, below=1)] | None = None
    """The share of `data.train`, taken from its end, that is held out for validation."""

    @classmethod
    def ranked_by(cls, settings: Mapping[str, Any]) -> dict[str, bool]:
        """Return the metrics that rank a run with these flat settings.

        Each maps to whether its highest value is the best. The last one is the main one.
        """
        headline = {cls.headline_metric: True} if cls.headline_metric else {}
        return headline | ({"eval/loss": False} if cls.has_falling_loss else {})

    @classmethod
    def decides_reward(cls, setting: str, metric: str) -> bool:
        """Return whether a setting or an input changes what a logged reward measures."""
        return False

    @property
    def most_rows_per_example(self) -> int:
        """The most rows of `seq_len` tokens that planning counts for each row of a batch."""
        return 1

    @property
    def has_reference(self) -> bool:
        """Whether examples are also scored by a second, frozen model."""
        return False

    @property
    def steps_per_batch(self) -> int:
        return 1

    @property
    def reference_weights(self) -> str | None:
        """The path of the reference model, unless that is the model that the run starts with."""
        return None

    @property
    def calls(self) -> dict[str, Call]:
        """The functions that this section names, by the path of their own section."""
        return {}

    @property
    def row_settings(self) -> dict[str, object]:
        """The settings that decide which examples are kept, and how they are tokenized."""
        return {"holdout": self.holdout}

    @property
    def refusing_setting(self) -> str | None:
        """The setting by which an example that is too long is refused, and not dropped."""
        return None

    def check_run(self, run: Any) -> None:
        """Raise InputError if the rest of a run does not suit this section."""

    def _refuse_text_settings(self, run: Any, advice: str) -> None:
        """Raise InputError if a run that has no plain text says how to pack or cut it."""
        for name in () if run.data.texts else ("packing", "long_documents"):
            if run.data.get(name) != getattr(type(run.data), name):
                raise InputError(f"data.{name} is for text, and not for {self.row_noun}. {advice}")

    def unused_settings(self, run: Any) -> Iterator[tuple[str, str]]:
        """Yield reasons, each with the settings of a run that must keep their defaults."""
        if not self.has_reference:
            yield "needs an objective with a reference model", "execution.live_reference"


class Objective(Declarations):
    """The class that implements a run's objective, where that is not its section's usual one."""

    section = "objective"
    shorthand = "name"
    alternatives = (("name", "options", "inputs"),)

    name: str
    """A name in `OBJECTIVES`, or the `MODULE:CLASS` of a class beside `launch.py`."""
    options: dict | None = None  # type: ignore[type-arg]
    """Values for the fields of the class's `Options`."""

    def _check(self) -> None:
        if ":" in self.name:
            check_component(self.name, "objective", "mine:Focal")
        elif self.name not in OBJECTIVES:
            raise InputError(
                f"objective cannot be {brief(self.name)}. {list_choices(self.name, OBJECTIVES)} "
                "For a class of your own, write MODULE:CLASS."
            )
        check_options(self.options or {}, "the objective")
        self.check_declarations("the objective")

    @property
    def component(self) -> str:
        return OBJECTIVES.get(self.name, self.name)
