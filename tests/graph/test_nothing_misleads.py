"""What must not be taken, mixed, stored or printed as it is."""

import json
import re
import shutil
from pathlib import Path

import pytest

import pinfold as pf
from pinfold.spec import python_source
from pinfold.store.location import Location
from pinfold.store.runs import NodeFolder
from support import chat, tiny
from support.guarding import with_module
from support.launching import Experiment, curve, sets
from support.pipeline import nodes, pipeline, rewrite
from support.repos import pinfold, replace_in
from support.scoring import questions, with_sets

SCHEDULE = """\
def share(step, steps, halved: bool = True, scale=1):
    return 0.5 if halved else 1.0
"""
PRETEND_BUMP = """\
import pinfold.project.ids.imports as imports

closure = imports._harness_closure
imports._harness_closure = lambda first: {**(c := closure(first)), "modules": c["modules"] | {"x": ""}}
"""  # noqa: E501


def test_reuse_crosses_only_the_harness_and_the_packages(tmp_path):
    body = "return [tiny.replace(schedule=pf.Schedule(function='mine:share'))]"
    experiment = with_module(tmp_path, SCHEDULE, body)
    first = experiment().run
    experiment.opening += PRETEND_BUMP
    rewrite(experiment, body)
    assert experiment("--reuse").run["id"] == first["id"]

    other = experiment("--reuse", "--set", "schedule.options.halved=false").run
    assert other["reused_for"] is None and curve(other["path"])[-1]["train/lr"] == 0.01
    replace_in(tmp_path / "mine.py", "0.5", "0.25")
    assert "--reuse" not in experiment.text("plan").out
    assert curve(experiment("--reuse").run["path"])[-1]["train/lr"] == 0.0025


def test_reuse_takes_no_run_whose_stored_code_is_missing(tmp_path):
    body = "return [tiny.replace(schedule=pf.Schedule(function='mine:share'))]"
    experiment = with_module(tmp_path, SCHEDULE, body)
    first = experiment().run
    (tmp_path / "runs/objects").rename(tmp_path / "objects")
    experiment.opening += PRETEND_BUMP
    rewrite(experiment, body)
    assert f"was {first['id']} and is now" in experiment.text("plan").out
    assert "Copy a run with its store's objects/" in experiment("--reuse", code=1).err


def test_the_placement_of_a_run_with_dropout_is_in_its_id(tmp_path):
    experiment = Experiment.create(tmp_path, chat.dpo_run(tmp_path))
    two_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}

    def ids(*changes):
        placements = [([], {}), (["--microbatch", 4], {}), (["--microbatch", 2], {})]
        placements.append((["--microbatch", 2], two_devices))
        return [experiment("plan", *changes, *one, env=env).run["id"] for one, env in placements]

    assert len(set(ids())) == 1
    usual, whole, halved, spread = ids(*sets({"dpo.lora.dropout": 0.1}))
    assert usual == whole and len({whole, halved, spread}) == 3


@pytest.mark.engine
@pytest.mark.parametrize(
    ("architecture", "config", "is_in_the_id"),
    [
        ("gpt2", {}, True),
        ("gpt2", dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0), False),
        ("mixtral", {}, True),
    ],
)
def test_so_is_that_of_a_family_with_dropout_or_experts(
    tmp_path, architecture, config, is_in_the_id
):
    sizes = {"layers": 2, "width": 16, "mlp_width": 32, "heads": 2, "vocab_size": 32}
    model = pf.Transformer(architecture=architecture, config=config or None, **sizes)
    experiment = Experiment.create(
        tmp_path, tiny.tiny_run().replace(model=model, engine="torch"), "transformers"
    )
    placements = [[], ["--microbatch", 2], ["--compile", "on"]]
    ids = {experiment("plan", *one).run["id"] for one in placements}
    assert len(ids) == (3 if is_in_the_id else 1)


@pytest.mark.engine
def test_a_task_that_denies_its_noise_is_found_out(tmp_path):
    experiment = Experiment.create(tmp_path, framework="torch")
    noisy = sets({"torch.options.rule": "static_6", "model.mlp_width": 48})
    ids = {experiment("plan", *noisy, "--microbatch", rows).run["id"] for rows in (1, 2)}
    assert len(ids) == 2
    replace_in(tmp_path / "recipe.py", "return self.rule is not None", "return False")
    assert "draws random numbers" in experiment(*noisy, code=1).run["message"]


@pytest.mark.parametrize(
    ("use", "counts"),
    [
        ("helper()", False),
        ("library.tool(helper)", True),
        ("library.tools([other.helper])", True),
        ("from other import helper as aid; library.tool(aid)", True),
        ("import other; library.scan(other)", True),
        ("getattr(x, '__name__'), helper.__doc__", True),
    ],
)
def test_a_functions_docstring_counts_once_code_can_reach_it(use, counts):
    def fingerprints(text):
        helper = f'def helper():\n    """{text}"""\n'
        return python_source.fingerprints({"mine.py": use.encode(), "other.py": helper.encode()})

    assert (fingerprints("One.") != fingerprints("Two.")) == counts


