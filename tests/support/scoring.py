"""Sets in the tiny language, where each word is one or two after the last."""

import json
from pathlib import Path

from support import chat, tiny
from support.pipeline import pipeline

JUDGE = """\
def follows(text, row, most: int = 2):
    step = (int(text.split()[0][1:]) - int(row["prompt"].split()[-1][1:])) if text else 0
    return {"accuracy": 0 < step <= most, "words": len(text.split())}
"""
TASK = """\
task: follows
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}}
test_split: test
fewshot_split: test
fewshot_config: {sampler: first_n}
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
"""


def questions(count=12):
    """In every fourth, the answer is the word that never follows."""
    return [
        {
            "question": f"w{n} w{n + 1}",
            "choices": [f"w{n + 2}", f"w{n + 9}", f"w{n + 8} w{n}"],
            "answer": int(n % 4 == 3),
        }
        for n in range(count)
    ]


def write_sets(folder):
    tiny.write_jsonl(folder / "news.jsonl", tiny.sentences(10, seed=5))
    chat.write_rows(folder / "quiz.jsonl", questions())
    rows = [{"prompt": f"w{n}", "answer": [f"w{n + 1}", f"w{n + 2}"]} for n in range(8)]
    chat.write_rows(folder / "next.jsonl", rows)
    (folder / "judge.py").write_text(JUDGE)
    (folder / "tasks").mkdir()
    (folder / "tasks/follows.yaml").write_text(TASK)
    chat.write_rows(folder / "tasks/quiz.jsonl", questions())


def with_sets(folder, body, framework="numpy"):
    experiment = pipeline(folder, body, framework)
    write_sets(folder)
    return experiment


def rows_of(evaluation, name):
    lines = Path(evaluation["path"], f"rows/{name}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def log_of(evaluation):
    logs = sorted(Path(evaluation["path"]).parent.glob("logs/*"))
    return "".join(file.read_text() for file in logs)
