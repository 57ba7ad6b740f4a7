import json
import math
import re
import shutil
import statistics
from pathlib import Path

import pytest
from scipy import stats

import pinfold as pf
from pinfold.project.reproduce.results import encode_results, read_results, scores_among
from support import chat, releases, tiny
from support.launching import record
from support.pipeline import nodes, rewrite
from support.repos import pinfold
from support.scoring import log_of, questions, rows_of, with_sets

SWEEP = """
    sweep = pf.sweep(tiny.override({"train.steps": 24}), {"optimizer.lr": [1e-4, 5e-2]})
    scores = [
        pf.Evaluate(
            name=f"scores-{number}",
            model=run,
            texts={"held_out": "validation.jsonl"},
            tasks={"quiz": "quiz.jsonl"},
            answers={
                "exact": pf.Answers(source="next.jsonl", max_tokens=1),
                "first": pf.Answers(source="next.jsonl", max_tokens=3, pattern=r"w\\d+"),
                "own": pf.Answers(source="next.jsonl", max_tokens=3, function="judge:follows"),
            },
            samples={"stories": pf.Samples(prompts=["w1 <b>w2</b>"], max_tokens=4)},
        )
        for number, run in enumerate(sweep)
    ]
    winner = pf.best(scores, "eval/texts/held_out/bits_per_byte", name="winner")
    return [*scores, tiny.override({"name": "more", "train.init": pf.Init(run=winner)})]
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    experiment = with_sets(tmp_path_factory.mktemp("scored") / "exp", SWEEP)
    experiment.outcome = experiment()
    return experiment


def test_every_kind_of_score_has_its_count_its_error_and_its_rows(swept):
    made = nodes(swept.outcome)
    good, final = made["scores-1"], made["scores-1"]["final"]
    assert final["eval/texts/held_out/loss"] == pytest.approx(
        made["tiny-lr5e-2"]["final"]["eval/loss"], rel=1e-5
    )
    texts = rows_of(good, "texts/held_out")
    documents = [one.partition(" ")[2] for one in tiny.sentences(9, seed=1, shortest=12)]
    nats = sum(row["scores"]["loss"] * row["tokens"] for row in texts)
    assert final["eval/texts/held_out/bits_per_byte"] == pytest.approx(
        nats / math.log(2) / sum(len(one) + 1 for one in documents)
    )
    right = [row["scores"]["accuracy"] for row in rows_of(good, "tasks/quiz")]
    assert right == [1, 1, 1, 0] * 3 and final["eval/tasks/quiz/count"] == 12
    assert final["eval/tasks/quiz/accuracy_stderr"] == pytest.approx(
        statistics.stdev(right) / 12**0.5
    )
    answers = [final[f"eval/answers/{name}/accuracy"] for name in ("exact", "first", "own")]
    assert answers == [1, 1, 1] and final["eval/answers/own/words"] == 3


def test_the_best_evaluation_stands_for_its_model(swept):
    made = nodes(swept.outcome)
    assert made["winner"]["winner"] == "scores-1"
    assert record(made["more"]["path"])["lineage"]["id"] == made["tiny-lr5e-2"]["id"]


def test_two_models_are_compared_on_paired_rows(swept):
    made = nodes(swept.outcome)
    said = pinfold(swept.folder, "compare", made["scores-0"]["id"], made["scores-1"]["id"]).json
    (found,) = (c for c in said["comparisons"] if c["metric"] == "eval/tasks/quiz/loss")
    poor, good = (rows_of(made[f"scores-{n}"], "tasks/quiz") for n in (0, 1))
    apart = [a["scores"]["loss"] - b["scores"]["loss"] for a, b in zip(good, poor, strict=True)]
    interval = stats.ttest_1samp(apart, 0).confidence_interval()
    assert found["interval"] == pytest.approx(list(interval), rel=1e-3)


def test_the_ranking_the_data_frame_and_the_report_take_the_scores(swept):
    ranked = swept("status", "--metric", "eval/texts/held_out/bits_per_byte").json["ranking"]
    assert ranked[0]["name"] == "tiny-lr5e-2"
    options = ["status", "--metric", "eval/answers/own/words"]
    assert "Add --best" in swept(*options, code=2).err
    assert swept(*options, "--best", "lowest").json["ranking"]
    frame = pf.load_runs(swept.folder / "runs").set_index("name")
    assert frame.loc["tiny-lr5e-2", "eval/tasks/quiz/accuracy"] == 0.75
    swept("report")
    page = (swept.folder / "report.html").read_text()
    assert re.search(r"<td>tiny-lr5e-2</td>.*<td>0.7500 ± 0.1306</td>", page)
    assert "w1 &lt;b&gt;w2&lt;/b&gt;" in page and "<b>w2" not in page


def test_scores_are_committed_with_the_results(swept, tmp_path):
    scored = scores_among(swept.outcome.json["artifacts"])
    assert [one["name"] for one in scored] == ["scores-0", "scores-1"]
    (tmp_path / "results").mkdir()
    (tmp_path / "results/smoke.json").write_bytes(encode_results("smoke", scored))
    assert read_results(tmp_path, "smoke", with_scores=True) == scored
    assert read_results(tmp_path, "smoke") == []


@pytest.fixture
def trained(tmp_path):
    experiment = with_sets(tmp_path / "exp", "return [tiny]")
    experiment.run = experiment().run
    return experiment


def test_a_new_set_costs_only_itself_and_no_run_moves(trained):
    before = Path(trained.run["path"], "record.json").read_bytes()
    (first,) = trained("evaluate", "--text", "news=news.jsonl").json["artifacts"]
    outcome = trained("evaluate", "--text", "news=news.jsonl", "--task", "quiz=quiz.jsonl")
    (second,) = outcome.json["artifacts"]
    assert "Scoring tasks.quiz" in log_of(second) and "Scoring texts" not in log_of(second)
    assert first["final"].items() <= second["final"].items()
    assert outcome.run["id"] == trained.run["id"]
    assert Path(trained.run["path"], "record.json").read_bytes() == before
    tiny.write_jsonl(trained.folder / "news.jsonl", tiny.sentences(10, seed=6))
    (third,) = trained("evaluate", "--text", "news=news.jsonl").json["artifacts"]
    assert third["final"]["eval/texts/news/loss"] != first["final"]["eval/texts/news/loss"]


def test_every_kept_checkpoint_is_scored_as_training_scored_it(tmp_path):
    body = 'return [tiny.override({"checkpoints.every": 4, "checkpoints.keep": 3})]'
    experiment = with_sets(tmp_path / "exp", body)
    lines = Path(experiment().run["path"], "metrics.jsonl").read_text().splitlines()
    losses = [row["eval/loss"] for row in map(json.loads, lines) if "eval/loss" in row]
    said = experiment("evaluate", "--all-steps", "--text", "held=validation.jsonl").json
    scored = [one["final"]["eval/texts/held/loss"] for one in said["artifacts"]]
    assert len(scored) >= 3 and scored[-3:] == pytest.approx(losses[-3:], rel=1e-5)
    refused = experiment("evaluate", "--step", "5", "--text", "news.jsonl", code=2)
    assert "has no model of step 5. Choose from:" in refused.err


@pytest.mark.system
def test_a_law_is_fitted_to_a_score(tmp_path):
    body = """
        grid = {"model.width": [4, 8, 16], "train.steps": [10, 20, 40]}
        return pf.sweep(tiny.override({"checkpoints.every": None}), grid)
    """
    experiment = with_sets(tmp_path / "exp", body)
    experiment()
    experiment("evaluate", "--text", "held=validation.jsonl")
    own, scored = (
        pinfold(experiment.folder, "fit", "runs", "--loss", name).json
        for name in ("loss", "eval/texts/held/loss")
    )
    for name in ("A", "alpha", "beta"):
        assert scored[name] == pytest.approx(own[name], rel=1e-3)


def test_a_folder_is_scored_and_sampled_like_its_run(trained, tmp_path):
    shutil.copytree(trained.run["exports"]["hf"]["path"], tmp_path / "mine")
    options = ["--prompt", "w1 w2", "--max-tokens", "6", "--temperature", "1", "--count", "3"]
    own = trained("sample", *options, "--seed", "1").json["samples"]
    assert {(one["name"], one["id"]) for one in own} == {("tiny", trained.run["id"])}
    copied = trained("sample", *options, "--seed", "1", "--model", tmp_path / "mine").json
    assert [one["text"] for one in copied["samples"]] == [one["text"] for one in own]
    other = trained("sample", *options, "--seed", "2").json["samples"]
    assert len({one["text"] for one in [*own, *other]}) > 3


def test_a_run_of_a_release_is_scored(trained, tmp_path):
    releases.unpack("87d10e0", "lab", tmp_path / "old")
    exports = sorted((tmp_path / "old").glob("finished/**/hf/model.safetensors"))
    folders = [file.parents[1] for file in exports]
    old = next(one for one in folders if "eval/loss" in record(one)["final"])
    said = trained("evaluate", "--model", old, "--text", "news=news.jsonl").json
    assert said["runs"] == [] and said["artifacts"][0]["final"]["eval/texts/news/count"] == 10


def test_a_model_makes_data_for_the_next_run_whatever_the_workers(tmp_path):
    body = """
        more = {"temperature": 1, "max_tokens": 12, "into": "text", "part_bytes": 100}
        written = pf.Sample(name="written", model=tiny, source="again.jsonl", **more)
        return [tiny.override({"name": "student", "data.train": written, "train.steps": 2})]
    """
    experiment = with_sets(tmp_path / "exp", body)
    chat.write_rows(experiment.folder / "again.jsonl", [{"prompt": "w1"}] * 20)
    made = nodes(experiment("--map-workers", 1))
    assert made["student"]["state"] == "done"
    lines = Path(made["written"]["path"], "again.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    long = [text for text in texts if len(text.split()) > 4]
    assert len(texts) == 20 and len(set(long)) == len(long) > 8
    again = nodes(experiment("--map-workers", 2, "--store", tmp_path / "other"))
    assert again["student"]["id"] == made["student"]["id"]


def test_fewer_rows_stand_beside_the_whole_set_and_never_in_its_place(trained):
    rewrite(trained, 'return [pf.Evaluate(name="a", model=tiny, tasks={"quiz": "quiz.jsonl"})]')
    assert trained("evaluate", "--only", "tiny").json["scores"][0]["count"] == 12
    assert trained("evaluate", "--only", "tiny", "--rows", 3).json["scores"][0]["count"] == 3
    assert list(pf.load_runs(trained.folder / "runs")["eval/tasks/quiz/count"]) == [12]
    trained("report")
    assert "tasks/quiz/accuracy [2]" in (trained.folder / "report.html").read_text()


def test_the_winning_step_is_sampled_and_tuned(tmp_path):
    body = """
        run = tiny.override({"checkpoints.every": 4, "checkpoints.export_every": 4})
        sets = {"texts": {"news": "news.jsonl"}}
        steps = [pf.Evaluate(name=f"at-{n}", model=run, step=n, **sets) for n in (8, 12)]
        worst = pf.best(steps, "eval/texts/news/loss", highest=True, name="worst")
        return [worst, tiny.override({"name": "more", "data.tokenizer": worst, "train.steps": 1})]
    """
    experiment = with_sets(tmp_path / "exp", body)
    assert record(nodes(experiment())["more"]["path"])["spec"]["data"]["tokenizer"].endswith(
        "/hf-step-8"
    )
    said = experiment("sample", "--only", "worst", "--prompt", "w1", "--max-tokens", 1).json
    assert [one["name"] for one in said["samples"]] == ["tiny-step8"]


@pytest.mark.engine
def test_a_benchmark_goes_through_the_harness_and_only_its_own_files_count(trained):
    tasks = trained.folder / "tasks"
    (tasks / "_base").write_text((tasks / "follows.yaml").read_text().partition("\n")[2])
    (tasks / "follows.yaml").write_text("task: follows\ninclude: _base\n")
    options = ["--benchmark", "tasks/follows.yaml", "--task", "quiz.jsonl", "--shots", 2]
    made = nodes(trained("evaluate", *options))["tiny-scores"]
    ours, theirs = rows_of(made, "tasks/quiz"), rows_of(made, "benchmarks/follows")
    for own, other in zip(ours, theirs, strict=True):
        assert own["log_probs"] == pytest.approx([one[0] for one in other["responses"]["none"]])
    for own, other in (("accuracy", "acc"), ("accuracy_per_character", "acc_norm")):
        for ending in ("", "_stderr"):
            expected = made["final"][f"eval/benchmarks/follows/{other}{ending}"]
            assert made["final"][f"eval/tasks/quiz/{own}{ending}"] == pytest.approx(expected)
    (tasks / "other.yaml").write_text("task: other\ninclude: _base\n")
    assert nodes(trained("evaluate", *options))["tiny-scores"]["id"] == made["id"]
    chat.write_rows(tasks / "quiz.jsonl", questions(8))
    changed = nodes(trained("evaluate", *options))["tiny-scores"]
    assert changed["final"]["eval/benchmarks/follows/count"] == 8


@pytest.mark.engine
def test_a_group_of_benchmarks_writes_and_reads_whole_texts(trained):
    tasks = trained.folder / "tasks"
    data = "dataset_path: json\ndataset_kwargs: {data_files: {test: quiz.jsonl}}\ntest_split: test"
    files = {
        "all.yaml": "group: all\ntask: [next, whole]",
        "mine.py": "def first(row):\n    return row['choices'][0]",
        "next.yaml": f"task: next\n{data}\noutput_type: generate_until\ndoc_to_text: question\n"
        "doc_to_target: !function mine.first\nmetric_list: [{metric: exact_match}]\n"
        "generation_kwargs: {until: [' '], max_gen_toks: 3}",
        "whole.yaml": f"task: whole\n{data}\noutput_type: loglikelihood_rolling\ndoc_to_text: ''\n"
        "doc_to_target: question\nmetric_list: [{metric: word_perplexity}]",
    }
    for name, text in files.items():
        (tasks / name).write_text(text)
    same = [{"prompt": one["question"], "answer": one["choices"][0]} for one in questions()]
    answers = ["--answers", chat.write_rows(trained.folder / "own.jsonl", same), "--max-tokens", 1]
    made = nodes(trained("evaluate", "--benchmark", "tasks/all.yaml", *answers))["tiny-scores"]
    final = made["final"]
    assert final["eval/benchmarks/all/next/exact_match"] == final["eval/answers/own/accuracy"] > 0
    assert final["eval/benchmarks/all/whole/word_perplexity"] > 1
    assert final["eval/benchmarks/all/next/exact_match_count"] == 12


@pytest.mark.engine
def test_a_function_samples_as_the_command_line_does(tmp_path):
    body = 'return [pf.Artifact(name="own", function="writer:write", inputs={"model": tiny})]'
    experiment = with_sets(tmp_path / "exp", body, "levanter")
    (experiment.folder / "writer.py").write_text(
        "from pinfold.sampling import Sampler\n"
        "def write(out, model):\n"
        "    (one,) = Sampler(model).sample(['w1'], max_tokens=4, temperature=1)\n"
        "    (out / 'text').write_text(one.text)\n"
    )
    text = Path(nodes(experiment())["own"]["path"], "text").read_text()
    said = experiment("sample", "--prompt", "w1", "--max-tokens", 4, "--temperature", 1)
    assert said.json["samples"][0]["text"] == text != ""


def test_pairs_are_scored_through_the_template(tmp_path):
    body = """
        run = tiny.override({"data.tokenizer": "chat"})
        return [pf.Evaluate(name="scores", model=run, pairs={"taste": "pairs.jsonl"})]
    """
    experiment = with_sets(tmp_path / "exp", body)
    chat.write_chat_tokenizer(experiment.folder / "chat")
    for name, seed in (("train", 0), ("validation", 1)):
        texts = [re.sub(r"w2[4-9]", "w0", one) for one in tiny.sentences(20, seed)]
        tiny.write_jsonl(experiment.folder / f"{name}.jsonl", texts)
    chat.write_rows(experiment.folder / "pairs.jsonl", pairs := chat.pairs(6, seed=0))
    rows = rows_of(nodes(experiment())["scores"], "pairs/taste")
    lengths = [[len(one[side].split()) + 1 for side in ("chosen", "rejected")] for one in pairs]
    assert [row["tokens"] for row in rows] == lengths
    assert all(row["scores"]["accuracy"] == (row["scores"]["margin"] > 0) for row in rows)
    said = experiment("sample", "--message", "w1", "--max-tokens", "2").json["samples"]
    assert said[0]["prompt"] == "user: w1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate", "There is nothing to score"),
        ("evaluate --text news=lost.txt", "lost.txt"),
        ("evaluate --task quiz=news.jsonl", "needs the fields 'question', 'choices' and 'answer'"),
        ("evaluate --pairs a=quiz.jsonl", "has no chat template"),
        ("evaluate --text news.jsonl --shots 2", "--shots goes with --task or --benchmark"),
        ("evaluate --task quiz.jsonl --shots 40", "shots is 40"),
        ("evaluate --answers next.jsonl --pattern (", "no regular expression"),
        ("evaluate --benchmark arc_easy", "arc_easy@COMMIT"),
        ("evaluate --text news.jsonl --model nowhere", "there is no model at"),
        ("evaluate --text news.jsonl --seq-len 999", "positions. Lower seq_len"),
        ("sample", "Give --prompt"),
        ("sample --prompt w1 --top-p 0.5", "Set a temperature"),
        ("sample --message w1", "has no chat template"),
    ],
)
def test_bad_input_is_refused_before_any_work(swept, arguments, message):
    before = sorted((swept.folder / "runs/artifacts").iterdir())
    if arguments == "evaluate":
        rewrite(swept, "return [tiny]")
    try:
        assert message in swept(*arguments.split(), code=2).err
    finally:
        rewrite(swept, SWEEP)
    assert sorted((swept.folder / "runs/artifacts").iterdir()) == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            '[pf.Evaluate(name="a", model=tiny, step=5, texts={"n": "news.jsonl"})]',
            "export_every=5",
        ),
        (
            '[pf.best([pf.Evaluate(name="a", model=tiny, tasks={"q": "quiz.jsonl"})], '
            '"eval/tasks/quiz/accuracy")]',
            "will have no eval/tasks/quiz/accuracy",
        ),
        (
            '[pf.Evaluate(name="a", model=tiny, answers={"n": pf.Answers(source="next.jsonl", '
            'function="judge:follows", options={"mots": 1})})]',
            "mots",
        ),
    ],
)
def test_a_fault_in_an_evaluation_stops_the_training_before_it(tmp_path, body, message):
    experiment = with_sets(tmp_path / "exp", f"return {body}")
    assert message in experiment(code=2).err
    assert not list(experiment.folder.glob("runs/*/record.json"))


def test_a_files_own_layout_is_named_on_the_command_line(trained):
    rows = [f"{n},w{n},w{n + 9},w{n + 1},2" for n in range(4)]
    (trained.folder / "bare.csv").write_text("\n".join(rows))
    layout = ["--columns", "id,asked,option1,option2,answer", "--fields", "question=asked"]
    (made,) = trained("evaluate", "--task", "bare.csv", *layout, "--count-from", 1).json[
        "artifacts"
    ]
    assert [row["answer"] for row in rows_of(made, "tasks/bare")] == [1] * 4
    said = trained("sample", "--prompts", "bare.csv", *layout, "--max-tokens", 1).json["samples"]
    assert [one["prompt"] for one in said] == ["w0", "w1", "w2", "w3"]


def test_every_node_that_reads_a_set_takes_its_fields(tmp_path):
    body = """
        own = pf.Source(path="own.jsonl", fields={"prompt": "q", "answer": "a"})
        chats = {"sft": pf.Sft(), "data.tokenizer": "chat", "data.validation": None}
        tuned = tiny.override(chats | {"data.train": "own.jsonl", "data.train.fields.prompt": "q"})
        tuned = tuned.override({"data.train.fields.completion": "a", "train.steps": 1})
        return [
            pf.Sample(name="written", model=tuned, source=own, max_tokens=1),
            pf.Decontaminate(name="clean", source="quoting.txt", against={"own": own}),
        ]
    """
    experiment = with_sets(tmp_path / "exp", body)
    chat.write_chat_tokenizer(experiment.folder / "chat")
    chat.write_rows(experiment.folder / "own.jsonl", [{"a": "w6", "q": "w1 w2 w3 w4 w5"}])
    (experiment.folder / "quoting.txt").write_text("w0 w1 w2 w3 w4 w5\nw1 w2\n")
    made = nodes(experiment())
    assert record(made["tiny"]["path"])["data"]["train"]["kept"] == 1
    assert (made["written"]["final"]["rows"], made["clean"]["final"]["removed"]) == (1, 1)
