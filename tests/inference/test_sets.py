"""Sets that resume, grow and are shared among workers, and the metrics over several samples."""

import itertools
import json
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import pinfold as pf
from pinfold.analysis.estimates import share_interval
from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.inference import resumable
from pinfold.inference.journal import Journal
from pinfold.inference.model import Model
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.plan.memory import forecast_memory
from pinfold.nodes.evaluate.work.voting import Vote, majority_accuracy, pass_at
from pinfold.nodes.select.spec import is_high_good
from pinfold.spec.cluster import Cluster
from pinfold.spec.sampling import Sampling
from pinfold.store.location import Location
from support import chat, sampling
from support.launching import wait_for
from support.numpy_engine import NumpyRuntime
from support.pipeline import nodes, rewrite
from support.scoring import log_of, rows_of, with_sets

DRAWING = Sampling(max_tokens=4, temperature=1, count=2, top_log_probs=2)
PROMPTS = [Prompt(f"w{number % 7}") for number in range(10)]


class CountingRuntime(NumpyRuntime):
    done, most = 0, None

    def write(self, drafts):
        for draft in super().write(drafts):
            if self.done == self.most:
                raise KeyboardInterrupt
            self.done += 1
            yield draft

    def score(self, options):
        self.done += len(options)
        return super().score(options)


@pytest.fixture
def loaded(tmp_path):
    model = Model(str(sampling.random_export(tmp_path, "qwen3")))
    return Loaded(model, f"{__name__}:CountingRuntime")


@pytest.fixture
def reopened(loaded, tmp_path):
    def reopen(*share):
        loaded.runtime.done = 0
        return resumable.Resumable(loaded, Journal(Location.parse(tmp_path / "journal")), *share)

    return reopen


def test_a_stopped_set_goes_on_where_it_was(loaded, reopened, tmp_path):
    whole = list(loaded.sample(PROMPTS, DRAWING))
    loaded.runtime.most = 7
    with pytest.raises(KeyboardInterrupt):
        list(reopened().sample(PROMPTS, DRAWING))
    (first,) = (tmp_path / "journal").iterdir()
    loaded.runtime.most = None
    assert (list(reopened().sample(PROMPTS, DRAWING)), loaded.runtime.done) == (whole, 13)
    first.write_text(first.read_text().replace("[[", "[[1", 1))
    assert (list(reopened().sample(PROMPTS, DRAWING)), loaded.runtime.done) == (whole, 7)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"temperature": 2},
        {"top_p": 0.5},
        {"max_tokens": 5},
        {"stop": ["w3"]},
        {"top_log_probs": 1},
    ],
)
def test_other_settings_take_nothing_from_the_journal(loaded, reopened, change):
    list(reopened().sample(PROMPTS, DRAWING))
    list(reopened().sample(PROMPTS, DRAWING.replace(**change)))
    assert loaded.runtime.done == 20


def test_other_stop_tokens_take_nothing_from_the_journal(loaded, reopened):
    (_, (first, _)), *_ = reopened().sample(PROMPTS, DRAWING)
    loaded.model.stop_ids |= {first.tokens[1]}
    assert list(reopened().sample(PROMPTS, DRAWING)) == list(loaded.sample(PROMPTS, DRAWING))


def test_a_result_is_stored_though_no_other_follows(tmp_path, monkeypatch):
    monkeypatch.setattr("pinfold.inference.journal._FLUSH_SECONDS", 0.01)
    Journal(folder := Location.parse(tmp_path)).add("key", [1])
    wait_for(lambda: Journal(folder).get("key") == [1], seconds=30)


def test_workers_share_samples_and_scores_with_no_overlap(loaded, reopened, monkeypatch):
    monkeypatch.setattr(resumable, "_BLOCK_TOKENS", 10)
    options = [Option(np.arange(n, n + 5), np.arange(5) > 0) for n in range(11)]

    def work(worker):
        return list(worker.sample(PROMPTS, DRAWING)), [s.log_prob for s in worker.score(options)]

    whole, counts = work(loaded), []
    for number in range(3):
        work(reopened((number, 3)))
        counts.append(loaded.runtime.done)
    assert sum(counts) == 31 and min(counts) >= 3
    assert (work(reopened()), loaded.runtime.done) == (whole, 0)
    options.append(options[0])
    assert work(reopened()) and loaded.runtime.done == 2


