"""The process of one check, and what all checks share."""

import importlib.util
import itertools
import json
import os
import pkgutil
import signal
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.spec.errors import PinfoldError, describe_error

Figures = dict[str, Any]
ROUNDING = {"float32": 1e-3, "bfloat16": 0.03, "float8": 0.15}
"""The error allowed, as a share of a result's norm. A wrong mask or scale is off by far more."""
_ENGINES = {"torch": "transformers", "jax": "levanter"}


@dataclass(frozen=True)
class Setting:
    framework: str
    scratch: Path
    store: str | None
    expected: str | None


def require(holds: object, why: str) -> None:
    if not holds:
        raise PinfoldError(why)


def require_platform(setting: Setting, found: str) -> None:
    wanted = setting.expected or found
    why = f"This machine should have a {wanted.upper()}, and {setting.framework} finds a "
    require(found == wanted, f"{why}{found.upper()}. Check the driver, and that build of it.")


def require_product(device: object, found: Any, on_the_host: Any) -> None:
    error = _error(found, on_the_host)
    require(error < ROUNDING["bfloat16"], f"A matrix product on {device} is off by {error:.2g}.")


def _error(actual: Any, expected: Any) -> float:
    return float((((actual - expected) ** 2).sum() / (expected**2).sum()) ** 0.5)


def compared(kernel: str, ours: Iterable[Any], plain: Iterable[Any], precision: str) -> Figures:
    """Check a kernel against its plain version, and return the errors.

    Each side holds the output and then the gradients, in float32.
    """
    errors = [_error(*pair) for pair in zip(ours, plain, strict=True)]
    listed = ", ".join(f"{error:.2g}" for error in errors)
    why = f"{kernel}'s output and gradients are off the plain ones by {listed}."
    require(all(error < ROUNDING[precision] for error in errors), why)
    return {f"{kernel}_output_error": errors[0], f"{kernel}_gradient_error": max(errors[1:])}


def median_seconds(work: Callable[[], object], times: int = 7) -> float:
    """Return the median time of `work`, which must wait for its device, after two warm-up calls."""
    ends = []
    for _ in range(times + 2):
        work()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(ends[1:]))


def bus_gb_per_second(size: int, devices: int, seconds: float) -> float:
    """Return the bus bandwidth of an all-reduce, as NCCL's own tests count it."""
    return size * 2 * (devices - 1) / devices / seconds / 1e9


def _answer(check: str, order: Figures) -> Figures:
    if (framework := order["framework"]) and not importlib.util.find_spec(framework):
        return {"state": "skipped", "why": f"It needs {framework}."}
    try:
        function = pkgutil.resolve_name(f"pinfold.doctor.{check}")
        order["scratch"] = Path(order["scratch"])
        figures = function(Setting(**order))
        return {"state": "skipped" if "why" in figures else "passed", **figures}
    except Exception as error:
        traceback.print_exc()
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and "." not in missing:
            # A check applies where its engine is installed, whatever else is missing there.
            has_engine = not framework or importlib.util.find_spec(_ENGINES[framework])
            return {"state": "not run" if has_engine else "skipped", "why": f"It needs {missing}."}
        is_ours = isinstance(error, PinfoldError)
        return {"state": "failed", "why": str(error) if is_ours else describe_error(error)}


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    # A check's workers share the devices with it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    Path(sys.argv[3]).write_text(json.dumps(_answer(sys.argv[1], json.loads(sys.argv[2]))))
    sys.stderr.flush()
    os._exit(0)
