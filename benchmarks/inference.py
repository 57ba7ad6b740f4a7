"""Scoring choices beside lm-evaluation-harness, and sampling beside transformers' `generate`.

All sides have SmolLM2-135M-Instruct in float32. torch and theirs run in exp5000's environment,
and the others in the repository's own. The text is from State of the Union addresses.
"""

import functools
import json
import math
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.corpora import speeches
from benchmarks.snapshots import snapshot
from benchmarks.timing import EXPERIMENT, Measure, take_turns, with_empty_cache
from pinfold.tools import uv_or_fail

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
_HOMES = {"torch": "exp5000", "theirs": "exp5000"}
_ENGINES = ("torch", "levanter")
_ROUNDS = 3


class Side(NamedTuple):
    seconds: float
    found: list[Any]
    peak: int
    """The process's peak memory, in the unit of `getrusage`."""


def once(side: str, kind: str, folder: Path, **order: Any) -> Side:
    (folder / "order.json").write_text(json.dumps(order | {"snapshot": str(snapshot(MODEL))}))
    script = str(Path(__file__).with_name("infer_once.py"))
    home = EXPERIMENT.with_name(_HOMES[side]) if side in _HOMES else EXPERIMENT.parents[1]
    # Given the script alone, uv would take the project that it lies in.
    command = ["run", "python", script, side, kind, str(folder), MODEL]
    if side in _HOMES:  # Ahead of the experiment's pin, so that all sides run the working copy.
        command[1:1] = ["--with-editable", str(EXPERIMENT.parents[1] / "lib")]
    printed = uv_or_fail(home, "run one side", *command)
    return Side(**json.loads(printed.splitlines()[-1]))


def passages(count: int, least: int, most: int, draws: random.Random) -> list[str]:
    words = " ".join(speeches()[-20:]).split()
    starts = (draws.randrange(len(words) - most) for _ in range(count))
    return [" ".join(words[at : at + draws.randint(least, most)]) for at in starts]


def choices(scratch: Path) -> Iterator[Measure]:
    """Questions of 10 to 35 words, each with four choices of 1 to 8."""
    for shots, count in ((0, 100), (5, 20)):
        folder, draws = with_empty_cache(scratch / str(shots)), random.Random(shots)
        rows = (
            {"question": text, "choices": passages(4, 1, 8, draws), "answer": draws.randrange(4)}
            for text in passages(count, 10, 35, draws)
        )
        (folder / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        tried = (once("theirs", "choices", folder, shots=shots, batch=size) for size in (4, 16))
        theirs, expected, _ = min(tried)
        for engine in ("torch", "levanter"):
            ours, found, _ = once(engine, "choices", folder, shots=shots)
            apart = np.abs(np.array(found) / expected - 1).max()
            print(f"{engine}: log-probabilities differ by at most {apart:.1e} of their size")
            name = f"{count} questions with {shots} shots on {engine}, against the harness"
            yield Measure(name, ours, theirs, "s", 1 / 1.5)


def samples(scratch: Path) -> Iterator[Measure]:
    """32 prompts of 10 to 35 words, as one batch, and 64 tokens for each."""
    order = {"prompts": passages(32, 10, 35, random.Random(0)), "sampling": {"max_tokens": 64}}
    yield from _against_generate(scratch, "32 greedy samples", order, 0.5, _ROUNDS)


def many_samples(scratch: Path) -> Iterator[Measure]:
    """8 prompts of 250 to 350 words, and 16 samples of 64 tokens for each, at temperature 1."""
    sampling = {"max_tokens": 64, "temperature": 1.0, "count": 16}
    order = {"prompts": passages(8, 250, 350, random.Random(0)), "sampling": sampling}
    yield from _against_generate(scratch, "16 samples of 8 long prompts", order, 0.33, 1)


def log_probs(scratch: Path) -> Iterator[Measure]:
    """The prompts of `samples`, at temperature 1. Levanter has compiled both before."""
    folder, prompts = with_empty_cache(scratch / "both"), passages(32, 10, 35, random.Random(0))

    def seconds(engine: str, keeps_them: bool) -> float:
        sampling = {"max_tokens": 64, "temperature": 1.0, "log_probs": keeps_them}
        return once(engine, "samples", folder, prompts=prompts, sampling=sampling).seconds

    seconds("levanter", True)
    for engine in _ENGINES:
        sides = (functools.partial(seconds, engine, keeps_them) for keeps_them in (True, False))
        kept, plain = take_turns(5, *sides)
        yield Measure(
            f"Samples with log-probabilities on {engine}, against none", kept, plain, "s", 1.05
        )


def sample_memory(scratch: Path) -> Iterator[Measure]:
    """100 and 1,000 prompts of 10 to 35 words, and 16 tokens for each, with log-probabilities."""
    folder, prompts = with_empty_cache(scratch / "both"), passages(1000, 10, 35, random.Random(0))
    sampling = {"max_tokens": 16, "temperature": 1.0, "log_probs": True}
    for engine in _ENGINES:
        few, many = (
            once(engine, "samples", folder, prompts=prompts[:count], sampling=sampling).peak / 2**20
            for count in (100, 1000)
        )
        yield Measure(f"Peak memory for ten times the rows on {engine}", many, few, "GiB", 1.2)


def _against_generate(
    scratch: Path, name: str, order: dict[str, Any], target: float, rounds: int
) -> Iterator[Measure]:
    """Time each side in turn. Levanter starts every round with nothing compiled."""
    servers = ["llama.cpp"] if shutil.which("llama-server") else []
    if not servers:
        print("llama.cpp is left out, since llama-server is not on the PATH")
    sides = ["theirs", *_ENGINES, "levanter, already compiled", *servers]
    results: dict[str, list[Side]] = {side: [] for side in sides}
    for number in range(rounds):
        folder = with_empty_cache(scratch / str(number))
        for side in sides:
            results[side].append(once(side.partition(",")[0], "samples", folder, **order))
    theirs = results.pop("theirs")
    for side, ours in results.items():
        if "temperature" not in order["sampling"]:
            same = sum(a == b for a, b in zip(ours[0].found, theirs[0].found, strict=True))
            print(f"{side}: {same} of {len(ours[0].found)} texts are those of transformers")
        times = ([one.seconds for one in each] for each in (ours, theirs))
        most = target if side in _ENGINES else math.inf
        yield Measure(f"{name} on {side}, against generate", next(times), next(times), "s", most)
