"""Graphs of functions, through `launch.py`."""

import hashlib
import os
import re
import shutil
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from pinfold.store.outputs import output_faults
from pinfold.store.runs import NodeFolder
from support import flip
from support.launching import call, finish, is_alive, record, wait_for, workers_in
from support.pipeline import TWO_STAGES, held, nodes, pipeline, rewrite, states

ASKED_OF_SLURM = r"#SBATCH --((?:nodes|cpus|mem|gres|partition|exclusive)\S*)"


@pytest.fixture
def experiment(tmp_path):
    return pipeline(tmp_path / "an é [x] 100%")


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").touch()
    yield tmp_path / "gate"
    (tmp_path / "gate").unlink(missing_ok=True)


def pinfold(experiment, *arguments, code=0):
    command = [Path(sys.executable).with_name("pinfold"), *arguments, "--json"]
    return call(command, experiment.folder).expect(code)


def attempts(node):
    return len(record(Path(node["path"]).parent)["attempts"])


def test_one_launch_builds_all_that_is_needed_and_a_second_nothing(experiment):
    planned = nodes(experiment("plan"))
    assert [(one["action"], one["needs"], one["provisional"]) for one in planned.values()] == [
        ("build", [], False),
        ("build, if its inputs come out new", ["loud"], True),
    ]
    assert not (experiment.folder / "runs").exists()
    loud, counted = nodes(outcome := experiment()).values()
    assert outcome.runs == [] and loud["id"] == planned["loud"]["id"]
    assert (loud["final"], counted["final"]) == ({"letters": 14}, {"words": 3})
    text = Path(loud["path"], "text.txt").read_bytes()
    assert text == b"ONE TWO THREE\n"
    files = record(Path(loud["path"]).parent)["files"]
    assert files["text.txt"]["sha256"] == hashlib.sha256(text).hexdigest()
    needs = record(Path(counted["path"]).parent)["needs"]
    assert needs == {"inputs.text": {"id": loud["id"], "kind": "artifact", "part": "out/text.txt"}}
    assert "Already finished: loud, counted." in experiment().err
    assert attempts(loud) == attempts(counted) == 1
    assert experiment("logs", "--only", "counted").json["artifacts"][0]["log"] == "counting\n"


def test_a_change_reaches_only_as_far_as_the_bytes_change(experiment):
    first = nodes(experiment())
    (experiment.folder / "words.txt").write_text("One Two Three\n")
    assert states(experiment("status")) == {"loud": "planned", "counted": "planned"}
    assert "the input text changed" in experiment.text("plan").out
    same_bytes = nodes(experiment())
    assert same_bytes["loud"]["id"] != first["loud"]["id"]
    assert same_bytes["counted"]["id"] == first["counted"]["id"] and attempts(first["counted"]) == 1
    assert "options.times: none -> 2" in experiment.text("plan", "--times", 2).out
    assert nodes(experiment("--times", 2))["counted"]["final"] == {"words": 6}
    assert len(experiment("status").json["other_artifacts"]) == 3


def test_code_counts_without_its_comments_and_layout(experiment):
    def loud():
        return nodes(experiment("plan"))["loud"]

    first, stages = nodes(experiment("--only", "loud"))["loud"], experiment.folder / "stages.py"
    text = stages.read_text()
    edited = '"""Stages."""\n# A note.\n' + text.replace("times: int = 1", "times:int=1,\n")
    stages.write_bytes(b"\xef\xbb\xbf" + edited.replace("\n", "\r\n").encode())
    (experiment.folder / "plots.py").write_text("import seaborn\n")
    assert (loud()["id"], loud()["action"]) == (first["id"], "keep it")
    stages.write_text(text.replace(".upper()", ".lower()"))
    assert "the experiment's code changed (stages.py)" in loud()["why"][0]


def test_a_failure_stops_only_what_needs_it_and_shows_the_users_traceback(experiment):
    rewrite(
        experiment,
        """
        after = made("after", "count", {"text": made("bad", "broken") / "half.txt"})
        return [after, made("forgot", "forgetful"), made("fine", "upper", {"text": "words.txt"})]
        """,
    )
    outcome = experiment(code=1)
    found = nodes(outcome)
    expected = {"bad": "failed", "after": "planned", "forgot": "failed", "fine": "done"}
    assert states(outcome) == expected
    assert "stages.py, line" in found["bad"]["message"]
    assert found["after"]["message"] == "It needs bad, which has failed."
    assert "There is no words.txt" in found["forgot"]["message"]
    assert not any(name.startswith("out") for name in os.listdir(Path(found["bad"]["path"]).parent))
    log = call(experiment.command("logs", "--only", "bad"), experiment.folder).out
    assert 'File "stages.py"' in log and "1 / 0" in log and "pinfold/" not in log


