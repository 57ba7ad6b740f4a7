"""An experiment with a folder of files, and functions to map over them."""

import json
from pathlib import Path

import psutil

from support import tiny
from support.launching import finish, wait_for
from support.notes import NOTE
from support.pipeline import nodes, pipeline

FUNCTIONS = (
    """\
import os
import random
import time
from pathlib import Path


def long_enough(rows, least: int, calls: str = ""):
    rows = list(rows)
    if calls:
        note(calls, rows[0]["id"])
        gate = Path(calls).with_name("gate")
        if rows[0]["id"] == "5-0" and gate.exists():
            note(f"{gate}-{os.getpid()}.held")
            while gate.exists():
                time.sleep(0.02)
    return (row for row in rows if len(row["text"].split()) >= least)


def drawn(rows, words: Path):
    import numpy

    for number, row in enumerate(rows):
        for word in words.read_text().split():
            yield row | {"number": number, "draw": random.random() + numpy.random.random()}


def broken(rows, how: str):
    if how == "swallows":
        try:
            yield from rows
        except Exception:
            return
    for row in rows:
        if row["id"] == "3-2":
            yield row["body"] if how == "raises" else {"text": "a", "set": {"a": {1}}}[how]

"""
    + NOTE
)
KEPT = """
    options = {"least": 8, "calls": hold}
    kept = pf.Map(name="kept", function="rows:long_enough", source="raw", options=options)
"""
TRAINED = (
    KEPT
    + """
    base = tiny.override({"data.train": kept, "train.epochs": 0.1})
    return pf.sweep(base, {"optimizer.lr": [1e-2, 2e-2]})
"""
)


def write_file(folder, number):
    texts = tiny.sentences(6, seed=100 + number)
    rows = [{"id": f"{number}-{at}", "text": text} for at, text in enumerate(texts)]
    (folder / f"raw/{number:03}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))


def mapping(folder, body=KEPT + "    return kept", files=8):
    experiment = pipeline(folder, body)
    (folder / "rows.py").write_text(FUNCTIONS)
    (folder / "raw").mkdir()
    for number in range(files):
        write_file(folder, number)
    return experiment


def with_no_launcher_tokenizing(experiment):
    """As if its corpus were large."""
    launch = experiment.folder / "launch.py"
    opening = "import pinfold.nodes.train.plan.tokenizing as t\n\nt.LAUNCHERS_MOST_BYTES = 0\n"
    launch.write_text(opening + launch.read_text())
    return experiment


def held_process(folder):
    (file,) = wait_for(lambda: list(folder.glob("gate-*.held")), pause=0.05)
    file.unlink()
    return psutil.Process(int(file.stem.removeprefix("gate-")))


def survive_a_killed_task(folder, options, env=None):
    """A map, tokenizing and a sweep on a scheduler. They make what this machine makes."""
    experiment, calls = (
        with_no_launcher_tokenizing(mapping(folder / "exp", TRAINED)),
        folder / "calls",
    )
    (folder / "gate").touch()
    launcher = experiment.start(*options, "--hold", calls, "--map-workers", 2, env=env)
    task = next(p for p in held_process(folder).parents() if "pinfold.worker" in p.cmdline())
    task.kill()
    held_process(folder)
    (folder / "gate").unlink()
    outcome = finish(launcher)
    made = sorted(Path(calls).read_text().split())
    assert sorted(set(made)) == [f"{number}-0" for number in range(8)] and made.count("5-0") == 2
    assert made.count("1-0") == 1, "the killed task had finished that one"
    found, local = nodes(outcome), nodes(experiment("--hold", calls, "--store", folder / "local"))
    (tokens,) = found.keys() - local.keys()
    for name, one in local.items():
        assert (found[name]["id"], found[name].get("weights_sha256")) == (
            one["id"],
            one.get("weights_sha256"),
        )
    assert outcome.err.index(f"{tokens}  done") < outcome.err.index("tiny-lr1e-2 is job")
    return found | {"tokens": found[tokens]}
