"""Every speed target, as a ratio in one run. Exits 1 if one is missed.

Leave the machine idle. It takes about 100 minutes on two cores, half of it for `dpo` and `sft`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    chats,
    checking,
    dpo,
    duplicates,
    guarding,
    inference,
    launching,
    long_runs,
    report,
    sft,
    streaming,
    tokenizing,
)
from benchmarks.timing import uv_run
from pinfold.project.bytecode import keep_bytecode
from pinfold.worker.environment import keep_libraries_at_home

BENCHMARKS = {
    "waiting": launching.waiting,
    "step": launching.step,
    "sweep": launching.sweep,
    "resume": launching.resume,
    "saving": long_runs.saving,
    "metrics": long_runs.metrics,
    "stores": report.stores,
    "prose": tokenizing.prose,
    "contacts": tokenizing.contacts,
    "chats": chats.prepare,
    "duplicates": duplicates.remove,
    "files": streaming.files,
    "streaming": streaming.workers,
    "checking": checking.cost,
    "guard": guarding.cost,
    "choices": inference.choices,
    "samples": inference.samples,
    "dpo": dpo.sweep,
    "sft": sft.sweep,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="uv run -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS), help="default: all")
    names = parser.parse_args().names or list(BENCHMARKS)
    keep_libraries_at_home()
    # Both sides start with their packages installed, and their bytecode made.
    keep_bytecode()
    uv_run("python", "-c", "import levanter.main.train_lm, pinfold.engines.levanter.engine")
    missed = False
    for name in names:
        with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            for one in BENCHMARKS[name](Path(scratch, name)):
                ratio = one.ours / one.theirs
                missed |= ratio > one.target
                verdict = "missed" if ratio > one.target else "met"
                sides = f"{one.ours:.3g} / {one.theirs:.3g} {one.unit}"
                print(
                    f"{one.name}: {sides} = {ratio:.3f}, at most {one.target:.3g}: {verdict}",
                    flush=True,
                )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
