"""`status` and `report` on 1,000 runs against 100, and `report` on 100 runs of 100,000 steps.

The runs are copies of exp108's smoke run. Run: uv run benchmarks/report.py
"""

import json
import os
import tempfile
import time
from pathlib import Path

from pinfold.pins.contracts import launch
from pinfold.pins.tools import uv_or_fail

EXPERIMENT = Path(__file__).parents[1] / "experiments/exp108"


def copies(original: Path, store: Path, count: int, steps: int) -> str:
    record = json.loads((original / "record.json").read_bytes())
    rows = (
        record["final"] | {"step": step, "train/loss": 1 + step**-0.5}
        for step in range(1, steps + 1)
    )
    store.mkdir()
    (store / "curve").write_text("".join(json.dumps(row) + "\n" for row in rows))
    record["final"]["step"] = steps
    for number in range(count):
        record |= {"id": f"{number:016x}", "name": f"copy{number}"}
        record["spec"]["optimizer"]["lr"] = 1e-4 * (1 + number)
        (store / record["id"]).mkdir()
        (store / record["id"] / "record.json").write_text(json.dumps(record))
        (store / record["id"] / "metrics.jsonl").hardlink_to(store / "curve")
    return str(store)


def seconds(*command: str) -> float:
    started = time.perf_counter()
    uv_or_fail(EXPERIMENT, "run the command", "run", *command)
    return time.perf_counter() - started


def main() -> None:
    original = Path(launch(EXPERIMENT, "--scale", "smoke")[0]["path"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["PINFOLD_CACHE"] = str(scratch / "cache")
        stores = [copies(original, scratch / str(count), count, 200) for count in (100, 1000)]
        status = ["launch.py", "status", "--scale", "smoke", "--store"]
        report = ["pinfold", "report", "--output", str(scratch / "report.html")]
        for verb, command in {"status": status, "report": report}.items():
            few, many = (min(seconds(*command, store) for _ in range(2)) for store in stores)
            print(f"{verb}: {few:.2f} s on 100 runs, {many:.2f} s on 1,000: {many / few:.1f} times")
        long = copies(original, scratch / "long", 100, 100_000)
        first, again = seconds(*report, long), seconds(*report, long)
        size = (scratch / "report.html").stat().st_size / 1e6
        print(f"100 runs of 100,000 steps: {first:.1f} s, then {again:.1f} s; {size:.1f} MB")


if __name__ == "__main__":
    main()
