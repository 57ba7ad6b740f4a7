import json
import shutil
import sys
from pathlib import Path

import pytest

from pinfold.store.claims import Claim
from pinfold.store.runs import Store
from support import tiny
from support.launching import Experiment, call, kept_steps, record, sets
from support.repos import replace_in


@pytest.mark.parametrize("framework", ["levanter"])  # The one real run of the default tier.
def test_a_finished_run_meets_the_contract(finished):
    run = finished.outcome.run
    path, stored = Path(run["path"]), record(run["path"])
    assert (run["name"], run["state"], run["steps"]) == ("tiny-lr1e-2", "done", 12)
    assert (run["tokens"], run["parameters"]) == (12 * 4 * 32, 8048)
    assert stored["format"] == 1 and stored["spec"]["optimizer"]["lr"] == 1e-2
    assert set(stored["inputs"]) == {"train", "validation", "tokenizer", "lock", "harness"}
    assert stored["harness"]["dirty"] and len(stored["weights_sha256"]) == 64
    (attempt,) = stored["attempts"]
    assert (attempt["attention"], attempt["hardware"]["platform"]) == ("jax_flash", "cpu")

    rows = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert [row["step"] for row in rows if "eval/loss" in row] == [4, 8, 12]
    assert stored["final"] == rows[-1] and rows[-1]["eval/loss"] < rows[3]["eval/loss"]
    flops = rows[-1]["throughput/tokens_per_second"] * tiny.tiny_run().model.flops_per_token(32)
    mfu = flops / attempt["hardware"]["peak_flops"]
    assert rows[-1]["throughput/mfu"] == pytest.approx(mfu, abs=1e-6, rel=1e-3)

    assert kept_steps(path) == [9, 12]
    assert [log.name for log in (path / "logs").iterdir()] == ["attempt-1-rank-0.log"]
    assert sorted(file.name for file in (path / "hf").iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert "tiny-lr1e-2  training" in finished.outcome.err


def test_a_finished_run_is_skipped_and_says_what_it_did_not_use(finished):
    again = finished.text("--microbatch", 2)
    assert "Already finished" in again.err and "--suffix" in again.err
    assert f"runs/{finished.outcome.run['id']}/hf" in again.out
    assert len(record(finished.outcome.run["path"])["attempts"]) == 1


def test_logs_and_status(finished):
    assert "Starting after step 0" in finished.text("logs", "--follow").out
    assert "no 2" in finished("logs", "--attempt", 2, code=2).err
    status = finished("status", "--deep").json
    assert status["runs"][0]["state"] == "planned"
    assert status["other_runs"] == [finished.outcome.run]


def test_quick_verbs_import_no_framework_and_write_nothing(experiment):
    for arguments in (["--help"], ["plan"], ["status"]):
        command = [sys.executable, "-X", "importtime", "launch.py", *arguments]
        imports = call(command, experiment.folder).expect(0).err
        names = {line.split("|")[-1].strip() for line in imports.splitlines()}
        assert "pinfold" in names and not names & {
            "jax",
            "levanter",
            "numpy",
            "transformers",
            "torch",
        }
    assert not (experiment.folder / "runs").exists()


def test_selection_by_name_glob_and_id(experiment):
    def names(*only):
        flags = [part for pattern in only for part in ("--only", pattern)]
        return [run["name"] for run in experiment("plan", "--rates", "1e-2,1e-3,2e-3", *flags).runs]

    assert names("*e-3") == ["tiny-lr1e-3", "tiny-lr2e-3"]
    assert names(experiment("plan").run["id"], "tiny-lr2e-3") == ["tiny-lr1e-2", "tiny-lr2e-3"]


def test_an_override_that_makes_two_runs_one_trains_it_once(finished):
    outcome = finished("--rates", "1e-3,2e-3", "--set", "optimizer.lr=1e-2")
    assert [run["path"] for run in outcome.runs] == [finished.outcome.run["path"]] * 2
    assert "has the same settings as" in outcome.err


def test_epochs_follow_the_datas_real_size_and_paths_start_where_they_are_typed(
    experiment, tmp_path
):
    tiny.write_jsonl(tmp_path / "mine.jsonl", ["w1 " * 20] * 30)
    options = sets({"train.epochs": 2, "data.train": "mine.jsonl"})
    for batch, steps in ((4, 16), (2, 30)):
        command = experiment.command(
            "plan", "--json", *options, "--set", f"train.batch_size={batch}"
        )
        assert call(command, tmp_path).expect(0).run["steps"] == steps


def test_a_profile_gives_the_default_store(experiment, tmp_path):
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfbackend = "local"\r\nstore = "kept"\r\n')
    assert experiment.path("--cluster", tmp_path / "mine.toml").parent == tmp_path / "kept"
    (tmp_path / "mine.toml").write_text('stoer = "kept"')
    assert "Did you mean 'store'?" in experiment("--cluster", tmp_path / "mine.toml", code=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plna"], "Did you mean 'plan'?"),
        (["--scale", "huge"], "smoke, laptop, full"),
        (["--sotre", "x"], "Did you mean '--store'?"),
        (["--store"], "expected one argument"),
        (["--only", "x*"], "Choose from: tiny-lr1e-2"),
        (["--cluster", "mars"], "Choose from: local"),
        (["--rates", "fast"], "--rates must be a number"),
        (["--rates", "1e-2,0.01"], "2 runs are named"),
        (["--verify"], "goes with `export`"),
        (["--set", "model.layres=3"], "Did you mean 'model.layers'?"),
        (["--set", "data.train=missing.jsonl"], "There is no data at"),
        (["--set", "data.train=validation.jsonl"], "also in the training data"),
        (["--set", "data.tokenizer=."], "There is no tokenizer.json"),
        (["--attention", "nvte"], "nvte needs a GPU"),
        (["--set", "execution.profiler.start=12"], "after the run's 12 steps"),
        (["--trackers", "wandb"], "WANDB_MODE=disabled"),
        (["--set", "model.mlp_width=16000000", "--set", "model.width=4096"], "No microbatch"),
        (sets({"train.batch_size": 2**24, "execution.microbatch": 2**24}), "fits. Pass --force"),
        (["--store", "train.jsonl/runs"], "Cannot write to the store"),
        (["--from-step", "3"], "There is no checkpoint"),
        (["export"], "an id from `status`"),
        (["--set", "optimizer.lr=1e-3,3e-3"], "pf.sweep"),
        (["logs"], "no logs yet"),
    ],
)
def test_bad_input_exits_2_before_any_work(experiment, arguments, message):
    outcome = experiment(*arguments, code=2)
    assert message in outcome.err and message in outcome.json["error"]
    assert not (experiment.folder / "runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"format": 1}', "is damaged"), ('{"format": 2}', "a newer pinfold")],
)
def test_an_unreadable_record_is_named_and_left_alone(finished, tmp_path, content, message):
    shutil.copytree(finished.folder / "runs", tmp_path / "runs")
    file = tmp_path / "runs" / finished.outcome.run["id"] / "record.json"
    file.write_text(content)
    assert message in finished("status", "--store", tmp_path / "runs").run["message"]
    assert str(file) in finished("--store", tmp_path / "runs", code=1).err
    assert file.read_text() == content


