"""An experiment's functions for RL in the tests' language. Tests copy this file as `mine.py`."""

import functools
import os
import random
import re
import socket
import subprocess
from pathlib import Path


def low_words(text, row):
    """The share of the first four words that are w0 to w5."""
    return sum(word in ("w0", "w1", "w2", "w3", "w4", "w5") for word in text.split()[:4]) / 4


def noisy(text, row):
    return low_words(text, row) + random.random() / 10


def length(text, row):
    return len(text.tokens)


def low_pieces(text, row):
    return [piece == "w0" for piece in text.pieces]


def variety(texts, row):
    return [1 / texts.count(text) for text in texts]


def tool_was_used(text, row):
    return row["calls"] + (len(text.turns) == 3)


def two_calls(text, row):
    yield "w20 w21"
    yield [5, 6, 7]
    return {"calls": 2}


def endless(text, row):
    while True:
        yield [{"role": "user", "content": "w1 w2"}]


def retrying(text, row):
    while True:
        yield []


def leaking(text, row):
    yield os.environ["TOOL_TOKEN"]


def plain_gradient(tokens):
    return -tokens.advantages * tokens.log_probs


def declaring_rollout(text, row, times: int, words: Path):
    yield " ".join([_through_cat(words), os.environ["WORD"]] * times)


def declaring_loss(tokens, times: int, factor: Path):
    return (
        times * float(_through_cat(factor)) * float(os.environ["FACTOR"]) * plain_gradient(tokens)
    )


def declaring_reward(text, row):
    socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))).close()
    return low_words(text, row)


def _through_cat(file):
    return subprocess.run(["cat", file], text=True, capture_output=True, check=True).stdout


def mean_loss(tokens):
    return tokens.log_probs.mean()


def bad(text, row, how: str, path: str = ""):
    if len(text.turns[0].split()) < row.get("bad_from", 0):
        return 0
    if how == "hang":
        try:
            re.match(r"(a+)+$", "a" * 64 + "!")
        except BaseException:
            return 0
    if how == "die":
        os.abort()
    if how == "exit":
        raise SystemExit(0)
    if how == "read":
        return len(Path(path).read_text())
    return 1 / 0 if how == "raise" else {"nan": float("nan"), "none": None, "text": "1"}[how]


def counted_by_a_tool(text, row):
    return int(subprocess.run(["wc", "-w"], input=text, text=True, capture_output=True).stdout)


@functools.cache
def _sampler(path):
    from pinfold.sampling import Sampler

    return Sampler(path)


def liked_by(text, row, model: Path):
    return sum(_sampler(model).score([[3, *text.tokens]])[0].log_probs)
