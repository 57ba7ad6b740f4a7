"""The settings of language modelling, which a run has if it sets no other objective's section."""

from typing import ClassVar

from pinfold.objectives.spec import ObjectiveSettings


class Text(ObjectiveSettings):
    """The settings under which `data.train` and `data.validation` are plain text."""

    objective: ClassVar[str] = "lm"
