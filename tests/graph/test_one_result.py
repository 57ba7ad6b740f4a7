"""One id has one result, however the store came to hold it."""

import random
import signal
import time
from pathlib import Path

import pytest

from support.guarding import with_module
from support.launching import curve, finish, record
from support.maps import write_file
from support.pipeline import nodes, rewrite

FUNCTIONS = """\
import hashlib, json, os, random

DRAWS = random.Random(0)

def mix(out, salt: int, **inputs):
    words = {f"{salt}-{n}" for n in range(8)}
    for name, folder in inputs.items():
        for top, _, files in os.walk(folder):
            for file in files:
                words.add(hashlib.sha256(open(f"{top}/{file}", "rb").read()).hexdigest())
                DRAWS.random()
    for number in random.sample(range(3), 3):
        rows = [{"text": word, "draw": DRAWS.random()} for word in words]
        (out / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\\n" for row in rows))
    return {"loss": DRAWS.random()}

def draw(rows, salt: int):
    for row in rows:
        yield {"text": "".join(set(row["text"])), "draw": salt + DRAWS.random() + random.random()}

def jitter(row, rng):
    row.weights *= random.random()
"""


def random_graph(draws):
    """The lines of a `launch.py` that define each node, by name."""
    lines, folders = {}, ["'raw'"]
    for number in range(6):
        name, source = f"n{number}", draws.choice(folders)
        given = {
            f"from{n}": one for n, one in enumerate(draws.sample(folders, min(2, len(folders))))
        }
        inputs = ", ".join(f"{key}={value}" for key, value in given.items())
        kind = "run" if number == 3 else draws.choice(["mix", "draw"])
        options = f"options={{'salt': {draws.randrange(100)}}}"
        lines[name] = {
            "mix": f"own('mix', '{name}', inputs=dict({inputs}), {options})",
            "draw": f"pf.Map(name='{name}', function='mine:draw', source={source}, {options})",
            "run": f"tiny.override({{'name': '{name}', 'data.transform': 'mine:jitter'}})",
        }[kind]
        folders += [name] if kind != "run" else []
    lines["last"] = f"own('mix', 'last', inputs=dict(a=n3, b={folders[-1]}), options={{'salt': 0}})"
    return lines


def contents(outcome):
    """By id, all that each node has made."""
    found = {}
    for node in nodes(outcome).values():
        path = Path(node["path"])
        if node["kind"] == "run":
            found[node["id"]] = [record(path)["weights_sha256"], curve(path)]
        else:
            found[node["id"]] = [node["final"], {f.name: f.read_text() for f in path.iterdir()}]
    return found


@pytest.mark.parametrize("seed", range(2))
def test_random_graphs_built_in_any_order_with_stops_end_with_equal_stores(tmp_path, seed):
    draws = random.Random(seed)
    lines = random_graph(draws)
    experiment = with_module(tmp_path / "exp", FUNCTIONS, "return []")
    (experiment.folder / "raw").mkdir()

    def define(order):
        definitions = "".join(f"{name} = {line}\n" for name, line in lines.items())
        rewrite(experiment, f"{definitions}return [{', '.join(order)}]")

    def at_random():
        sizes = ["--max-runs", draws.randint(1, 3), "--map-workers", draws.randint(1, 3)]
        return ["--store", tmp_path / "disturbed", *sizes]

    # The corpus grows meanwhile, so that some of a map's shards are cached and others are not.
    for number, file in enumerate(draws.sample(range(3), 3)):
        write_file(experiment.folder, file)
        define(draws.sample(list(lines), len(lines)))
        if number == 0:
            only = [word for name in ("n3", draws.choice(list(lines))) for word in ("--only", name)]
            experiment(*at_random(), *only, "--stop-at", draws.randint(1, 11), code=None)
        else:
            launcher = experiment.start(*at_random())
            time.sleep(draws.uniform(0.8, 2.5))
            launcher.send_signal(draws.choice([signal.SIGINT, signal.SIGKILL]))
            launcher.communicate()
    disturbed = finish(experiment.start(*at_random()))
    define(lines)
    calm = experiment("--store", tmp_path / "calm", "--map-workers", 1)
    assert contents(disturbed) == contents(calm) and len(contents(calm)) >= 6