def test_ready_nodes_run_side_by_side_within_the_limit(experiment, gate):
    rewrite(
        experiment,
        """
        inputs = {"a": "words.txt", "b": "train.jsonl"}
        return [made(n, "count", {"text": path}, hold=hold) for n, path in inputs.items()]
        """,
    )
    launcher = experiment.start("--hold", gate, "--max-runs", 2)
    wait_for(lambda: len(held(gate)) == 2)
    assert set(states(experiment("stop", "--hold", gate)).values()) == {"stopped"}
    finish(launcher, code=1)
    assert not any(map(is_alive, held(gate)))
    launcher = experiment.start("--hold", gate, "--max-runs", 1)
    wait_for(lambda: len(held(gate)) == 3)
    assert states(experiment("status", "--hold", gate)) == {"a": "running", "b": "stopped"}
    gate.unlink()
    finish(launcher)


@pytest.mark.parametrize("victim", ["launcher", "worker", "function"])
def test_after_a_kill_no_half_is_left_and_the_same_command_goes_on(experiment, gate, victim):
    launcher = experiment.start("--hold", gate)
    (function,) = wait_for(lambda: held(gate))
    (worker,) = workers_in(experiment.folder)
    pids = {"launcher": launcher.pid, "worker": worker, "function": function}
    os.kill(pids[victim], signal.SIGKILL)
    finish(launcher, code=None)
    wait_for(lambda: not (is_alive(function) or is_alive(worker)), seconds=20)
    counted = nodes(experiment("status", "--hold", gate))["counted"]
    assert counted["state"] in ("stopped", "failed") and not Path(counted["path"]).exists()
    gate.unlink()
    found = nodes(experiment("--hold", gate))
    assert (attempts(found["loud"]), attempts(found["counted"])) == (1, 2)
    assert sorted(os.listdir(counted["path"])) == ["count.txt", "half.txt"]
    assert not list(Path(counted["path"]).parent.glob("*partial*"))


def test_a_detached_graph_keeps_its_code_and_can_be_stopped_where_it_waits(experiment, gate):
    rewrite(
        experiment,
        """
        counted = made("counted", "count", {"text": "words.txt"}, hold=hold)
        text = {"text": counted / "count.txt"}
        return [made("loud", "upper", text), made("louder", "upper", text, times=2)]
        """,
    )
    pid = experiment("--hold", gate, "--detach").json["launcher"]["pid"]
    assert f"in process {pid}" in nodes(experiment("status", "--hold", gate))["loud"]["message"]
    assert "louder was waiting" in experiment("stop", "--hold", gate, "--only", "louder").err
    stages = experiment.folder / "stages.py"
    text = stages.read_text()
    stages.write_text("raise SystemExit")
    gate.unlink()
    wait_for(lambda: not is_alive(pid))
    stages.write_text(text)
    expected = {"counted": "done", "loud": "done", "louder": "planned"}
    assert states(experiment("status", "--hold", gate)) == expected


def test_damage_is_named_and_mended(experiment):
    loud, counted = nodes(experiment()).values()
    assert pinfold(experiment, "verify", "runs").json["faults"] == []
    Path(loud["path"], "text.txt").write_text("ONE TWO THREF\n")
    (fault,) = pinfold(experiment, "verify", "runs", code=1).json["faults"]
    assert fault["path"] == f"{loud['path']}/text.txt"
    assert states(experiment("status")) == {"loud": "failed", "counted": "planned"}
    assert "It is made again." in experiment().err
    assert (attempts(loud), attempts(counted)) == (2, 1)
    assert pinfold(experiment, "verify", "runs").json["faults"] == []


def test_verify_finds_damage_that_the_file_system_does_not_show(experiment, monkeypatch):
    output = Path(nodes(experiment())["loud"]["path"])
    folder = NodeFolder.open(str(output.parent))
    listing = folder.output.listing()
    flip(output / "text.txt")
    monkeypatch.setattr(type(folder.output), "listing", lambda _: listing)
    assert output_faults(folder, folder.record()) == []
    (fault,) = output_faults(folder, folder.record(), thorough=True)
    assert fault.path == f"{output}/text.txt"


