"""Sets in the layouts that their authors publish. The rows are made up."""

import json

import pytest

import pinfold as pf
from pinfold.data.formats.records import read_records
from pinfold.data.sets.conversations import read_conversation
from pinfold.data.sets.pair_layouts import read_pair
from pinfold.nodes.evaluate.rows import read_set

Q, CHOICES = "Which bird dives?", ["hen", "tern", "owl"]
LETTERED = dict(zip("ABC", CHOICES, strict=True))


def source(tmp_path, content, name="set.jsonl", **settings):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    (tmp_path / name).write_bytes(text.encode())
    return pf.Source(path=str(tmp_path / name), **settings)


def read(kind, given):
    own = {"tasks": pf.Choices, "answers": pf.Answers, "samples": pf.Samples}[kind](source=given)
    return list(read_set(pf.Evaluate(name="a", model="any", **{kind: {"x": own}}), f"{kind}.x"))


def asked(given):
    return [tuple(one[:3]) for one in read("tasks", given)]


def numbered(prefix, first):
    return {f"{prefix}{number}": text for number, text in enumerate(CHOICES, first)}


@pytest.mark.parametrize(
    "row",
    [
        {"Question": Q, **LETTERED, "D": "", "Answer": "B"},
        {"question": Q, "options": LETTERED, "answer": "tern", "answer_idx": "B"},
        {"question": Q, "options": ["(A)hen", "(B)tern", "(C)owl"], "label": "B", "passage": None},
        {
            "question": Q,
            "options": ["A)hen", "B)tern", "C)owl"],
            "correct": "B",
            "rationale": "So.",
        },
        {
            "question": {
                "stem": Q,
                "choices": [{"label": k, "text": v} for k, v in LETTERED.items()],
            },
            "answerKey": "B",
        },
        {"question": Q, "choices": ["A. hen", "B. tern", "C. owl"], "answer": "B. tern"},
        {"question": Q, **numbered("choice", 0), "label": 1},
        {"question": Q, **numbered("ans", 0), "label": 1},
        {"question": Q, "option_a": "hen", "option_b": "tern", "option_c": "owl", "answer": "(b)"},
        {
            "question": Q,
            "mc1_targets": {"hen": 0, "tern": 1, "owl": 0},
            "mc2_targets": {"Gull.": 1},
        },
        {"question": Q, "mc1_targets": {"choices": CHOICES, "labels": [0, 1, 0]}},
        {
            "name": "birds",
            "examples": [{"input": Q, "target_scores": {"hen": 0, "tern": 1, "owl": 0}}],
        },
    ],
)
def test_a_question_in_its_published_layouts(tmp_path, row):
    assert asked(source(tmp_path, [row])) == [(Q, CHOICES, 1)]


def test_the_right_and_the_wrong_answers_in_columns(tmp_path):
    notes = "A reviewer wrote a long note on this question, and it is no part of it."
    gpqa = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Review\n"
    gpqa += f'{Q},tern,hen,owl,"{notes}"'
    truthful = (
        f"Question,Best Answer,Correct Answers,Incorrect Answers\n{Q},tern,tern; gull,hen; owl"
    )
    for content in (gpqa, truthful):
        assert asked(source(tmp_path, content, "set.csv")) == [(Q, ["tern", "hen", "owl"], 0)]


def test_a_letter_names_a_column_though_a_choice_is_a_letter_too(tmp_path):
    row = {"question": "Which blood group?", "A": "B", "B": "A", "C": 0, "answer": "A"}
    assert asked(source(tmp_path, [row])) == [("Which blood group?", ["B", "A", "0"], 0)]


@pytest.mark.parametrize(("labels", "answers"), [([1, 0], [1, 0]), ([1, 3], [0, 2])])
def test_the_file_shows_where_its_numbers_start(tmp_path, labels, answers):
    rows = [{"question": Q, **numbered("option", 1), "answer": str(one)} for one in labels]
    assert [answer for *_, answer in asked(source(tmp_path, rows))] == answers


def test_where_it_does_not_the_setting_is_named(tmp_path):
    rows = [{"question": Q, **numbered("option", 1), "answer": 2}]
    with pytest.raises(pf.InputError, match=r"set.jsonl:1: .*from 0 or from 1.*--count-from"):
        asked(source(tmp_path, rows))
    assert [asked(source(tmp_path, rows, count_from=n))[0][2] for n in (0, 1)] == [2, 1]
    listed = [{"question": Q, "choices": CHOICES, "answer": 3}]
    assert asked(source(tmp_path, listed, count_from=1))[0][2] == 2


