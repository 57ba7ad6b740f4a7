"""An experiment whose functions score their options, so that a search over them takes no time."""

from support.guarding import with_module
from support.launching import record
from support.notes import NOTE
from support.pipeline import rewrite

MODULE = (
    """\
import math
import os
import random
import time
from pathlib import Path


def bowl(out, rate: float, width: float = 4, size: int = 2, kind: str = "a", seed: int = 0,
         noise: float = 0, shift: float = 0, fails_at: float = 0, hold: str = ""):
    if rate == fails_at:
        raise ValueError("a broken point")
    if hold and rate > 0.003:
        note(f"{hold}-{os.getpid()}.held")
        while Path(hold).exists():
            time.sleep(0.02)
    (out / "rate.txt").write_text(f"{rate} {width}")
    draw = random.Random(f"{seed} {rate} {width} {shift}").gauss(0, noise)
    loss = math.log2(rate / 0.008) ** 2 + (width - 6) ** 2 / 4 + {"a": 1, "b": 0, "c": 2}[kind]
    loss = math.nan if rate > 0.05 else loss + draw + shift + size / 100
    return {"loss": loss, "accuracy": -loss}


def given(out, value: float | None, seed: int = 0):
    return {"loss": value}

"""
    + NOTE
)
RATES = 'import pinfold as pf\nrates = {"options.rate": pf.Geometric(start=1e-3, factor=2)}\n'


def surface(folder, body):
    """Write an experiment whose launcher returns what `body` does.

    That code can use `bowl(**options)`, an artifact that scores its options, and `rates`, an axis
    that starts too low.
    """
    experiment = with_module(folder, MODULE, "pass")
    experiment.opening += RATES + (
        "def bowl(name='base', **options):\n"
        "    return own('bowl', name, options={'rate': 1e-3, **options})\n"
    )
    rewrite(experiment, body)
    return experiment


def attempts_in(store):
    """Return how often each stored node has been worked on, by id."""
    files = store.glob("**/record.json")
    return {file.parent.name: len(record(file.parent)["attempts"]) for file in files}
