"""Checkpoints and an export of a model of 202M parameters, in a process of their own.

Takes a folder that holds a tokenizer. Prints what it measured.
"""

import ctypes
import json
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import pinfold as pf
from pinfold.engines.engine import open_engine
from pinfold.store.checkpoints import CheckpointShelf
from pinfold.store.location import Location


def main(folder: Path) -> dict[str, object]:
    shape = {"layers": 12, "width": 1024, "mlp_width": 4096, "heads": 16, "kv_heads": 16}
    run = pf.Run(
        name="saved",
        model=pf.Transformer.from_dict(shape | {"vocab_size": 2845}),
        optimizer=pf.AdamW(lr=1e-3),
        data=pf.Data(train=pf.Source(path="unread"), tokenizer=f"{folder}/tokenizer"),
        train=pf.Training(steps=1, batch_size=1, seq_len=512),
    )
    with open_engine(run) as engine:
        engine.initialize()
        _fill_moments(engine)
        export = _added_bytes(lambda: _export(engine, run, folder / "hf"))
        rounds = [_save(engine, folder / str(number)) for number in range(3)]
    times = zip(("held_up", "whole", "processor"), zip(*rounds, strict=True), strict=True)
    return {"weights": 4.0 * run.parameters, "export": export, **dict(times)}


def _fill_moments(engine: Any) -> None:
    """Chunks that hold only zeros are never written."""
    import jax

    engine.state = jax.block_until_ready(
        jax.tree.map(lambda one: one + 1e-3 if one.ndim > 1 else one, engine.state)
    )


def _save(engine: Any, target: Path) -> tuple[float, float, float]:
    """Return the seconds until training goes on, until the checkpoint counts, and of a CPU."""
    started, used = time.perf_counter(), time.process_time()
    shelf = CheckpointShelf(Location.parse(target))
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
    from pinfold.data.tokens.tokenizer import Tokenizer
    from pinfold.models.export.verify import check_read_back, probe_tokens
    from pinfold.models.export.writer import write_export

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
    print(json.dumps(main(Path(sys.argv[1]))))