TABLE = '"Which bird,\nof these, dives?",hen,tern,owl,emu,B\nWhat is a query?,query,2,3,4,A\n'


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n") + "\r\n",
        "Birds,,,,,\n\n" + TABLE,
        TABLE.replace(",", ";").replace("bird;", "bird,").replace("these;", "these,"),
        TABLE.replace(",B", ",b"),
        TABLE.replace("B\n", "B,\n").replace("A\n", "A,\n"),
    ],
)
def test_a_table_with_no_header(tmp_path, content):
    assert asked(source(tmp_path, content, "set.csv")) == [
        ("Which bird,\nof these, dives?", ["hen", "tern", "owl", "emu"], 1),
        ("What is a query?", ["query", "2", "3", "4"], 0),
    ]


@pytest.mark.parametrize("first", ["17", "sea birds", "It was {} o'clock."])
def test_a_table_with_another_first_column_needs_its_columns(tmp_path, first):
    content = "".join(
        f"{first.format(n)},Is {n} odd?,yes,no,so,{'ABC'[n % 3]}\n" for n in range(50)
    )
    with pytest.raises(pf.InputError, match=r"no header, .*--columns"):
        asked(source(tmp_path, content, "set.csv"))
    columns = ["id", "question", "A", "B", "C", "answer"]
    rows = asked(source(tmp_path, content, "set.csv", columns=columns, ignore=["id"]))
    assert len(rows) == 50 and rows[1] == ("Is 1 odd?", ["yes", "no", "so"], 1)


@pytest.mark.parametrize(
    ("content", "name", "settings"),
    [
        ("Ann has 3. How many?\t3\n", "set.tsv", {}),
        ([{"Body": "Ann has 3.", "Question": "How many?", "Answer": 3.0}], "set.json", {}),
        ([{"problem": "Ann has 3. How many?", "solution": "So $\\boxed{3}$."}], "set.jsonl", {}),
        (
            [{"canary": "x", "examples": [{"input": "Ann has 3. How many?", "target": "3"}]}],
            "a.json",
            {},
        ),
        (
            [{"context": "Ann has 3.", "question": "How many?", "answers": {"text": ["3"]}}],
            "a.json",
            {},
        ),
        (
            [{"a": "Ann has 3.", "sQ": "How many?", "lS": [3.0]}],
            "set.json",
            {"fields": {"question": "a+sq", "answer": "lS"}},
        ),
    ],
)
def test_answers_in_their_published_layouts(tmp_path, content, name, settings):
    (posed,) = read("answers", source(tmp_path, content, name, **settings))
    assert (" ".join(posed.prompt.shown.split()), posed.answers) == ("Ann has 3. How many?", ["3"])


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"turns": ["Name one.", "Another."]}, "Name one."),
        ({"turns": [{"content": "Name one."}]}, "Name one."),
        ({"turns": 3, "input": "Name one."}, "Name one."),
        ({"instruction": "Name one.", "context": "Birds."}, "Name one.\n\nBirds."),
        ({"question": "Name one.", "passage": "Birds."}, "Birds.\nName one."),
        ({"question": "Birds. Name one.", "passage": "Birds."}, "Birds. Name one."),
        ({"instruction": "Name one.", "instances": [{"input": "Birds."}]}, "Name one.\n\nBirds."),
    ],
)
def test_sampling_and_training_read_the_same_prompt(tmp_path, row, prompt):
    assert [one.content for one in read("samples", source(tmp_path, [row]))] == [prompt]
    (chat,) = map(
        read_conversation, read_records(source(tmp_path, [row | {"completion": "Tern."}]))
    )
    assert [turn["content"] for turn in chat.turns] == [prompt, "Tern."] and not chat.losses


@pytest.mark.parametrize("count", [3, "3"])
def test_a_count_of_turns_is_no_prompt(tmp_path, count):
    (prompt,) = read("samples", source(tmp_path, [{"turns": count, "text": "Name one."}]))
    assert prompt.content == "Name one."


def parts(*texts, kind="text"):
    return [{"type": kind, "value": text} for text in texts]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": ["Hi.", "Ho."]},
        {"id": "0", "data": ["Hi.", "Ho."]},
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Hi."}]},
                {"role": "model", "parts": ["Ho."]},
            ]
        },
        {"turns": [{"speaker": "prompter", "text": "Hi."}, {"speaker": "bot", "text": "Ho."}]},
        {"prompt": [{"role": "user", "content": parts("H", "i.")}], "completion": "Ho."},
        {"problem": "Hi.", "solution": "Ho.", "answer": "o"},
        {"inputs": "Hi.", "targets": "Ho."},
    ],
)
def test_a_chat_in_its_published_layouts(tmp_path, row):
    (chat,) = map(read_conversation, read_records(source(tmp_path, [row])))
    assert chat.turns == [
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "Ho."},
    ]


