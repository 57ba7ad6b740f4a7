"""Every speed target, as a ratio in one run. Exits 1 if one is missed.

Leave the machine idle. It takes about 115 minutes on two cores, most of it beside TRL.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import (
    chats,
    checking,
    dpo,
    duplicates,
    guarding,
    inference,
    lab,
    large_models,
    launching,
    long_runs,
    report,
    rl,
    searching,
    sft,
    small_jobs,
    streaming,
    tokenizing,
)
from benchmarks.timing import Measure, Samples, uv_run
from pinfold.project.bytecode import keep_bytecode
from pinfold.worker.environment import keep_libraries_at_home

BENCHMARKS = {
    "waiting": launching.waiting,
    "functions": small_jobs.functions,
    "runs": small_jobs.runs,
    "search": searching.runs_needed,
    "replay": searching.replay,
    "step": launching.step,
    "sweep": launching.sweep,
    "resume": launching.resume,
    "saving": long_runs.saving,
    "metrics": long_runs.metrics,
    "stores": report.stores,
    "lab": lab.whole,
    "prose": tokenizing.prose,
    "chats": chats.prepare,
    "duplicates": duplicates.remove,
    "files": streaming.files,
    "streaming": streaming.workers,
    "checking": checking.cost,
    "guard": guarding.cost,
    "loading": large_models.loading,
    "fsdp": large_models.step,
    "estimates": large_models.real_estimates,
    "full-size": large_models.faked_estimates,
    "choices": inference.choices,
    "samples": inference.samples,
    "many-samples": inference.many_samples,
    "log-probs": inference.log_probs,
    "sample-memory": inference.sample_memory,
    "dpo": dpo.sweep,
    "sft": sft.sweep,
    "rl": rl.step,
}


def _report(rounds: Sequence[Measure]) -> bool:
    """Print one measure's medians, with the least and the most. Return whether it is met."""
    ours = [value for measure in rounds for value in _as_samples(measure.ours)]
    theirs = [value for measure in rounds for value in _as_samples(measure.theirs)]
    name, _, _, unit, target = rounds[0]
    ratio = statistics.median(ours) / statistics.median(theirs)
    verdict = "met" if ratio <= target else "missed"
    sides = f"{_with_spread(ours)} / {_with_spread(theirs)} {unit}"
    judged = f", at most {target:.3g}: {verdict}" if math.isfinite(target) else ""
    print(f"{name}: {sides} = {ratio:.3g}{judged}", flush=True)
    return ratio <= target


def _as_samples(value: float | Samples) -> Samples:
    return value if isinstance(value, list) else [value]


def _with_spread(samples: Samples) -> str:
    spread = f" ({min(samples):.3g} to {max(samples):.3g})" if len(samples) > 1 else ""
    return f"{statistics.median(samples):.3g}{spread}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="uv run -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS), help="default: all")
    text = (
        "repeat each benchmark this often, on both sides. The quick ones have rounds of their own"
    )
    parser.add_argument("--rounds", type=int, default=1, help=text)
    options = parser.parse_args()
    keep_libraries_at_home()
    # Both sides start with their packages installed, and their bytecode made.
    keep_bytecode()
    uv_run("python", "-c", "import levanter.main.train_lm, pinfold.engines.levanter.engine")
    missed = False
    for name in options.names or BENCHMARKS:
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
                rounds.append(list(BENCHMARKS[name](Path(scratch, name))))
        for measures in zip(*rounds, strict=True):
            missed |= not _report(measures)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
