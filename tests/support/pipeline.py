"""An experiment whose graph a test writes, over a few small functions."""

import textwrap

import pytest

from support.launching import Experiment, is_alive, wait_for
from support.notes import NOTE

STAGES = (
    """\
import json
import os
import time
from pathlib import Path


def upper(out: Path, text: Path, times: int = 1):
    (out / "text.txt").write_text(text.read_text().upper() * times)
    return {"letters": len(text.read_text()) * times}


def count(out: Path, text: Path, hold: str = ""):
    print("counting")
    (out / "half.txt").write_text("written before the rest")
    if hold:
        note(f"{hold}-{os.getpid()}.held")
        while Path(hold).exists():
            time.sleep(0.02)
    (out / "count.txt").write_text(str(len(text.read_text().split())))
    return {"words": len(text.read_text().split())}


def split(out: Path, raw: Path, share: float):
    lines = raw.read_text().splitlines(keepends=True)
    cut = round(share * len(lines))
    (out / "validation.jsonl").write_text("".join(lines[:cut]))
    (out / "train.jsonl").write_text("".join(lines[cut:]))
    return {"rows": len(lines)}


def measure(out: Path, model: Path):
    (out / "files.json").write_text(json.dumps(sorted(os.listdir(model))))
    return {"layers": json.loads((model / "config.json").read_text())["num_hidden_layers"]}


def broken(out: Path):
    (out / "half.txt").touch()
    return {"ratio": 1 / 0}


def forgetful(out: Path):
    Path("words.txt").read_text()

"""
    + NOTE
)
_LAUNCH = """\
import json
from pathlib import Path

import pinfold as pf

tiny = pf.Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))


def made(name, function, inputs=None, **options):
    return pf.Artifact(name=name, function=f"stages:{{function}}", inputs=inputs, options=options)


def runs(scale: str, hold: str = "", times: int = 1):
{body}


if __name__ == "__main__":
    pf.launch(runs)
"""
TWO_STAGES = """
    loud = made("loud", "upper", {"text": "words.txt"}, times=times)
    return [made("counted", "count", {"text": loud / "text.txt"}, hold=hold)]
"""
MIXED = """
    corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=0.2)
    sides = {f"data.{side}": corpus / f"{side}.jsonl" for side in ("train", "validation")}
    run = tiny.override(sides | {"train.steps": 3})
    words = made("words", "count", {"text": "words.txt"}, hold=hold)
    held = corpus / "validation.jsonl"
    scores = pf.Evaluate(name="scores", model=run, texts={"held": held})
    written = pf.Sample(name="written", model=run, source=held, max_tokens=2)
    return [made("size", "measure", {"model": run}), words, scores, written]
"""


def pipeline(folder, body=TWO_STAGES, framework="numpy"):
    experiment = Experiment.create(folder, framework=framework)
    (folder / "stages.py").write_text(STAGES)
    (folder / "words.txt").write_text("one two three\n")
    rewrite(experiment, body)
    return experiment


def rewrite(experiment, body):
    indented = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    (experiment.folder / "launch.py").write_text(experiment.opening + _LAUNCH.format(body=indented))


def nodes(outcome):
    return {one["name"]: one for one in [*outcome.json["artifacts"], *outcome.runs]}


def states(outcome):
    return {name: one["state"] for name, one in nodes(outcome).items()}


def held(gate):
    """The processes of the functions that wait for this file to go."""
    return [int(file.stem.rpartition("-")[2]) for file in gate.parent.glob(f"{gate.name}-*.held")]


def see_mixed_graph_through(experiment, options, env=None):
    """Detached, with one function stopped on the way and launched again."""
    (gate := experiment.folder.parent / "gate").touch()

    def launcher(*verb):
        return experiment(*verb, *options, "--hold", gate, env=env)

    pid = launcher("--detach").json["launcher"]["pid"]
    wait_for(lambda: held(gate), pause=0.1)
    assert states(launcher("stop", "--only", "words")) == {"words": "stopped"}
    gate.unlink()
    wait_for(lambda: not is_alive(pid), pause=0.2)
    assert "counting" in launcher("logs", "--only", "words").json["artifacts"][0]["log"]
    found = nodes(launcher())
    assert {one["state"] for one in found.values()} == {"done"}
    assert (found["size"]["final"], found["words"]["final"]) == ({"layers": 2}, {"words": 3})
    loss = found["scores"]["final"]["eval/texts/held/loss"]
    assert loss == pytest.approx(found["tiny"]["final"]["eval/loss"], rel=1e-4)
    assert found["written"]["final"]["rows"] == 5
    assert {one["job"]["submission"] for name, one in found.items() if name != "words"} == {1}
    return found


MANY = """
    louds = [made(f"loud{n}", "upper", {"text": "words.txt"}, times=n) for n in (1, 2)]
    counts = [made(f"count{n}", "count", {"text": "words.txt"}, hold=hold * n) for n in (0, 1)]
    return [*louds, made("bad", "broken"), *counts]
"""


def see_array_through(experiment, options, env=None):
    """Five functions as one array, of which one fails and one is stopped. Returns their job."""
    (gate := experiment.folder.parent / "gate").touch()

    def launcher(*verb, code=0):
        return experiment(*verb, *options, "--hold", gate, env=env, code=code)

    launcher("--detach", code=None)
    wait_for(lambda: held(gate), pause=0.1)
    expected = dict.fromkeys(["loud1", "loud2", "count0"], "done") | {"bad": "failed"}
    wait_for(lambda: states(launcher("status")) == expected | {"count1": "running"}, pause=0.5)
    assert states(launcher("stop", "--only", "count1")) == {"count1": "stopped"}
    found = nodes(launcher("status"))
    assert "ZeroDivisionError" in found["bad"]["message"]
    assert [found[name]["final"]["letters"] for name in ("loud1", "loud2")] == [14, 28]
    assert len({node["job"]["id"] for node in found.values()}) == 1
    gate.unlink()
    assert states(launcher(code=1)) == expected | {"count1": "done"}
    return found["loud1"]["job"]
