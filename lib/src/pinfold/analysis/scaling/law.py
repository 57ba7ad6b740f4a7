"""loss = E + A / N^alpha + B / D^beta, for N parameters and D tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pinfold.analysis.scaling import solver
from pinfold.analysis.scaling.predictions import CheckedPoint, Interval, LeftOutSize
from pinfold.spec.errors import InputError

RESAMPLES = 4000
MAX_POINTS = 5000
FLOPS_PER_PARAMETER_AND_TOKEN = 6


class UndeterminedError(InputError):
    def __init__(self, why: str) -> None:
        super().__init__(f"These points cannot determine the law: {why}")


class Point(NamedTuple):
    params: float
    tokens: float
    loss: float


class Law(NamedTuple):
    """The law's constants. Each is a number, or an array with a number for each resample."""

    E: Any
    A: Any
    B: Any
    alpha: Any
    beta: Any

    def loss(self, params: Any, tokens: Any) -> Any:
        return self.E + self.A / params**self.alpha + self.B / tokens**self.beta

    def best_params(self, flops: float) -> Any:
        """Return the model size with the lowest loss for a compute budget of 6 N D FLOPs."""
        ratio = np.log(self.alpha * self.A / (self.beta * self.B))
        product = np.log(flops / FLOPS_PER_PARAMETER_AND_TOKEN)
        return np.exp((ratio + self.beta * product) / (self.alpha + self.beta))


@dataclass(frozen=True)
class Fit:
    law: Law
    resampled: Law | None

    def interval(self, quantity: Callable[[Law], Any]) -> Interval:
        if self.resampled is None:
            return None
        with np.errstate(all="ignore"):
            ends = np.nanquantile(quantity(self.resampled), [0.025, 0.975], method="nearest")
        return [float(end) if np.isfinite(end) else None for end in ends]


def fit(points: Sequence[Point], resamples: int = RESAMPLES) -> Fit:
    if len(points) > MAX_POINTS:
        raise InputError(f"There are {len(points):,} points, and the limit is {MAX_POINTS:,}.")
    # Sorted, so that the rows' order cannot change a resample.
    params, tokens, loss = np.array(sorted(points), float).reshape(-1, 3).T
    _check_spread(params, tokens)
    middle = np.log(params).mean(), np.log(tokens).mean()
    x, y = np.log(params) - middle[0], np.log(tokens) - middle[1]

    def as_law(theta: Any) -> Law:
        a, b, e, alpha, beta = theta.T
        with np.errstate(over="ignore"):
            scales = np.exp(e), np.exp(a + alpha * middle[0]), np.exp(b + beta * middle[1])
        return Law(*scales, alpha, beta)

    optimum = solver.best_fit(x, y, loss)
    a, b, _, alpha, beta = optimum
    for name, scale, exponent, values in (("size", a, alpha, x), ("tokens", b, beta, y)):
        if (
            not 1e-3 < exponent < 5
            or np.ptp(np.exp(scale - exponent * values)) < 1e-3 * loss.mean()
        ):
            raise UndeterminedError(f"the loss does not fall with {name} as a power law would.")
    resampled = as_law(solver.bootstrap(optimum, x, y, loss, resamples)) if resamples else None
    return Fit(Law(*map(float, as_law(optimum))), resampled)


def leave_out_largest(points: Sequence[Point]) -> LeftOutSize:
    """Return what the other sizes predict for the largest, beside what was measured."""
    largest = max(point.params for point in points)
    try:
        law = fit([point for point in points if point.params < largest], resamples=0).law
    except UndeterminedError as error:
        return {"params": largest, "error": None, "points": [], "message": str(error)}
    rows = []
    for params, tokens, loss in sorted(point for point in points if point.params == largest):
        predicted = law.loss(params, tokens)
        error_share = predicted / loss - 1
        rows.append(CheckedPoint(tokens=tokens, loss=loss, predicted=predicted, error=error_share))
    worst = max((row["error"] for row in rows), key=abs)
    return {"params": largest, "error": worst, "points": rows, "law": law._asdict()}


def _check_spread(params: Any, tokens: Any) -> None:
    distinct = len(set(zip(params, tokens, strict=True)))
    if distinct < 6:
        raise UndeterminedError(
            f"it has five constants, and there are {distinct} different points. Give at least 6."
        )
    for name, values in (("sizes", params), ("token counts", tokens)):
        # Within 2%, two values are one for this purpose.
        if (count := len(np.unique(np.round(np.log(values / values.min()) / 0.02)))) < 3:
            raise UndeterminedError(f"they have {count} different {name}, and it takes at least 3.")
    x, y = np.log(params), np.log(tokens)
    if np.std(y - np.polyval(np.polyfit(x, y, 1), x)) < 0.02:
        raise UndeterminedError(
            "their tokens follow from their size, so the two effects cannot be told apart. Train "
            "each size for more than one length."
        )
