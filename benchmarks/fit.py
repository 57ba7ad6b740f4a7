"""`pinfold fit` beside the published procedure: L-BFGS-B from each of 4,500 starts.

With no argument, on 250 points drawn around Besiroglu et al.'s law, with heavy-tailed noise.

Run: uv run -m benchmarks.fit [CSV LOSS_COLUMN [COLUMN=VALUE ...]]
"""

import itertools
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from pinfold.analysis.scaling import rows
from pinfold.analysis.scaling.law import Law, Point, fit, leave_out_largest

PUBLISHED = Law(E=1.8172, A=477.84, B=2143.86, alpha=0.3473, beta=0.3672)
DELTA = 1e-3
GRID = list(
    itertools.product(
        range(0, 30, 5), range(0, 30, 5), np.arange(-1, 1.5, 0.5), *[np.arange(0, 2.5, 0.5)] * 2
    )
)


def drawn(count: int, seed: int = 0) -> list[Point]:
    draws = np.random.default_rng(seed)
    params = np.exp(draws.uniform(np.log(5e7), np.log(1.6e10), count))
    tokens = params * np.exp(draws.uniform(np.log(1), np.log(400), count))
    loss = PUBLISHED.loss(params, tokens) * np.exp(0.005 * draws.standard_t(3, count))
    return list(map(Point, params, tokens, loss))


def objective(theta: Any, logs: Any) -> tuple[float, Any]:
    """The sum of Huber losses and its gradient, written apart from the solver under test."""
    (a, b, e, alpha, beta), (x, y, log_loss) = theta, logs
    terms = np.stack([a - alpha * x, b - beta * y, np.full_like(x, e)])
    predicted = np.logaddexp.reduce(terms)
    size = np.abs(predicted - log_loss)
    pulls = np.exp(terms - predicted) * np.clip(predicted - log_loss, -DELTA, DELTA)
    cost = np.where(size <= DELTA, size**2 / 2, DELTA * (size - DELTA / 2)).sum()
    return cost, np.array([*pulls.sum(1), -pulls[0] @ x, -pulls[1] @ y])


def costs(points: Sequence[Point], law: Law, starts: Sequence[Any]) -> tuple[float, float]:
    """At a law, and at the best that L-BFGS-B finds from any start."""
    logs = np.log(points).T
    found = (minimize(objective, start, (logs,), "L-BFGS-B", jac=True).fun for start in starts)
    return objective([*np.log([law.A, law.B, law.E]), law.alpha, law.beta], logs)[0], min(found)


def main() -> None:
    points = drawn(250)
    if sys.argv[1:]:
        columns = {"params": "params", "tokens": "tokens", "loss": sys.argv[2]}
        points = rows.points_in(rows.select(rows.read_csv(sys.argv[1]), sys.argv[3:]), columns)
    started = time.perf_counter()
    law = fit(points).law
    leave_out_largest(points)
    fitted = time.perf_counter()
    ours, theirs = costs(points, law, GRID)
    seconds = fitted - started, time.perf_counter() - fitted
    print(f"pinfold, with intervals: {seconds[0]:.1f} s, objective {ours:.8g}")
    print(f"the grid, without:       {seconds[1]:.1f} s, objective {theirs:.8g}")
    print(f"{len(points)} points, {seconds[1] / seconds[0]:.1f} times as fast")


if __name__ == "__main__":
    main()
