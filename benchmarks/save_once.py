"""One side of `saving`: a model of 202M parameters, on whichever harness is first on the path.

Takes `release` or `today`, and a folder that holds a tokenizer. Prints what it measured.
"""

import ctypes
import importlib
import json
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import pinfold as pf


def main(side: str, folder: Path) -> dict[str, float]:
    shape = {"layers": 12, "width": 1024, "mlp_width": 4096, "heads": 16, "kv_heads": 16}
    run = pf.Run(
        name="saved",
        model=pf.Transformer.from_dict(shape | {"vocab_size": 2845}),
        optimizer=pf.AdamW(lr=1e-3),
        data=pf.Data(train=pf.Source(path="unread"), tokenizer=f"{folder}/tokenizer"),
        train=pf.Training(steps=1, batch_size=1, seq_len=512),
    )
    home = "pinfold.train.engine" if side == "release" else "pinfold.engines.engine"
    with importlib.import_module(home).open_engine(run) as engine:
        engine.initialize()
        _fill_moments(engine)
        found = {"weights": 4.0 * run.parameters}
        if side == "today":
            found["export"] = _added_bytes(lambda: _export(engine, run, folder / "hf"))
        times = [_save(engine, side, folder / f"{side}-{number}") for number in range(3)]
        found["held_up"], found["whole"], found["processor"] = map(min, zip(*times, strict=True))
    return found


def _fill_moments(engine: Any) -> None:
    """Chunks that hold only zeros are never written."""
    import jax

    engine.state = jax.block_until_ready(
        jax.tree.map(lambda one: one + 1e-3 if one.ndim > 1 else one, engine.state)
    )


def _save(engine: Any, side: str, target: Path) -> tuple[float, float, float]:
    """As each harness's loop does, in seconds: until training goes on, until it counts, of CPU."""
    started, used = time.perf_counter(), time.process_time()
    shelf = importlib.import_module("pinfold.store.checkpoints").CheckpointShelf(
        importlib.import_module("pinfold.store.location").Location.parse(target)
    )
    if side == "release":
        with shelf.saving(0, engine.weights_sha256()) as path:
            engine.save(path)
        held_up = time.perf_counter() - started
    else:
        with shelf.writing(0) as path:
            finish = engine.save(str(path))
            held_up = time.perf_counter() - started
            finish()
            sha256 = engine.saved_sha256(str(path))
        shelf.commit(0, sha256)
    found = held_up, time.perf_counter() - started, time.process_time() - used
    shelf.delete(0)
    return found


def _export(engine: Any, run: pf.Run, folder: Path) -> None:
    from pinfold.data.tokenizer import Tokenizer
    from pinfold.export.verify import check_read_back, probe_tokens
    from pinfold.export.writer import write_export

    tokenizer = Tokenizer.of(run.data)
    tokens = probe_tokens(tokenizer.size, run.train.seq_len)
    logits, _ = engine.logits(tokens), engine.weights_sha256()
    folder.mkdir()
    write_export(folder, run, tokenizer, engine.hugging_face_weights())
    check_read_back(folder, tokenizer, tokens, logits)


def _added_bytes(work: Callable[[], object]) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would reuse freed memory unseen.
    process = psutil.Process()
    before = process.memory_info().rss
    sizes, ended = [before], threading.Event()

    def watch() -> None:
        while not ended.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        ended.set()
    return float(max(sizes) - before)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], Path(sys.argv[2]))))
