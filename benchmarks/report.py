"""`status` and `report` on large stores, whose runs are copies of exp108's smoke run."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import EXPERIMENT, Measure, seconds, take_turns, with_empty_cache
from pinfold.project.reproduce.contracts import launch
from pinfold.store.checksums import take_checksums
from pinfold.store.documents import FORMAT, sealed
from pinfold.store.location import Location


def copies(original: Path, store: Path, count: int, steps: int) -> str:
    record = json.loads((original / "record.json").read_bytes())
    rows = (
        record["final"] | {"step": step, "train/loss": 1 + step**-0.5}
        for step in range(1, steps + 1)
    )
    store.mkdir()
    (store / "curve").write_text("".join(json.dumps(row) + "\n" for row in rows))
    record["final"]["step"] = steps
    record["curve"] |= take_checksums(Location.parse(store))["curve"]
    for number in range(count):
        record |= {"id": f"{number:016x}", "name": f"copy{number}"}
        record["spec"]["optimizer"]["lr"] = 1e-4 * (1 + number)
        (store / record["id"]).mkdir()
        (store / record["id"] / "record.json").write_text(
            json.dumps({"format": FORMAT} | sealed(record))
        )
        (store / record["id"] / "metrics.jsonl").hardlink_to(store / "curve")
    return str(store)


def stores(scratch: Path) -> Iterator[Measure]:
    with_empty_cache(scratch)
    (run,) = launch(EXPERIMENT, "--scale=smoke", "--only=*1e-3", f"--store={scratch}/runs")
    original = Path(run["path"])
    few, many = (copies(original, scratch / str(count), count, 200) for count in (100, 1000))
    status = ["launch.py", "status", "--scale", "smoke", "--store"]
    report = ["pinfold", "report", "--output", str(scratch / "report.html")]
    for verb, command in {"status": status, "report": report}.items():
        ours, theirs = take_turns(
            3, *(functools.partial(seconds, *command, s) for s in (many, few))
        )
        yield Measure(f"{verb} on 1,000 runs, against 100", ours, theirs, "s", 11)
    long = copies(original, scratch / "long", 100, 100_000)
    first, again = seconds(*report, long), seconds(*report, long)
    size = (scratch / "report.html").stat().st_size / 1e6
    print(f"report on 100 runs of 100,000 steps: {first:.1f} s, then {again:.1f} s; {size:.1f} MB")
