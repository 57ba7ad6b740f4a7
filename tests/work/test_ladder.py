"""What a ladder asks of the engine and the launcher."""

import csv
import io
from pathlib import Path

import jax
import numpy as np
import pytest

from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import open_engine
from pinfold.engines.levanter.examples import TrainingExamples
from pinfold.models.export import verify, writer
from support import tiny
from support.chat import write_rows
from support.launching import Experiment, curve, kept_steps, record
from support.repos import pinfold

pytestmark = pytest.mark.engine
OLMO = {"model.architecture": "olmo3", "model.rope_scaling": None, "model.sliding_window": 5}
LAUNCH = """\
import json
from pathlib import Path

import pinfold as pf


def runs(scale: str, multiple: float = 1 / 32) -> list[pf.Run]:
    base = pf.Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))
    sizes = [pf.Size(label=f"w{n}", width=n, layers=2, heads=4, mlp_width=40) for n in (16, 32)]
    fixed = {"batch_tokens": lambda _: 128, "learning_rate": lambda _: 0.01}
    rule = pf.wsds_rule(multiple, first_multiple=1 / 64, **fixed)
    return pf.ladder(base, sizes, rule, lambda run, size: {"schedule.warmup_tokens": 256})


pf.launch(runs)
"""


def test_an_olmo3_trains_with_z_loss_scores_tasks_and_loads_in_transformers(run, tmp_path):
    rows = [
        {
            "question": f"w{n} w{n + 1}",
            "choices": [f"w{n + 2} w{n + 3}", f"w{n}", "w9 w1"],
            "answer": n % 2,
        }
        for n in range(7)
    ]
    tasks = {"data.tasks.group/a": rows[:2], "data.tasks.group/b": rows[2:]}
    run = run.override(OLMO | {"model.layers": 5, "schedule.warmup": 0, "train.z_loss": 0.1})
    run = run.override(
        {path: write_rows(tmp_path / f"{path[-1]}.jsonl", part) for path, part in tasks.items()}
    )
    assert [kind[0] for kind in run.model.layer_types] == list("sssff")
    data, tokenizer = tiny.prepared(run), Tokenizer.load(run.data.tokenizer)
    tokens = verify.probe_tokens(32, 32)
    with open_engine(run) as engine:
        engine.initialize()
        expected = []
        for example in TrainingExamples(run, data.texts, 0).as_sync_dataset().get_batch(range(4)):
            ids, segments = example.tokens.array, example.attn_mask.segment_ids[0].array
            for text in (ids[segments == one] for one in range(segments.max() + 1)):
                logits = engine.logits(np.resize(text, 32))[: len(text) - 1]
                norm = np.logaddexp.reduce(logits, axis=1)
                expected += list(norm - logits[np.arange(len(logits)), text[1:]] + 0.1 * norm**2)
        assert next(engine.updates(data))["train/loss"] == pytest.approx(
            np.mean(expected), rel=1e-5
        )

        def log_prob(option):
            each = jax.nn.log_softmax(engine.logits(np.resize(option.tokens, 32)))
            return sum(
                float(each[at - 1, option.tokens[at]]) for at in np.flatnonzero(option.scored)
            )

        questions = data.questions["tasks.group/b"].read(range(5))
        sums = [list(map(log_prob, question.options)) for question in questions]
        metrics = engine.evaluate(data)
        (folder := tmp_path / "hf").mkdir()
        writer.write_export(folder, run, tokenizer, engine.hugging_face_weights())
        probe = tokenizer, tokens, engine.logits(tokens)
    answers = [(one, question.answer) for one, question in zip(sums, questions, strict=True)]
    assert metrics["eval/tasks/group/b/accuracy"] == np.mean(
        [np.argmax(s) == a for s, a in answers]
    )
    assert metrics["eval/tasks/group/b/loss"] == pytest.approx(
        np.mean([-s[a] / (2 - a) for s, a in answers]), rel=1e-5
    )
    parts = [metrics[f"eval/tasks/group/{task}/loss"] for task in "ab"]
    assert metrics["eval/tasks/group/loss"] == pytest.approx(np.mean(parts))
    assert verify.check_read_back(folder, *probe) < 1e-5
    assert max(verify.check_in_transformers(folder, *probe).values()) < 1e-5