def test_an_id_reaches_a_run_whatever_has_changed_since(finished):
    run_id = finished.outcome.run["id"]
    assert finished("status", "--deep", "--only", run_id).run == finished.outcome.run
    assert finished("plan", "--suffix", "none", "--only", "*-none").run["id"] != run_id


def test_a_deleted_export_is_made_again_and_a_closed_pipe_harms_nothing(finished, tmp_path):
    shutil.copytree(finished.folder / "runs", tmp_path / "runs")
    export = tmp_path / "runs" / finished.outcome.run["id"] / "hf"
    shutil.rmtree(export)
    launcher = finished.start("--store", tmp_path / "runs")
    launcher.stdout.close()
    launcher.stderr.close()
    assert launcher.wait() == 0
    assert (export / "model.safetensors").exists()


def test_a_stop_counts_only_if_it_comes_after_the_launch(experiment):
    run_id = experiment("stop").run["id"]
    request = experiment.folder / "runs/stop-requests" / run_id
    asked = json.loads(request.read_text())
    request.write_text(json.dumps(asked | {"at": asked["at"] + 3600}))
    assert experiment(code=1).run["state"] == "planned"


def test_a_new_id_is_explained_and_declared_data_is_read_again(finished, tmp_path):
    copy = Experiment(shutil.copytree(finished.folder, tmp_path / finished.folder.name))
    texts = tiny.sentences(9, seed=1, shortest=12)
    url = f"file://{copy.folder}/validation.jsonl"
    declared = sets(
        {"data.validation": url, "data.validation.tokens": len(" ".join(texts).split())}
    )
    assert "Already finished" in copy(*declared).err
    tiny.write_jsonl(copy.folder / "validation.jsonl", texts[::-1])
    (copy.folder / "runs/objects").rename(tmp_path / "objects")
    (copy.folder / "runs/objects").touch()  # So that the launch ends before it trains.
    said = copy(*declared, "--set", "train.seed=1", code=1).err
    assert f"was {finished.outcome.run['id']} and is now" in said
    assert "train.seed: 0 -> 1" in said and "the validation data changed" in said


def test_an_option_of_a_type_that_cannot_be_typed_is_named(experiment):
    replace_in(experiment.folder / "launch.py", "deep: bool", "deep: list[bool]")
    assert "Choose from: int, float" in experiment("plan", code=2).err


def test_a_store_that_refuses_us_is_bad_input(experiment, s3):
    assert "the store" in experiment("--store", s3, env={"AWS_SECRET_ACCESS_KEY": "x"}, code=2).err
    assert "no bucket nope" in experiment("status", "--store", "s3://nope/runs", code=2).err
    assert "no credentials" in experiment("--store", s3, env={"AWS_ACCESS_KEY_ID": ""}, code=2).err


def test_stop_names_a_live_run_that_its_options_do_not_reach(finished, tmp_path):
    live = Store.open(str(tmp_path)).run(finished.outcome.run["id"])
    live.write_record(record(finished.outcome.run["path"]) | {"state": "running"})
    assert Claim.acquire(live.claims)
    said = finished("stop", "--deep", "--store", tmp_path, code=1).err
    assert f"Stop it with --only {live.location.name}" in said
