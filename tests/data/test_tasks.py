import pytest

from pinfold import InputError
from pinfold.analysis.data import describe_data
from support.chat import write_rows
from support.tiny import prepared

QUESTION = {"question": "w1 w2", "choices": ["w3", "w4 w5"], "answer": 1}


def task(run, tmp_path, row):
    run = run.override({"data.tasks.one": write_rows(tmp_path / "task.jsonl", [row])})
    (question,) = prepared(run).questions["tasks.one"].read([0])
    return [(o.tokens.tolist(), int(o.scored.sum())) for o in question.options], question.answer


@pytest.mark.parametrize(
    "row",
    [
        QUESTION,
        QUESTION | {"answer": "b"},
        QUESTION | {"answer": 1.0},
        QUESTION | {"choices": {"Text": ["w3", "w4 w5"], "Label": ["A", "B"]}, "answer": "b"},
        QUESTION | {"answer": "w4 w5"},
        {"ctx": "w1 w2 ", "endings": [" w3", "w4 w5"], "label": "1"},
        {
            "question": "w1 w2",
            "choices": {"text": ["w3", "w4 w5"], "label": ["1", "2"]},
            "answerKey": "2",
        },
    ],
)
def test_a_task_in_its_published_layouts(run, tmp_path, row):
    assert task(run, tmp_path, row) == ([([4, 5, 6], 1), ([4, 5, 7, 8], 2)], 1)


def test_a_long_question_loses_its_start(run, tmp_path):
    options, _ = task(run.override({"train.seq_len": 3}), tmp_path, QUESTION)
    assert options == [([5, 6], 1), ([5, 7, 8], 2)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": 2}, "names no choice"),
        ({"choices": ["1", "0"], "answer": "1"}, "more than one choice"),
        ({"choices": ["w1"]}, "a list of 2 to 26"),
        ({"choices": ["w1", ""]}, "a token of their own"),
        ({"choices": ["w1", "w2 " * 40]}, "does not fit"),
        ({"answer": None}, "needs the fields"),
    ],
)
def test_a_bad_question_is_named(run, tmp_path, changes, message):
    with pytest.raises(InputError, match=f"task.jsonl:1: .*{message}"):
        task(run, tmp_path, QUESTION | changes)


@pytest.mark.parametrize("more", [{"hint": "w7"}, {"Premise": "w7 w8"}, {"label": 0}])
def test_a_field_that_changes_the_question_is_refused_until_it_is_ignored(run, tmp_path, more):
    (name,) = map(str.lower, more)
    with pytest.raises(InputError, match=f"'{name}' would not .*data.tasks.one.ignore={name}"):
        task(run, tmp_path, QUESTION | more)
    file = write_rows(tmp_path / "task.jsonl", [QUESTION | more])
    ignoring = run.override({"data.tasks.one": file, "data.tasks.one.ignore": [name]})
    assert prepared(ignoring).questions["tasks.one"].read([0])[0].answer == 1


def test_what_is_cut_and_how_many_are_scored_is_said(run, tmp_path):
    labels = {"subject": "high school", "ctx_a": "w1", "explanation": "It is so."}
    rows = [QUESTION | labels] * 3 + [QUESTION | {"question": "w1 " * 40}]
    file = write_rows(tmp_path / "task.jsonl", rows)
    run = run.override({"data.tasks.one": file, "train.eval_rows": 2})
    data = prepared(run)
    assert data.describe(2)["tasks.one"]["scored"] == 2
    assert (
        "data.tasks.one: 4 of 4 questions kept; in 1, the question loses its start, to fit in "
        "train.seq_len; only 2 of 4 scored, by train.eval_rows"
    ) in describe_data(run, data.describe(None))