def test_a_mixtures_batches_have_its_weights(run, tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", ["w0 " * 31])
    run = run.override({"data.mixture.same": other, "data.mixture.same.weight": 3})
    examples = (
        TrainingExamples(run, tiny.prepared(run).texts, 0).as_sync_dataset().get_batch(range(8))
    )
    assert [bool((e.tokens.array[:31] == 3).all()) for e in examples] == [
        True,
        True,
        True,
        False,
    ] * 2


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    base = tiny.tiny_run().override(
        {
            "train.eval_every": None,
            "checkpoints.keep": 1,
            "checkpoints.every": None,
            "schedule.floor": None,
        }
    )
    made = Experiment.create(tmp_path_factory.mktemp("ladder"), base)
    (made.folder / "launch.py").write_text(LAUNCH)
    made.run = made("--max-size", "w16").run
    return made


def test_each_decay_has_a_checkpoint_and_an_evaluation_on_both_sides(ladder):
    path, milestones = ladder.run["path"], ladder.run["milestones"]
    assert milestones == [16, 18, 35, 37] == kept_steps(path)
    assert [row["step"] for row in curve(path) if "eval/loss" in row] == milestones
    assert [row["step"] for row in curve(path) if not row["train/lr"]] == [18, 37]
    assert "checkpoints/step" not in pinfold(ladder.folder, "gc").out
    status = ladder.text("status").out.splitlines()
    assert "100%" in status[1] and "4/4" in status[1] and " 0%" in status[2]
    rows = list(csv.DictReader(io.StringIO(ladder.text("metrics", "--csv").out)))
    assert [(row["size"], row["step"], row["decayed"]) for row in rows[:2]] == [
        ("w16", "16", "False"),
        ("w16", "18", "True"),
    ]
    assert all(Path(row["checkpoint"]).is_dir() for row in rows)
    assert "cannot determine the law" in pinfold(ladder.folder, "fit", "runs", code=2).err


def test_a_higher_multiple_goes_on_and_ends_with_the_bits_of_a_fresh_run(ladder, tmp_path):
    flags = ["--max-size", "8k", "--multiple", 1 / 16]
    longer, fresh = ladder(*flags).run, ladder(*flags, "--store", tmp_path).run
    assert [record(run["path"])["attempts"][0]["start_step"] for run in (longer, fresh)] == [37, 0]
    assert (longer["id"], longer["weights_sha256"]) == (fresh["id"], fresh["weights_sha256"])
    assert curve(longer["path"]) == curve(fresh["path"])
    assert all(row["checkpoint"] for row in ladder("metrics", *flags).json["metrics"])


def test_an_idea_is_compared_at_each_period(ladder):
    idea = ladder("--max-size", "w16", "--suffix", "idea", "--set", "optimizer.lr=1e-4").run
    points = pinfold(ladder.folder, "compare", "tiny", "tiny-idea").json["points"]
    assert [point["tokens"] for point in points] == [18 * 128, 37 * 128]
    assert points[1]["change"] == idea["final"]["eval/loss"] - ladder.run["final"]["eval/loss"] > 0
    assert "--where ladder=tiny-idea" in pinfold(ladder.folder, "fit", "runs", code=2).err
    file = Path(idea["path"], "record.json")
    file.write_text(file.read_text().replace('"suffix": "idea"', '"suffix": null'))
    assert "in more than one way" in pinfold(ladder.folder, "fit", "runs", code=2).err


def test_a_benchmark_leaves_only_its_timing(ladder, tmp_path):
    run = ladder("benchmark", "--steps", 4, "--only", "*w16", "--store", tmp_path).run
    assert (
        run["whole_run_seconds"] == pytest.approx(37 * run["step_seconds"])
        and run["step_seconds"] > 0
    )
    assert len(curve(run["path"])) == 4 and "eval/loss" not in run["final"]
    assert not {"checkpoints", "hf"} & {entry.name for entry in Path(run["path"]).iterdir()}
