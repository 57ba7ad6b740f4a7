import pytest

import pinfold as pf
from pinfold.nodes.evaluate.rows import read_set


def answers(tmp_path, content):
    (file := tmp_path / "sums.csv").write_bytes(content.encode())
    node = pf.Evaluate(name="scores", model="any", answers={"sums": str(file)})
    return [
        (one.prompt.content, one.prompt.max_tokens, one.answers, one.losses)
        for one in read_set(node, "answers.sums")
    ]


@pytest.mark.parametrize(
    "content",
    [
        "prompt,answer,max_tokens\n2 + 2 =,4,5\n",
        "\ufeffQuestion;Answer;Max_Tokens\r\n\r\n2 + 2 =; 4 ;5E+00\r\n",
    ],
)
def test_answers_as_a_spreadsheet_saves_them(tmp_path, content):
    assert answers(tmp_path, content) == [("2 + 2 =", 5, ["4"], [])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (",4,5", "its 'prompt' is empty"),
        ("a,,5", "every row needs an 'answer'"),
        ("a,4,inf", "a whole number above 0"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(tmp_path, row, message):
    with pytest.raises(pf.InputError, match=f"sums.csv:2: .*{message}"):
        answers(tmp_path, f"prompt,answer,max_tokens\n{row}\n")
