"""What a search's runs count for against its limit in accelerator-hours.

A measured time, or an estimate for the cluster at hand, would let the hardware decide where the
search ends. So every run is priced as `plan` would estimate it on H100s.
"""

from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.fitting import ASSUMED_MFU
from pinfold.spec.accelerators import peak_flops_of
from pinfold.store.records import Record

_FLOPS_AN_HOUR = (peak_flops_of("H100") or 0) * ASSUMED_MFU["gpu"] * 3600


class Prices:
    """The price of each run of a search, in hours of one H100."""

    def __init__(self, first: Run) -> None:
        self._first = first
        is_sized = not (first.train.epochs or first.assumed_shape or first.derived)
        self._scale = 1.0 if is_sized else None

    @property
    def are_known(self) -> bool:
        """Whether runs can be priced, which they cannot while an input decides their size."""
        return self._scale is not None

    def learn_from(self, record: Record) -> None:
        """Take the real size of the search's first run from its record."""
        run = self._first
        real = _hours(run, int(record.get("flops_per_token") or 0), record["tokens"])
        self._scale = real / _nominal_hours(run)

    def of(self, run: Run) -> float:
        return _nominal_hours(run) * (self._scale or 0.0)


def _nominal_hours(run: Run) -> float:
    """Return a run's hours by its settings, in which an epoch stands in for its unknown tokens."""
    length = run.train.epochs or run.train.total_steps * run.train.tokens_per_step
    return _hours(run, run.flops_per_token, length * run.objective_settings.most_rows_per_example)


def _hours(run: Run, flops_per_token: int, tokens: float) -> float:
    slower = 2 if run.train.precision == "float32" else 1
    return run.without_frozen_gradients(flops_per_token) * tokens * slower / _FLOPS_AN_HOUR
