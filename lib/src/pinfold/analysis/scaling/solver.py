"""Minimizing the Huber loss of a law's log residuals, for many problems at once.

This is the objective of Hoffmann et al. 2022 as Besiroglu et al. 2024 correct it. They run L-BFGS-B
from 4,500 starts; `benchmarks/fit.py` shows that these damped Newton steps reach the same optimum.
"""

import itertools
from typing import Any

import numpy as np

_HUBER_DELTA = 1e-3
"""The size of a residual, in log loss, past which its cost grows linearly."""
_EXPONENTS = (0.03, 0.08, 0.15, 0.25, 0.4, 0.6, 1.0, 2.0)
_NUMBERS_AT_ONCE = 2**15
"""The size of a group of problems that are solved together, chosen to fit the CPU's cache."""
Array = Any


def best_fit(x: Array, y: Array, loss: Array) -> Array:
    """Fit `loss = exp(a - alpha x) + exp(b - beta y) + exp(e)` for `(a, b, e, alpha, beta)`.

    With the exponents fixed the law is linear, so each pair of them gives a good start.
    """
    starts = []
    for alpha, beta in itertools.product(_EXPONENTS, repeat=2):
        terms = (
            np.stack([np.exp(-alpha * x), np.exp(-beta * y), np.ones_like(x)], 1) / loss[:, None]
        )
        scales = np.linalg.lstsq(terms, np.ones_like(x))[0]
        starts.append([*np.log(np.maximum(scales, 0.05 / terms.mean(0))), alpha, beta])
    optima, costs = minimize(
        np.array(starts), x, y, loss, np.ones((len(starts), len(x))), 1e-12, 500
    )
    return optima[np.argmin(costs)]


def bootstrap(optimum: Array, x: Array, y: Array, loss: Array, resamples: int) -> Array:
    """Return the optimum for each resample of the points, drawn with a fixed seed."""
    draws, group = np.random.default_rng(0), max(1, _NUMBERS_AT_ONCE // len(x))
    optima = []
    for done in range(0, resamples, group):
        counts = draws.multinomial(
            len(x), np.full(len(x), 1 / len(x)), min(group, resamples - done)
        )
        optima.append(
            minimize(np.tile(optimum, (len(counts), 1)), x, y, loss, counts, 1e-7, 100)[0]
        )
    return np.concatenate(optima)


def minimize(
    starts: Array, x: Array, y: Array, loss: Array, counts: Array, tolerance: float, steps: int
) -> tuple[Array, Array]:
    """Minimize from each row of `starts`, weighting the points by the same row of `counts`."""
    theta, caution, live = starts.copy(), np.ones(len(starts)), np.arange(len(starts))
    with np.errstate(all="ignore"):
        costs, residuals, shares = _evaluate(theta, x, y, loss, counts)
        for _ in range(steps):
            moved = theta[live] - _step(
                residuals[live], shares[live], x, y, counts[live], caution[live]
            )
            new = _evaluate(moved, x, y, loss, counts[live])
            gain = costs[live] - new[0]
            better = gain > 0
            for current, proposed in zip(
                (theta, costs, residuals, shares), (moved, *new), strict=True
            ):
                current[live[better]] = proposed[better]
            caution[live] *= np.where(better, 0.4, 4)
            live = live[~(np.abs(gain) <= tolerance * costs[live]) & (caution[live] < 1e9)]
            if not len(live):
                break
    return theta, costs


def _evaluate(theta: Array, x: Array, y: Array, loss: Array, counts: Array) -> tuple[Array, ...]:
    a, b, e, alpha, beta = theta.T[..., None]
    terms = np.stack(np.broadcast_arrays(np.exp(a - alpha * x), np.exp(b - beta * y), np.exp(e)), 1)
    total = terms.sum(1)
    residuals = np.log(total / loss)
    inner = np.minimum(np.abs(residuals), _HUBER_DELTA)
    costs = (counts * inner * (np.abs(residuals) - inner / 2)).sum(1)
    return costs, residuals, terms / total[:, None]


def _step(
    residuals: Array, shares: Array, x: Array, y: Array, counts: Array, caution: Array
) -> Array:
    """Return a step: reweighted least squares at a caution of 1, and Newton's method toward 0."""
    slopes = np.concatenate([shares, shares[:, :2] * -np.stack([x, y])], 1)
    size = np.abs(residuals)
    curvature = counts * np.where(size <= _HUBER_DELTA, 1, caution[:, None] * _HUBER_DELTA / size)
    hessian = (slopes * curvature[:, None]) @ slopes.swapaxes(1, 2)
    ridge = (1e-7 * caution + 1e-13) * np.trace(hessian, axis1=1, axis2=2)
    gradient = slopes @ (counts * np.clip(residuals, -_HUBER_DELTA, _HUBER_DELTA))[..., None]
    return np.linalg.solve(hessian + ridge[:, None, None] * np.eye(5), gradient)[..., 0]
