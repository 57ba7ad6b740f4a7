import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pinfold as pf
from pinfold.data.sets.answers import final_answer, is_among
from pinfold.nodes.evaluate.rows import read_set
from pinfold.nodes.evaluate.work.generations import score_answers
from pinfold.nodes.evaluate.work.sheet import Sheet
from support.chat import write_rows
from support.vocabularies import scripted, spelled

SAME = {
    "1250": ["1,250", "1250.00", "$1,250.", "1 250", "1.25e3", "1{,}250", "\\$1,\\!250", "๑๒๕๐"],
    "-0.5": ["-.5", "\u22120.50", "-1/2", "-\\frac{1}{2}", "-\\dfrac12", "-$0.50", "-0,5", "-50%"],
    "2.5": [
        "2 1/2",
        "2½",
        "2\\frac{1}{2}",
        "**2.5**",
        "+2.5",
        "\uff12.\uff15",
        "25 \\times 10^{-1}",
    ],
    "1234567.5": ["12,34,567.5", "1.234.567,5", "1'234'567.50"],
    "25": ["025", "25%", "25."],
    "7": ["\\(7\\)", "$7$", "\\text{7}"],
    "B": ["(B)", "B."],
    "U.S.": ["U.S"],
    "é": ["e\u0301"],
}
OTHER = {
    "85": ["8.5", "8,5", "8 5", "-85", "85 or 86", "8⁵"],
    "1000": ["1.000", "1,00", "10,00"],
    "0.333": ["1/3"],
    "1": ["1/0", "", ".", "True", "1e99999999999", "1" * 5000],
    "9007199254740993": ["9007199254740992"],
    "yes": ["Yes"],
    "50%": ["0.5%", "5000%"],
    "1/23": ["\\frac{1}{2}3"],
}


@pytest.mark.parametrize(("answer", "given"), [(a, g) for a in SAME for g in SAME[a]])
def test_equal_numbers_match_however_they_are_written(answer, given):
    assert is_among(given, [answer]) and is_among(answer, [given])


@pytest.mark.parametrize(("answer", "given"), [(a, g) for a in OTHER for g in OTHER[a]])
def test_other_answers_do_not(answer, given):
    assert not is_among(given, [answer])


@given(st.integers(-(10**15), 10**15), st.sampled_from(["{:,}", "{}.000", "${:,}.00", "{:+}"]))
def test_a_number_matches_itself_and_not_its_neighbour(number, form):
    assert is_among(form.format(number), [str(number)])
    assert not is_among(form.format(number), [str(number + 1), str(number * 10 + 1)])


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("It is 6*7=<<6*7=42>>42.\n#### 42", "42"),
        ("#### 42\n\nQuestion: and then?\n#### 7", "42"),
        (
            "#### Step 1\nAdd.\nSo $\\boxed{1}$, no, $\\boxed{\\frac{1}{\\{2\\}}}$.",
            "\\frac{1}{\\{2\\}}",
        ),
        ("#### Final answer: \\boxed{7}\n#### Conclusion", "7"),
        ("#### 1.\nAdd, as the answer is not plain.\n#### 7", "7"),
        ("The answer is:\n7\n\nQ: and then?\n#### 9", "7"),
        ("The final answer is $7$. I hope it is correct.", "$7$"),
        ("The answer is 5" + " " * 10**6 + "x", "5" + " " * 10**6 + "x"),
        ("So the answer is (B).\nNext", "(B)"),
        ("The final answer is: 1,200.", "1,200"),
        ("\\boxed{never closed", "\\boxed{never closed"),
    ],
    ids=lambda text: text[:20],
)
def test_a_worked_answer_is_what_it_marks(text, answer):
    assert final_answer(text) == answer


def scored(tmp_path, answers, reply, **settings):
    rows = [{"question": f"Sum {number}?", "answer": one} for number, one in enumerate(answers)]
    own = pf.Answers(source=write_rows(tmp_path / "sums.jsonl", rows), **settings)
    loaded, sheet = scripted(tmp_path / "model", "byte-level"), Sheet(file := io.BytesIO())
    loaded.runtime.script = spelled("byte-level", reply)
    posed = read_set(pf.Evaluate(name="scores", model="any", answers={"a": own}), "answers.a")
    score_answers(loaded, posed, own, sheet)
    right = [json.loads(line)["scores"]["accuracy"] for line in file.getvalue().splitlines()]
    return right, sheet.summary()


@pytest.mark.parametrize("pattern", [None, r"#### (\S+)", r"#### \S+", r"[\d,.]+$"])
def test_a_reply_is_compared_after_its_reasoning(tmp_path, pattern):
    answers = ["5*240=1200\n#### 1,200", 1200.0, "\\boxed{1200}", 3, [3, "1200"]]
    reply = "<think>#### 3\n</think>\nSo:\n#### 1200.0"
    right, summary = scored(tmp_path, answers, reply, pattern=pattern)
    assert right == [1, 1, 1, 0, 1] and summary["metrics"]["parsed"]["value"] == 1
    assert not summary["notes"]


@pytest.mark.parametrize(
    ("reply", "pattern"),
    [("Twelve.", None), ("12", r"A: (\d+)"), ("<think>12", r"\d+"), ("", None)],
)
def test_a_zero_for_want_of_an_answer_says_so(tmp_path, reply, pattern):
    right, summary = scored(tmp_path, [12, 12], reply, pattern=pattern)
    assert right == [0, 0] and summary["metrics"]["parsed"]["value"] == 0
    said = " ".join(summary["notes"])
    assert "accuracy is 0 because no answer could be parsed" in said
    assert ("reasoning did not end" in said) == ("<think>" in reply)


def test_digits_can_be_compared_as_text(tmp_path):
    assert scored(tmp_path, ["0110", "110"], "110", as_text=True)[0] == [0, 1]
