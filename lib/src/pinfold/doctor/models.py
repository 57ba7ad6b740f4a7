"""The checks' runs, on a made-up language in which each word follows from the last."""

import itertools
import json
import random
from pathlib import Path

from pinfold.nodes.train.spec.data import Data
from pinfold.nodes.train.spec.execution import Checkpoints, Execution
from pinfold.nodes.train.spec.optimizer import AdamW
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.training import Training
from pinfold.spec.model import Transformer
from pinfold.spec.sources import Source

WARMUP_STEPS, TIMED_STEPS = 3, 6
_DOCUMENTS = 128
_VOCAB_SIZE = 2845
"""exp108's, with the padding and end tokens."""


def small_run(folder: Path, framework: str, platform: str, devices: int) -> Run:
    """Return a small run whose heads and sequence length suit every attention kernel."""
    width = 64 if platform == "cpu" else 256
    return Run(
        name="doctor",
        engine="torch" if framework == "torch" else None,
        model=Transformer(
            layers=2,
            width=width,
            mlp_width=4 * width,
            heads=width // 64,
            kv_heads=1,
            vocab_size=_VOCAB_SIZE,
        ),
        optimizer=AdamW(lr=3e-3),
        data=Data(train=Source(path=f"{folder}/train.jsonl"), tokenizer=f"{folder}/tokenizer"),
        train=Training(
            steps=40,
            batch_size=2 * devices,
            seq_len=128 if platform == "cpu" else 1024,
            precision="float32" if platform == "cpu" else "bfloat16",
        ),
        checkpoints=Checkpoints(every=10),
        execution=Execution(compile=framework != "torch"),
    )


def wide_run(folder: Path, framework: str, platform: str, devices: int) -> Run:
    """Return a run with four of exp108's layers at its width and length. A CPU gets small ones."""
    changes = {"execution.recompute": "elementwise", "execution.compile": True}
    run = small_run(folder, framework, platform, devices).override(changes)
    if platform == "cpu":
        return run
    sizes = {"layers": 4, "width": 2816, "mlp_width": 11264, "heads": 44, "kv_heads": 11}
    return run.override({f"model.{k}": size for k, size in sizes.items()} | {"train.seq_len": 8192})


def write_data(folder: Path, length: int, vocab_size: int = _VOCAB_SIZE) -> None:
    """Write a tokenizer, and documents of unequal lengths, of up to `length` tokens each.

    Equal lengths would hide a kernel that prepares itself anew for each arrangement of documents.
    """
    words, draws = [f"w{number}" for number in range(vocab_size - 2)], random.Random(0)
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", *words])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": words[-1]}
    files = {
        "tokenizer.json": {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}},
        "tokenizer_config.json": {"eos_token": "<eos>", "pad_token": "<pad>"},
    }
    (folder / "tokenizer").mkdir()
    for name, content in files.items():
        (folder / "tokenizer" / name).write_text(json.dumps(content))
    with (folder / "train.jsonl").open("w") as file:
        for _ in range(_DOCUMENTS):
            moves = draws.choices([1, 2], k=draws.randint(length // 8, length - 2))
            path = itertools.accumulate(moves, initial=draws.randrange(64))
            text = " ".join(words[at % 64] for at in path)
            print(json.dumps({"text": text}), file=file)
