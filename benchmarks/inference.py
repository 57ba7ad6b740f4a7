"""Scoring choices beside lm-evaluation-harness, and sampling beside transformers' `generate`.

All sides have SmolLM2-135M-Instruct in float32. torch and theirs run in exp5000's environment,
and Levanter in exp82's. The text is from State of the Union addresses.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpora import speeches
from benchmarks.snapshots import snapshot
from benchmarks.timing import EXPERIMENT, Measure, with_empty_cache
from pinfold.tools import uv_or_fail

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
_HOMES = {"torch": "exp5000", "levanter": "exp82", "theirs": "exp5000"}


def once(side: str, kind: str, folder: Path, **order: Any) -> tuple[float, list[Any]]:
    (folder / "order.json").write_text(json.dumps(order | {"snapshot": str(snapshot(MODEL))}))
    script = str(Path(__file__).with_name("infer_once.py"))
    home = EXPERIMENT.with_name(_HOMES[side])
    # Given the script alone, uv would take the project that it lies in.
    command = ["run", "python", script, side, kind, str(folder), MODEL]
    printed = uv_or_fail(home, "run one side", *command)
    said = json.loads(printed.splitlines()[-1])
    return said["seconds"], said["found"]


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
        theirs, expected = min(tried)
        for engine in ("torch", "levanter"):
            ours, found = once(engine, "choices", folder, shots=shots)
            apart = np.abs(np.array(found) / expected - 1).max()
            print(f"{engine}: log-probabilities differ by at most {apart:.1e} of their size")
            name = f"{count} questions with {shots} shots on {engine}, against the harness"
            yield Measure(name, ours, theirs, "s", 1 / 1.5)


def samples(scratch: Path) -> Iterator[Measure]:
    """32 prompts of 10 to 35 words, as one batch, and 64 tokens for each."""
    prompts = passages(32, 10, 35, random.Random(0))
    for how, drawing in {"greedy": {}, "top-p": {"temperature": 1.0, "top_p": 0.95}}.items():
        folder = with_empty_cache(scratch / how)
        order = {"prompts": prompts, "sampling": {"max_tokens": 64, **drawing}}
        theirs, expected = once("theirs", "samples", folder, **order)
        for engine in ("torch", "levanter", "levanter, already compiled"):
            ours, found = once(engine.partition(",")[0], "samples", folder, **order)
            if not drawing:
                same = sum(a == b for a, b in zip(found, expected, strict=True))
                print(f"{engine}: {same} of {len(prompts)} texts are those of transformers")
            yield Measure(f"{how} samples on {engine}, against generate", ours, theirs, "s", 1)