def made_and_kept(node):
    counts = re.findall(r"(\d+) made, (\d+) made before", log_of(node))
    return tuple(map(int, counts[-1]))


def test_added_rows_are_the_only_new_work_and_shards_change_no_sample(tmp_path):
    body = """
        drawing = {"source": "next.jsonl", "temperature": 1, "count": 2, "max_tokens": 6}
        return [
            pf.Sample(name="written", model=tiny, part_bytes=99 * times, log_probs=True, **drawing),
            pf.Evaluate(name="scores", model=tiny, samples={"next": pf.Samples(**drawing)}),
        ]
    """
    experiment = with_sets(tmp_path / "exp", body)
    rows = [{"prompt": f"w{number % 3}"} for number in range(20)]
    chat.write_rows(experiment.folder / "next.jsonl", rows)
    experiment()
    chat.write_rows(experiment.folder / "next.jsonl", [{"prompt": "w9"}, *rows, rows[0]])
    made = nodes(experiment("--times", 2))
    assert made_and_kept(made["written"]) == made_and_kept(made["scores"]) == (4, 40)
    lines = Path(made["written"]["path"], "next.jsonl").read_text().splitlines()
    written = list(map(json.loads, lines))
    in_one_piece = [
        text for row in rows_of(made["scores"], "samples/next") for text in row["texts"]
    ]
    assert [row["completion"] for row in written] == in_one_piece
    assert all(len(row["log_probs"]) == len(row["tokens"]) for row in written)
    fresh = nodes(experiment("--store", tmp_path / "fresh"))["written"]
    assert Path(fresh["path"], "next.jsonl").read_text().splitlines() == lines


def test_a_checkpoint_is_sampled_filtered_and_trained_on_in_one_graph(tmp_path):
    body = """
        run = tiny.override({"checkpoints.every": 4})
        drawing = {"temperature": 1, "count": 4, "max_tokens": 6, "log_probs": True}
        written = pf.Sample(name="written", model=run, step=4, source="next.jsonl", **drawing)
        likely = pf.Map(name="likely", function="keep:likely", source=written)
        last = pf.Sample(name="last", model=run, source="next.jsonl", **drawing)
        return [last, tiny.override({"name": "student", "data.train": likely, "train.steps": 1})]
    """
    experiment = with_sets(tmp_path / "exp", body)
    (experiment.folder / "keep.py").write_text(
        "def likely(rows):\n"
        "    kept = (row for row in rows if row['log_probs'] and row['log_probs'][0] > -3.2)\n"
        "    return ({'text': row['prompt'] + row['completion']} for row in kept)\n"
    )
    made = nodes(experiment())
    assert made["student"]["state"] == "done" and 0 < made["likely"]["final"]["rows"] < 32
    early, last = (
        Path(made[name]["path"], "next.jsonl").read_text() for name in ("written", "last")
    )
    assert early != last


def test_pass_at_k_is_the_mean_over_all_choices_of_k_samples():
    for right, k in itertools.product(range(7), range(1, 7)):
        choices = itertools.combinations([True] * right + [False] * (6 - right), k)
        assert pass_at(k, right, 6) == pytest.approx(statistics.fmean(map(any, choices)))
    assert is_high_good("eval/answers/sums/pass_at_8")


def test_a_tied_vote_counts_by_its_share():
    def accuracy(*answers):
        return majority_accuracy([Vote(answer, answer == "a") for answer in answers], str.__eq__)

    assert [accuracy(*"aab"), accuracy(*"abb"), accuracy(*"aabbc"), accuracy()] == [1, 0, 0.5, 0]


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_scipys_wilson(right):
    expected = stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert share_interval(right / 20, 20) == pytest.approx(expected)