def test_reasoning_and_calls_in_parts_reach_their_fields(tmp_path):
    call = {"name": "tide", "arguments": {}}
    content = [
        *parts("Hm.", kind="reasoning"),
        *parts("Ho."),
        *parts(json.dumps(call), kind="tool_call"),
    ]
    asking = {"role": "user", "content": parts("Hi."), "loss_weight": 0.0}
    sides = {
        f"{side}_messages": [asking, {"role": "assistant", "content": own, "loss_weight": 1.0}]
        for side, own in (("chosen", content), ("rejected", parts("No.")))
    }
    (pair,) = map(read_pair, read_records(source(tmp_path, [sides])))
    (reply,) = pair.chosen
    assert (reply["reasoning_content"], reply["content"]) == ("Hm.", "Ho.")
    assert reply["tool_calls"][0]["function"] == call and len(pair.prompt) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"turns": ["Name one.", "Another."]}, r"a chat needs .*data\.train\.fields\.prompt=NAME"),
        ({"prompt": "Hi.", "completion": "Go away.", "label": False}, "marks this reply as a bad"),
    ],
)
def test_what_is_no_chat_to_learn_from_is_refused(tmp_path, row, message):
    with pytest.raises(pf.InputError, match=message):
        list(map(read_conversation, read_records(source(tmp_path, [row]))))


def test_a_field_that_the_file_lacks_is_named(tmp_path):
    with pytest.raises(pf.InputError, match=r"set.jsonl:1: fields.question names 'Qestion'"):
        asked(source(tmp_path, [{"Question": Q}], fields={"question": "Qestion"}))


def test_digits_are_read_as_all_rows_of_the_file_allow(tmp_path):
    def answers(*given, **settings):
        rows = [{"question": Q, "opa": "2", "opb": "3", "opc": "9", "cop": one} for one in given]
        return [answer for *_, answer in asked(source(tmp_path, rows, **settings))]

    assert [answers(2, 0), answers("2", "1", "3"), answers("2", "9")] == [[2, 0], [1, 0, 2], [0, 2]]
    assert answers("2", count_from=1) == [1]
    with pytest.raises(pf.InputError, match="could mean more than one choice"):
        answers(2)


def test_a_list_of_rows_takes_its_passage_along_and_a_row_keeps_its_examples(tmp_path):
    listed = {"passage": "Terns dive.", "questions": [{"question": Q, **LETTERED, "answer": "B"}]}
    assert asked(source(tmp_path, [listed])) == [(f"Terns dive.\n{Q}", CHOICES, 1)]
    row = {"input": "2+2", "output": "4", "examples": [{"input": "1", "output": "1"}], "data": [1]}
    (chat,) = map(read_conversation, read_records(source(tmp_path, [row])))
    assert [turn["content"] for turn in chat.turns] == ["2+2", "4"]


def test_a_field_that_is_named_comes_first_and_its_header_is_no_row(tmp_path):
    fields = {"question": "my question", "target": "2024"}
    (posed,) = read(
        "answers", source(tmp_path, "my question,2024\nHow many?,3", "a.csv", fields=fields)
    )
    assert (posed.prompt.shown, posed.answers) == ("How many?", ["3"])
    named = source(tmp_path, [{"prompt": "Other", "q": "How many?"}], fields={"question": "q"})
    assert read("samples", named)[0].shown == "How many?"


def test_a_letter_is_no_answer_to_generate_if_its_choices_are_not_shown(tmp_path):
    with pytest.raises(pf.InputError, match="Score the file as a task"):
        read("answers", source(tmp_path, [{"question": Q, **LETTERED, "answer": "B"}]))


def test_a_first_question_with_no_answer_is_not_taken_for_a_title(tmp_path):
    rows = "How many now?\t3\nAnd then?\t4\n"
    assert len(read("answers", source(tmp_path, f"Easy sums\t\n{rows}", "a.tsv"))) == 2
    with pytest.raises(pf.InputError, match=r"a\.tsv:1: every row needs an 'answer'"):
        read("answers", source(tmp_path, f"How many at first?\t\n{rows}", "a.tsv"))