def test_a_report_shows_no_score_of_a_superseded_evaluation(tmp_path):
    body = """
        samples = {"stories": pf.Samples(prompts=["w1"], max_tokens=times)}
        return [pf.Evaluate(name="a", model=tiny, tasks={"quiz": "quiz.jsonl"}, samples=samples)]
    """
    experiment = with_sets(tmp_path, body)
    experiment("--times", 2)
    chat.write_rows(tmp_path / "quiz.jsonl", questions(5))
    accuracy = "eval/tasks/quiz/accuracy"

    def reported(outcome):
        (row,) = outcome.json["table"]
        page = (tmp_path / "report.html").read_text()
        return {
            name: value for name, value in row.items() if "accuracy" in name
        }, "accuracy [2]" in page

    assert reported(experiment("report")) == ({}, False)
    current = nodes(experiment())["a"]["final"][accuracy]
    for outcome in (experiment("report"), pinfold(tmp_path, "report", "runs")):
        assert reported(outcome) == ({accuracy: current}, False)
    assert list(pf.load_runs(tmp_path / "runs")["eval/tasks/quiz/count"]) == [5]
    said = experiment.text().out
    assert "cover only the choice of rows, and not how training varies" in said


def test_after_an_edit_is_undone_the_graphs_own_scores_count_and_all_are_shown(tmp_path):
    body = """
        held = {"held": "train.jsonl" if hold else "validation.jsonl"}
        news = pf.Evaluate(name="b", model=tiny, texts={"held": "news.jsonl"})
        return [pf.Evaluate(name="a", model=tiny, texts=held), *([news] if times == 2 else [])]
    """
    experiment, metric = with_sets(tmp_path, body), "eval/texts/held/loss"
    current = nodes(experiment())["a"]["final"][metric]
    experiment("--hold", "edited")
    assert experiment("status", "--metric", metric).json["ranking"][0][metric]["mean"] == current
    both = [one["final"][metric] for one in experiment("--times", 2).json["artifacts"]]
    experiment("report", "--times", 2)
    assert all(f"{loss:.4f}" in (tmp_path / "report.html").read_text() for loss in both)


SHOUTING = """\
def shout(out, folder):
    for file in folder.iterdir():
        print(file.name, file.read_text())
        raise ValueError(file.name)
"""


def test_escape_codes_in_a_file_or_a_name_are_printed_as_text(tmp_path):
    codes = "\x1b[2J\x9b0m\u202e"
    experiment = with_module(tmp_path, SHOUTING, "return [own('shout', inputs={'folder': 'raw'})]")
    (tmp_path / "raw").mkdir()
    (tmp_path / f"raw/{codes}.jsonl").write_text(json.dumps({codes: 1}) + f"\n{codes}")
    outcomes = [experiment.text(code=1), experiment.text("logs"), experiment.text("status")]
    rewrite(experiment, "return [tiny.override({'data.train': 'raw'})]")
    for said in (one.out + one.err for one in [*outcomes, experiment.text(code=2)]):
        assert r"\x1b[2J" in said and not re.search("[\x1b\x9b\u202e]", said)


KEY = "hf_" + "a1" * 17


@pytest.mark.parametrize(
    ("file", "node", "variables"),
    [
        ("raw/.env", "made('a', 'count', {'text': 'raw'})", {}),
        ("train.jsonl", "tiny", {"HUB_TOKEN": KEY}),
        ("train.jsonl", "tiny", {"DATABASE": f"postgres://me:{KEY}@localhost/data"}),
        ("unread.txt", "made('a', 'count', {'text': 'words.txt'}, hold=hold)", {}),
    ],
)
def test_a_secret_reaches_no_store(tmp_path, file, node, variables):
    experiment = pipeline(tmp_path, f"return [{node}]")
    (tmp_path / "raw").mkdir()
    (tmp_path / file).write_text(json.dumps({"text": "w1 w2", "key": KEY}))
    said = experiment("--hold", KEY if "hold" in node else "", code=2, env=variables).err
    stored = [path for path in tmp_path.glob("runs/**/*") if path.is_file()]
    assert KEY not in said and not any(KEY.encode() in path.read_bytes() for path in stored)


def test_a_store_that_was_copied_from_a_bucket_reads_the_same(tmp_path, s3):
    experiment = Experiment.create(tmp_path / "exp")
    whole = experiment().run
    hooks = (
        "import pinfold.store.append_log as log\n\nlog.AppendLog.complete = log.AppendLog.publish\n"
    )
    (tmp_path / "sitecustomize.py").write_text(hooks)
    # As if its worker had been killed before it joined the parts.
    run = experiment("--store", s3, "--stop-at", 7, env={"PYTHONPATH": str(tmp_path)}).run
    with Location.parse(s3).fetched() as fetched:
        copy = shutil.copytree(fetched, tmp_path / "copy")
    assert not Path(copy, run["id"], "metrics.jsonl").exists()
    for verb in ("metrics", "logs"):
        there, here = (experiment.text(verb, "--store", store).out for store in (s3, copy))
        assert there == here and len(here.splitlines()) > 1
    pinfold(tmp_path, "verify", copy)
    assert NodeFolder.open(f"{copy}/{run['id']}").status().step == 7
    assert curve(experiment("--store", copy).run["path"]) == curve(whole["path"])
