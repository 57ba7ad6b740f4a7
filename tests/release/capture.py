"""Saves a release's behaviour: `python tests/release/capture.py CHECKOUT`, with tests/ importable.

CHECKOUT is a clone at the release, in which exp108 and exp46 have their environments. Stored
records hold paths and host names, so put it in /example, on a host that is named `example`.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

from support import ROOT, pipeline, releases, scoring, tiny
from support.chat import dpo_run
from support.launching import LAUNCH, Experiment, call
from support.repos import git

LADDER = """\
import json
from pathlib import Path

import pinfold as pf


def runs(scale: str) -> list[pf.Run]:
    base = pf.Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))
    sizes = [pf.Size(label=f"w{n}", width=n, layers=2, heads=4, mlp_width=40) for n in (16, 32)]
    fixed = {"batch_tokens": lambda _: 128, "learning_rate": lambda _: 0.01}
    rule = pf.wsds_rule(1 / 64, first_multiple=1 / 64, **fixed)
    return pf.ladder(base, sizes, rule, lambda run, size: {"schedule.warmup_tokens": 256})


pf.launch(runs)
"""
GRAPH = """
    corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=0.2)
    kept = pf.Map(name="kept", function="rows:long_enough", source=corpus / "train.jsonl")
    base = tiny.override({"data.train": kept, "data.validation": corpus / "validation.jsonl"})
    winner = pf.best(pf.sweep(base, {"optimizer.lr": [1e-3, 1e-2]}), name="winner")
    scores = pf.Evaluate(
        name="scores",
        model=winner,
        texts={"news": "news.jsonl"},
        tasks={"quiz": "quiz.jsonl"},
        answers={"own": pf.Answers(source="next.jsonl", max_tokens=3, function="judge:follows")},
    )
    return [scores, made("size", "measure", {"model": winner})]
"""
ROWS = """\
def long_enough(rows):
    return (row for row in rows if len(row["text"].split()) >= 5)
"""


def make_graph(checkout, folder):
    experiment = make_experiment(checkout, folder)
    (folder / "stages.py").write_text(pipeline.STAGES)
    (folder / "rows.py").write_text(ROWS)
    scoring.write_sets(folder)
    pipeline.rewrite(experiment, GRAPH)
    return experiment


def make_experiment(checkout, folder):
    original = checkout / "experiments" / ("exp46" if folder.name == "torch" else "exp108")
    tiny.write_data(folder)
    run, modules = tiny.tiny_run(), []
    if folder.name == "torch":
        run, modules = tiny.torch_run(), ["recipe.py", "decoder.py", "linear.py", "nvfp4.py"]
    if folder.name == "dpo":
        run = dpo_run(folder)
    if folder.name == "ladder":
        unset = ["train.eval_every", "checkpoints.every", "schedule.floor"]
        run = run.override(dict.fromkeys(unset))
    for name in ("pyproject.toml", "requirements.lock", *modules):
        shutil.copy(original / name, folder)
    (folder / "run.json").write_text(json.dumps(run.to_dict()).replace(f"{folder}/", ""))
    (folder / "launch.py").write_text(LADDER if folder.name == "ladder" else LAUNCH)
    return Experiment(folder, str(original / ".venv/bin/python"))


def pack(lab, file):
    def anonymous(member):
        kept = "__pycache__" not in member.name
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False) if kept else None

    with tarfile.open(file, "w:gz") as archive:
        archive.add(lab, ".", filter=anonymous)


def main(checkout):
    target = ROOT / "tests/release" / git(checkout, "rev-parse", "--short=7", "HEAD")
    target.mkdir()
    paths = ["experiments", "shared/data", "shared/clusters", ":!*.png", ":!*/laptop.json"]
    git(checkout, "archive", "-o", target / "experiments.tar.gz", "HEAD", *paths)

    lab = checkout.parent / "lab"
    made = {kind: make_experiment(checkout, lab / kind) for kind in releases.KINDS}
    options = {"stopped": ["--stop-at", 5], "ladder": ["--only", "*w16"]}
    shapes = {f"{k} run": releases.shape(made[k](*options.get(k, [])).json) for k in made}
    made["ladder"]("--only", "*w16", "--suffix", "idea", "--set", "optimizer.lr=1e-3")
    shapes["graph run"] = releases.shape(make_graph(checkout, lab / "graph")().json)
    pack(lab, target / "lab.tar.gz")

    for command in releases.LAUNCHER_COMMANDS:
        folder, words = releases.arguments_of(command, lab, by_path=False)
        shapes[command] = releases.shape(made[folder.name](*words).json)
    tool = Path(made["finished"].python).with_name("pinfold")
    for command in releases.TOOL_COMMANDS:
        folder, words = releases.arguments_of(command, lab, by_path=True)
        shapes[command] = releases.shape(call([tool, *words, "--json"], folder).expect(0).json)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in shapes.items())
    (target / "shapes.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