def test_a_store_can_move_and_another_experiment_can_read_it(experiment, tmp_path):
    loud = nodes(experiment())["loud"]
    store = shutil.move(experiment.folder / "runs", tmp_path / "moved")
    assert set(states(experiment("status", "--store", store)).values()) == {"done"}
    body = f'return made("again", "upper", {{"text": "node://{loud["id"]}/text.txt"}}, times=3)'
    other = pipeline(tmp_path / "other", body)
    assert f"The node {loud['id']} is not there" in other("plan", code=2).err
    again = nodes(other("--store", store))["again"]
    assert again["final"] == {"letters": 42}
    assert record(Path(again["path"]).parent)["needs"]["inputs.text"]["id"] == loud["id"]
    freed = pinfold(experiment, "gc", "--store", store, "--days", 0).json["items"]
    assert [item for item in freed if item["kind"] != "cache"] == []


def test_the_best_function_is_chosen_by_what_it_returned(experiment):
    rewrite(
        experiment,
        """
        all_ = [made(f"x{n}", "upper", {"text": "words.txt"}, times=n) for n in (2, 3, 1)]
        longest = pf.best(all_, "letters", highest=True, name="longest")
        return made("counted", "count", {"text": longest / "text.txt"})
        """,
    )
    found = nodes(experiment())
    assert (found["longest"]["winner"], found["counted"]["final"]) == ("x3", {"words": 9})
    assert found["longest"]["path"] == found["x3"]["path"]


def test_a_part_that_was_not_made_is_named(experiment):
    rewrite(experiment, TWO_STAGES.replace('"text.txt"', '"test.txt"'))
    counted = nodes(experiment(code=1))["counted"]
    assert counted["state"] == "failed" and "Did you mean 'text.txt'" in counted["message"]
    assert "test.txt in loud" in experiment("plan", code=2).err


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            """[made("a", "upper", {"text": "node://b"}), made("b", "upper", {"text": "node://a"})]""",
            "cycle: a needs b needs a",
        ),
        ("""made("a", "upper", {"text": "node://c"})""", "'c', which is no node"),
        ("""made("a", "upper", {"text": "nothing.txt"})""", "The input text of a: There is no"),
        ("""made("a", "upper", {"text": "."})""", "holds the store"),
        ("""made("a", "upper")""", "needs text"),
        ("""made("a", "uper")""", "no function 'uper'. Did you mean 'upper'"),
        ("""made("a", "upper", {"text": "words.txt"}, time=2)""", "no parameter 'time'"),
        ("""made("a", "upper", {"text": "words.txt"}, times="x")""", "times of a must be"),
        ("""made("a", "upper", text="words.txt")""", "Move it to inputs"),
        ("""made("a", "count", {"text": made("b", "broken")}, hold=1)""", "hold of a must be"),
        ("""made("a", "count", {"text": made("a", "broken")})""", "Two different nodes"),
        ("""made("a", "count", {"text": made("b", "broken") / "../x"})""", "leads out of b"),
        ("""pf.Artifact(name="a", function="launch:runs")""", "cannot be in launch.py"),
        ("""made("a", "count", {"text": made("b", "broken") / "*.txt"})""", "is a pattern"),
        ("""pf.best([tiny], "eval/los", highest=False)""", "Did you mean 'eval/loss'"),
        ("""pf.best([tiny], "accuracy_drop")""", "Pass highest="),
        ("""tiny.override({"train.init": made("b", "broken")})""", "takes a whole run"),
        (
            """tiny.override({"name": "b", "train.init": tiny, "model.layers": 3})""",
            "tiny is another shape",
        ),
        (
            """pf.best([tiny, tiny.override({"name": "b", "data.validation": "train.jsonl"})])""",
            "cannot compare tiny with b",
        ),
    ],
)
def test_plan_names_what_is_wrong(experiment, body, message):
    rewrite(experiment, f"return {body}")
    assert message in experiment("plan", code=2).err


def test_a_missing_input_is_refused_before_anything_is_built(experiment):
    absent = """made("a", "upper", {"text": pf.missing("Ask for it.")})"""
    rewrite(experiment, f'return [made("b", "upper", {{"text": "words.txt"}}), {absent}]')
    assert "It lacks inputs.text. Ask for it." in experiment(code=2).err
    assert not (experiment.folder / "runs").exists()


