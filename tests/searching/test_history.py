"""The ledger of launches, and `pinfold history`."""

import sys

import pytest

import pinfold as pf
from support.launching import call, finish, is_alive, wait_for
from support.pipeline import pipeline, rewrite
from support.repos import git
from support.surfaces import surface

BODY = 'return [tiny.override({"optimizer.lr": 1e-2, "train.steps": 3})]'


def history(folder, *options, code=0, env=None):
    return call([f"{sys.prefix}/bin/pinfold", "history", *options], folder, env).expect(code)


def test_it_lists_notes_changes_results_and_costs_and_restores_the_code(tmp_path):
    experiment = pipeline(tmp_path, BODY)
    launch, settings = (tmp_path / name for name in ("launch.py", "run.json"))
    original = launch.read_text(), settings.read_text()
    loss = experiment("--note", "baseline").run["final"]["eval/loss"]
    rewrite(experiment, BODY.replace("1e-2", "2e-2"))
    settings.write_text(original[1] + "\n")
    experiment("--note=a higher rate \x1b[2J", "--scale", "smoke")
    experiment("--scale", "smoke")
    experiment("plan")

    first, second, third = history(tmp_path, "--json").json["launches"]
    assert (first["note"], first["state"], first["changes"]) == ("baseline", "done", None)
    assert first["result"] == f"1 done. tiny has eval/loss {loss:.4f}."
    assert second["changes"]["files"] == ["launch.py", "run.json"]
    assert second["changes"]["nodes"] == ["optimizer.lr: 0.01 -> 0.02"]
    assert second["options"] == ["--scale", "smoke"]
    assert [launch["cost"]["jobs"] for launch in (first, second, third)] == [1, 1, 0]
    text = history(tmp_path).out
    assert "changed  nothing" in text and "a higher rate" in text and "\x1b" not in text
    assert '"optimizer.lr": 2e-2' in history(tmp_path, "--diff", second["id"][:6]).out

    launch.write_text(edited := launch.read_text() + "# Never launched.\n")
    pf.Workspace.gc([str(tmp_path / "runs")], days=0, delete=True)
    history(tmp_path, "--restore", "baseline", "--to", "copy")
    assert (tmp_path / "copy/launch.py").read_text() == original[0] != launch.read_text()
    restored = history(tmp_path, "--restore", "baseline", "--json").json
    assert (launch.read_text(), settings.read_text()) == original
    assert "Already finished: tiny" in experiment().err
    history(tmp_path, "--restore", restored["saved_as"])
    assert launch.read_text() == edited
    assert "names no launch" in history(tmp_path, "--restore", "nothing", code=2).err
    assert (
        "new or empty folder" in history(tmp_path, "--restore", "baseline", "--to", ".", code=2).err
    )


def test_launchers_side_by_side_lose_no_entry_and_share_out_the_cost(tmp_path):
    experiment = pipeline(tmp_path)
    for launcher in [experiment.start("--note", f"n{n}") for n in range(4)]:
        finish(launcher)
    launches = pf.Workspace.history(str(tmp_path)).launches
    assert sorted(launch["note"] for launch in launches) == ["n0", "n1", "n2", "n3"]
    assert sum(launch["cost"]["jobs"] for launch in launches) == 2

    (tmp_path / f"runs/launches/{launches[0]['id']}.json").write_text("{")
    listed = history(tmp_path, "--json")
    assert len(listed.json["launches"]) == 3 and "a launch is left out" in listed.err


def test_a_failure_stays_in_the_history_after_it_is_mended(tmp_path):
    experiment = pipeline(tmp_path, 'return [made("it", "broken")]')
    experiment(code=1)
    rewrite(experiment, 'return [made("it", "upper", {"text": "words.txt"})]')
    experiment("prepare")
    results = [
        (one["state"], one["result"]) for one in pf.Workspace.history(str(tmp_path)).launches
    ]
    assert results == [("failed", "1 failed."), ("done", "1 done. it has letters 14.")]


def test_no_secret_reaches_the_ledger(tmp_path):
    experiment, secret = pipeline(tmp_path), "q8Zr41xw77Lm02Kp"
    env = {"MY_TOKEN": secret}
    assert (
        "The note holds the value of MY_TOKEN" in experiment("--note", secret, env=env, code=2).err
    )
    assert "The limit is 10,000" in experiment("--note", "a" * 10_001, code=2).err
    assert not (tmp_path / "runs").exists()
    rewrite(
        experiment,
        'str(["login.json", "login.yaml"])\nreturn [made("it", "upper", {"text": "words.txt"})]',
    )
    (tmp_path / "login.json").write_text(f'"{secret}"')
    (tmp_path / "login.yaml").write_text("password: private")
    (tmp_path / "unnamed.json").write_text('"private"')
    url = "postgres://me:" + "hunter2hunter2@host/db"
    warned = experiment("--hold", f"{secret} {url}", "--note", f"with {url}", env=env).err
    assert "keeps no copy of login.json, login.yaml" in warned
    stored = b"".join(f.read_bytes() for f in tmp_path.glob("runs/launches/**/*") if f.is_file())
    assert b"$MY_TOKEN" in stored
    assert not any(text in stored for text in (secret.encode(), b"hunter2", b"private"))


def test_a_file_that_cannot_be_saved_is_not_replaced(tmp_path):
    experiment, secret = pipeline(tmp_path), "q8Zr41xw77Lm02Kp"
    experiment("--note", "first")
    (tmp_path / "stages.py").write_text(edited := f"# {secret}\n")
    refused = history(tmp_path, "--restore", "first", code=2, env={"MY_TOKEN": secret}).err
    assert "stages.py holds a secret" in refused and (tmp_path / "stages.py").read_text() == edited


@pytest.mark.parametrize(
    "options", [["--to", "x"], ["--diff", "a", "--restore", "a"], ["--diff", ""]]
)
def test_options_that_do_not_fit_are_refused(tmp_path, options):
    pipeline(tmp_path)
    assert history(tmp_path, *options, code=2).err.startswith("error: ")


def test_a_detached_failure_is_listed_with_its_cause_and_without_its_secret(tmp_path):
    loop = 'pf.Loop(name="loop", function="loops:go", nodes={"base": bowl()}, max_nodes=2)'
    experiment, secret = surface(tmp_path, f"return {loop}"), "q8Zr41xw77Lm02Kp"
    (tmp_path / "loops.py").write_text(
        "import os\ndef go(base):\n    yield base\n    raise ValueError(os.environ['MY_TOKEN'])\n"
    )
    launcher = experiment("--detach", env={"MY_TOKEN": secret}).json["launcher"]["pid"]
    wait_for(lambda: not is_alive(launcher))
    [launch] = pf.Workspace.history(str(tmp_path)).launches
    assert launch["state"] == "failed"
    assert launch["result"].endswith("loop failed at loops.py:4. ValueError: $MY_TOKEN")


def test_ignored_and_outside_files_are_not_copied(tmp_path):
    body = (
        'str(["local.json", "linked/far.json"])\nreturn made("it", "upper", {"text": "words.txt"})'
    )
    experiment = pipeline(folder := tmp_path / "exp", body)
    git(folder, "init")
    (folder / ".gitignore").write_text("local.json\n")
    (folder / "linked").symlink_to(tmp_path)
    for file in (folder / "local.json", tmp_path / "far.json"):
        file.write_text("{}")
    experiment("--note", "first")
    restored = pf.Workspace.history(str(folder), restore="first", to=str(tmp_path / "copy"))
    assert [name for name in restored.written if name.endswith(".json")] == ["run.json"]
    assert "No copy was kept of local.json" in restored.text