def test_answers_give_pass_at_k_and_a_majority_with_intervals(tmp_path):
    body = """
        drawing = {"source": "next.jsonl", "temperature": 1, "count": 6, "max_tokens": 1}
        judged = pf.Answers(function="judge:follows", **drawing)
        return [pf.Evaluate(name="scores", model=tiny, answers={"next": pf.Answers(**drawing), "judged": judged})]
    """  # noqa: E501
    experiment = with_sets(tmp_path / "exp", body)
    (experiment.folder / "judge.py").write_text(
        "def follows(text, row):\n    return {'accuracy': text.strip() in row['answer']}\n"
    )
    said = experiment()
    scores = nodes(said)["scores"]
    for row in (rows := rows_of(scores, "answers/next")):
        texts = [text.strip() for text in row["texts"] if text]
        assert row["scores"]["pass_at_6"] == any(text in row["answers"] for text in texts)
        winners = [text in row["answers"] for text in statistics.multimode(texts)]
        assert row["scores"]["majority_accuracy"] == statistics.fmean(winners)
    names = ["accuracy", "pass_at_2", "pass_at_4", "pass_at_6"]
    values = [scores["final"][f"eval/answers/next/{name}"] for name in names]
    assert values == sorted(set(values))
    assert scores["final"]["eval/answers/judged/pass_at_4"] == pytest.approx(values[2])
    intervals = {one["metric"]: one["interval"] for one in said.json["scores"]}
    assert intervals["eval/answers/next/pass_at_2"] == list(share_interval(values[1], len(rows)))
    assert "95% interval, by Wilson's method" in experiment.text("status").out


def test_plan_counts_the_cache_and_picks_a_batch_that_fits(tmp_path):
    shape = {"layers": 64, "width": 5120, "mlp_width": 25600, "heads": 64, "kv_heads": 8}
    shape = pf.Transformer(**shape, head_size=128, vocab_size=151_936, architecture="qwen3")
    cluster = Cluster()

    def forecast(accelerator, dtype=None):
        node = pf.Sample(name="large", model="any", source="any.jsonl", dtype=dtype)
        return forecast_memory(node, shape, 8192, cluster.replace(accelerator=accelerator))

    wide, narrow = forecast("H100:1"), forecast("H100:1", "bfloat16")
    assert not wide["fits"] and 'Set dtype="bfloat16"' in wide["problems"][0]
    assert (narrow["fits"], narrow["microbatch"], narrow["problems"]) == (True, 4, [])
    spread = forecast("H100:4", "bfloat16")
    assert spread["memory"]["cache"] == pytest.approx(spread["microbatch"] * 0.5, rel=0.01)
    assert 71 < spread["memory_gib"] < 0.9 * 79.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('engine="llama.cpp"', "cannot run this qwen3, because of its rope_scaling"),
        ('engine="llama.cpp", regex="a"', "takes no regex"),
        ('engine="vllm", temperature=0.005', "Set 0, or 0.01 or more"),
    ],
)
def test_what_a_server_cannot_do_is_refused_before_training(tmp_path, settings, message):
    body = f'return [pf.Sample(name="written", model=tiny, source="next.jsonl", {settings})]'
    experiment = with_sets(tmp_path / "exp", f"        {body}")
    assert message in experiment.text(code=2).err
    assert not list(experiment.folder.glob("runs/*/checkpoints"))


def test_plan_shows_the_batch_and_refuses_a_bad_constraint_before_training(tmp_path):
    body = """
        return [pf.Sample(name="written", model=MODEL, source="next.jsonl", regex=hold or None)]
    """
    experiment = with_sets(tmp_path / "exp", body.replace("MODEL", "tiny"))
    assert "The regex '(a' cannot be used" in experiment.text("--hold", "(a", code=2).err
    assert not list(experiment.folder.glob("runs/*/checkpoints"))
    rewrite(experiment, body.replace("MODEL", repr(str(sampling.random_export(tmp_path, "qwen3")))))
    assert "for 32 texts of 256 tokens at once" in experiment.text("plan").out
