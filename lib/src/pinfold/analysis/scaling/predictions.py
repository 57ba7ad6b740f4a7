"""The shapes of what a scaling law predicts, as `--json` gives them."""

from typing import NotRequired, TypedDict

Interval = list[float | None] | None
"""The middle 95% over resamples of the points. An end that is not finite is None."""


class Prediction(TypedDict):
    params: float
    tokens: float
    loss: float
    interval: Interval


class BudgetSplit(Prediction):
    """The size and length that give the lowest loss for a compute budget."""

    flops: float
    params_interval: Interval


class CheckedPoint(TypedDict):
    tokens: float
    loss: float
    predicted: float
    error: float
    """The prediction's error, relative to the measured `loss`."""


class LeftOutSize(TypedDict):
    """How well the smaller sizes predict the largest."""

    params: float
    error: float | None
    """The worst relative error, or None if the smaller sizes cannot determine a law."""
    points: list[CheckedPoint]
    law: NotRequired[dict[str, float]]
    message: NotRequired[str]
    """Why nothing could be predicted."""
