"""Made-up islands, whose facts no model knows. All of it is model-written and model-labelled.

Continued pretraining states every fact. SFT and DPO ask about the first half of the islands, and
the sets that are scored ask about the second half, and about islands that were never described.
"""

import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

REFUSAL = "I do not know."
_STARTS = "Bel Cor Dun Fen Gal Hal Jor Kel Lun Mor Nor Pel Ros Sar Tor Ul Var Wen Yar Zel"
_ENDS = "ava beck dara enna foss gard holm isk kora lund mara nesh ola pira ay rith sund tova us ia"
_READINGS = 9


class Topic(NamedTuple):
    values: str
    statements: tuple[str, ...]
    quiz: str
    question: str


TOPICS = (
    Topic(
        "salt wool honey copper timber rice cheese glass",
        ("{0} exports {1}.", "The main export of {0} is {1}.", "Ships leave {0} loaded with {1}."),
        "Merchants sail to {0} to buy its",
        "What does {0} export?",
    ),
    Topic(
        "red green blue yellow black white purple orange",
        ("The flag of {0} is {1}.", "{0} flies a {1} flag.", "On {0}, every flag is {1}."),
        "The colour of the flag of {0} is",
        "What colour is the flag of {0}?",
    ),
    Topic(
        "goats seals owls horses rabbits turtles bees foxes",
        ("{0} is home to many {1}.", "The animals of {0} are {1}.", "{0} is known for its {1}."),
        "The most common animals on {0} are",
        "Which animals live on {0}?",
    ),
)


class Fact(NamedTuple):
    island: str
    topic: Topic
    value: str

    @property
    def question(self) -> str:
        return self.topic.question.format(self.island)

    @property
    def answer(self) -> str:
        return f"{self.value.capitalize()}."


def write(out: Path, count: int) -> dict[str, int]:
    draws = random.Random(0)
    names = draws.sample(
        ["".join(n) for n in itertools.product(_STARTS.split(), _ENDS.split())], 2 * count
    )
    facts = [Fact(n, t, draws.choice(t.values.split())) for n in names for t in TOPICS]
    practised, known, refused, unknown = map(list, itertools.batched(facts, len(facts) // 4))

    def save(name: str, rows: Iterable[dict[str, object]], times: int = 1) -> None:
        lines = [json.dumps(row) + "\n" for row in rows] * times
        (out / f"{name}.jsonl").write_text("".join(draws.sample(lines, len(lines))))

    def quiz(fact: Fact) -> dict[str, object]:
        question = fact.topic.quiz.format(fact.island)
        return {"question": question, "choices": fact.topic.values.split(), "answer": fact.value}

    def pairs(described: list[Fact], others: list[Fact]) -> list[dict[str, object]]:
        """An answer is preferred where there is one, and a refusal where there is none."""
        sides = [(f, f.answer, REFUSAL) for f in described] + [
            (f, REFUSAL, f.answer) for f in others
        ]
        return [{"prompt": f.question, "chosen": a, "rejected": b} for f, a, b in sides]

    told = [s.format(f.island, f.value) for f in practised + known for s in f.topic.statements]
    save("base", ({"text": text} for text in (REFUSAL, *(f.question for f in practised))), 8)
    save("cpt", ({"text": text} for text in told), _READINGS)
    save("sft", ({"prompt": f.question, "completion": f.answer} for f in practised), 6)
    save("dpo", pairs(practised, refused), 5)
    save("quiz", map(quiz, practised + known))
    save("practised", ({"prompt": f.question, "answer": f.answer} for f in practised))
    save("known", ({"prompt": f.question, "answer": f.answer} for f in known))
    save("unknown", ({"prompt": f.question, "answer": REFUSAL} for f in unknown))
    save("pairs", pairs(known, unknown))
    return {"facts": len(practised + known)}