def test_a_function_holds_no_gpu_unless_it_asks(experiment):
    rewrite(
        experiment,
        """
        asking = pf.Resources(accelerator="H100:1", cpus=4, memory_gib=64)
        loud = made("loud", "upper", {"text": "words.txt"})
        return [loud, made("big", "count", {"text": loud}).replace(resources=asking), tiny]
        """,
    )
    cluster = experiment.profile(
        'backend = "slurm"\naccelerator = "H100:8"\nnodes = 4\ncpus = 96\nmemory_gib = 900\n'
        '[slurm]\npartition = "gpus"\ncpu_partition = "cpus"\noptions = ["--exclusive"]'
    )
    asked = {
        name: " ".join(re.findall(ASKED_OF_SLURM, one["submission"]["files"]["batch.sh"]))
        for name, one in nodes(experiment("plan", *cluster, "--show")).items()
    }
    assert asked == {
        "loud": "nodes=1 cpus-per-task=2 mem=8192M partition=cpus",
        "big": "nodes=1 cpus-per-task=4 mem=65536M gres=gpu:1 partition=gpus",
        "tiny": "nodes=4 cpus-per-task=96 mem=921600M gres=gpu:8 partition=gpus exclusive",
    }


def own_function(experiment, source, *nodes_):
    """`nodes_` are the further arguments of each artifact, as text."""
    (experiment.folder / "own.py").write_text(textwrap.dedent(source))
    made = (f'pf.Artifact(name="n{n}", function="own:f", {one})' for n, one in enumerate(nodes_))
    rewrite(experiment, f"return [{', '.join(made)}]")


def test_the_files_of_a_large_input_cannot_be_moved(experiment, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "small").write_text("kept")
    with (raw / "large").open("wb") as file:
        file.truncate(2**28)
    source = """
        import shutil

        def f(out, raw):
            shutil.move(raw / "small", out)
            (raw / "large").unlink()
        """
    own_function(experiment, source, f"inputs={{'raw': '{raw}'}}")
    assert "Inputs are read-only" in nodes(experiment(code=1))["n0"]["message"]
    assert sorted(os.listdir(raw)) == ["large", "small"]


def test_the_order_of_a_dict_counts_and_a_rebound_default_is_passed(experiment):
    source = """
        import functools
        import numpy as np

        def f(out, rules, n=1):
            return {"first": np.array(next(iter(rules.values()))), "n": n, "ok": np.True_}

        f = functools.partial(f, n=5)
        """
    options = ("{'rules': {'a': 1, 'b': 2}, 'n': 1}", "{'rules': {'b': 2, 'a': 1}, 'n': 1}")
    own_function(experiment, source, *(f"options={one}" for one in options))
    finals = [one["final"] for one in nodes(experiment()).values()]
    assert finals == [{"first": 1, "n": 1, "ok": 1}, {"first": 2, "n": 1, "ok": 1}]


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("open('result.txt', 'w').close()", 1, "wrote result.txt into its working folder"),
        ("(out / 'index').write_text(str(out))", 1, "index holds the path"),
        ("return {'a': 'text'}", 1, "returned 'text' as a"),
        ("open(out / 'a/b', 'w')", 1, "No such file or directory"),
    ],
)
def test_a_function_that_misuses_its_folder_is_told(experiment, line, code, message):
    own_function(experiment, f"def f(out):\n    {line}", "")
    assert message in nodes(experiment(code=code))["n0"]["message"]


def test_a_file_that_was_put_into_an_output_is_never_deleted(experiment):
    out = Path(nodes(experiment("--only", "loud"))["loud"]["path"])
    (out / "__pycache__").mkdir()
    (out / "__pycache__/a.pyc").touch()
    assert nodes(experiment("status"))["loud"]["state"] == "done"
    (out / "notes.txt").touch()
    assert "Move it away" in experiment(code=2).err and (out / "notes.txt").exists()


def test_a_waiting_node_takes_its_own_file_as_it_is_when_it_starts(experiment, gate):
    source = "def f(out, text, after):\n    return {'size': text.stat().st_size}"
    after = "made('slow', 'count', {'text': 'train.jsonl'}, hold=hold)"
    own_function(experiment, source, f"inputs={{'text': 'words.txt', 'after': {after}}}")
    launcher = experiment.start("--hold", gate)
    wait_for(lambda: held(gate))
    (experiment.folder / "words.txt").write_text("new")
    gate.unlink()
    assert nodes(finish(launcher))["n0"]["final"] == {"size": 3}
