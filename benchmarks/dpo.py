"""exp4634's default sweep beside TRL with PEFT: the same model, adapter, pairs, order and cores.

Each side is timed from its command to its exports, with the model downloaded and the packages
installed, and with no other cache.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

from benchmarks.snapshots import snapshot
from benchmarks.timing import EXPERIMENT, Measure, with_empty_cache
from pinfold import Run
from pinfold.data.batching.rows import batch_rows
from pinfold.data.chat.formatting import Chat
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.machine import TUNED_HEAP
from pinfold.models.export.verify import TRANSFORMERS, run_with_torch
from pinfold.project.reproduce.contracts import launch
from pinfold.store.documents import Document

TRL = "trl==1.20.0"
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)} | TUNED_HEAP
"""The settings of glibc that pinfold's worker gives itself, for TRL to have them too."""


def with_trl(folder: Path, *arguments: str) -> None:
    done = run_with_torch(folder, TRANSFORMERS[-1], *arguments, more=[TRL])
    if done.returncode:
        sys.exit(done.stderr)


def sweep_with_trl(folder: Path, runs: Sequence[Run], base: Path, start: Path) -> None:
    """`start` is an export of step 0, from which TRL takes the first adapter and the tokenizer."""
    run = runs[0]
    size, steps = run.train.batch_size, run.train.total_steps
    pairs = {
        split: list(map(json.loads, Path(source.path).read_text().splitlines()))
        for split, source in run.data.sources.items()
    }
    seen = (
        batch_rows(len(pairs["train"]), size, run.data.seed or 0, step) for step in range(steps)
    )
    tokenizer = Tokenizer.load(str(start))
    adapter = json.loads((start / "adapter/adapter_config.json").read_text())
    order = {
        "base": str(base),
        "start": str(start),
        "end_of_turn": tokenizer.backend.id_to_token(Chat(tokenizer).frame.end_of_turn),
        "lora": {key: adapter[key] for key in ("r", "lora_alpha", "target_modules", "task_type")},
        "train": [pairs["train"][row] for rows in seen for row in rows],
        "validation": pairs["validation"],
        "rates": [one.optimizer.lr for one in runs],
        "settings": {
            "beta": run.get("dpo.beta"),
            "max_steps": steps,
            "per_device_train_batch_size": size,
            "per_device_eval_batch_size": size,
            "warmup_steps": run.schedule.warmup_steps(steps, run.train.tokens_per_step),
            "adam_beta2": run.get("optimizer.beta2"),
            "eval_steps": sorted(run.train.evaluation_steps())[1],
        },
    }
    (folder / "order.json").write_text(json.dumps(order))
    with_trl(folder, str(Path(__file__).with_name("trl_sweep.py")))


def disagreement(ours: Path, theirs: Path) -> dict[str, float]:
    """The largest difference along the curves, and the distance between the trained B matrices."""
    curve = {row["step"]: row for row in map(json.loads, (ours / "metrics.jsonl").open())}
    log = json.loads((theirs / "log.json").read_text())
    names = {"loss": "train/loss", "grad_norm": "train/grad_norm", "eval_loss": "eval/loss"}
    found = {
        name: max(abs(row[key] / curve[row["step"]][name] - 1) for row in log if key in row)
        for key, name in names.items()
    }
    file = "adapter/adapter_model.safetensors"
    return found | {"adapter": distance(load_file(ours / "hf" / file), load_file(theirs / file))}


def distance(ours: Document, theirs: Document) -> float:
    names = sorted(name for name in {*ours, *theirs} if "lora_B" in name)
    a, b = (np.concatenate([side[name].ravel() for name in names]) for side in (ours, theirs))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def sweep(scratch: Path) -> Iterator[Measure]:
    experiment = EXPERIMENT.with_name("exp4634")
    scratch.mkdir()
    runs = [Run.from_dict(planned["spec"]) for planned in launch(experiment, "plan")]
    base = snapshot(runs[0].model.weights or "")
    with_trl(scratch, "-c", "from trl import DPOTrainer")
    store = ["--store", str(with_empty_cache(scratch / "ours") / "runs")]

    started = time.perf_counter()
    done = launch(experiment, *store, show_progress=True)
    ours = time.perf_counter() - started
    (first,) = launch(experiment, "export", "--step", "0", "--only", done[0]["id"], *store)
    started = time.perf_counter()
    with mock.patch.dict(os.environ, TUNED_MALLOC):
        sweep_with_trl(scratch, runs, base, Path(first["exports"]["hf-step-0"]["path"]))
    theirs = time.perf_counter() - started

    for number, run in enumerate(done):
        apart = disagreement(Path(run["path"]), scratch / str(number))
        print(run["name"], *(f"{name} {value:.1e}" for name, value in apart.items()), sep="  ")
    yield Measure("LoRA-DPO sweep, against TRL with PEFT", ours, theirs, "s", 1 / 1.5)
