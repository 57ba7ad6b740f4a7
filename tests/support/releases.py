"""What a release did, kept in `tests/release/COMMIT/` so that every later harness is held to it.

- `experiments.tar.gz`: its experiments, with their smoke curves, and the data that they read.
- `lab.tar.gz`: a small experiment of each kind, with the store that the release wrote for it.
- `shapes.json`: the keys and types of what each command below printed with `--json`.
"""

import tarfile

from support import ROOT

RELEASES = sorted(file.parent.name for file in ROOT.glob("tests/release/*/shapes.json"))
KINDS = ("finished", "stopped", "dpo", "ladder", "torch")
WITH_A_GRAPH = [release for release in RELEASES if release != "87d10e0"]
"""Their labs also have `graph`: functions, a map, a sweep, its winner and an evaluation."""
# Each runs in the named folder of the lab, beside the stores. `@` is the path of its one run.
LAUNCHER_COMMANDS = [
    *(f"{kind} {verb} --only @" for kind in KINDS for verb in ("status", "metrics")),
    *(f"{kind} plan" for kind in KINDS),
    "finished plan --show",
    "finished status",
    "finished logs --only @",
    "finished stop --only @",
    "finished report --only @",
]
TOOL_COMMANDS = [
    "finished diff @ ../dpo/@",
    "finished gc --store runs",
    "finished report runs",
    "finished stage train.jsonl staged",
    "finished list",
    "ladder compare tiny tiny-idea",
]


def unpack(release, name, destination):
    with tarfile.open(ROOT / "tests/release" / release / f"{name}.tar.gz") as archive:
        archive.extractall(destination, filter="data")
    return destination


def arguments_of(command, lab, by_path):
    """The folder that a command runs in, and its arguments."""
    kind, *words = command.split()

    def filled(word):
        folder = lab / kind / word.removesuffix("@")
        if not word.endswith("@"):
            return word
        first = min(folder.glob("runs/*/record.json")).parent
        return str(first) if by_path else first.name

    return lab / kind, list(map(filled, words))


def shape(value, path=""):
    """The type at each path of a JSON value. The items of a list share one path."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("[]", item) for item in value)
        inner = [shape(item, f"{path}.{key}") for key, item in items]
        return {path: type(value).__name__} | {k: v for one in inner for k, v in one.items()}
    return {path: "number" if type(value) in (int, float) else type(value).__name__}


def lost(then, value):
    """The paths that a program could read then, and cannot now. A null may have gained a value."""
    now = shape(value)
    return [p for p, kind in then.items() if p not in now or kind not in (now[p], "NoneType")]
