"""A step of RL on all the weights of SmolLM2-135M-Instruct, beside TRL's `GRPOTrainer`.

Both sides take the same 4 chat prompts a step, and draw 8 samples of up to 32 tokens for each. The
prompts ask for long texts, so nearly all samples have that length. The first step, which compiles
and warms up, is left out. It is measured without a reference model, and with a KL term.
"""

import json
import os
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pinfold as pf
from benchmarks.dpo import TUNED_MALLOC, with_trl
from benchmarks.inference import passages
from benchmarks.sft import ROOT, SMOLLM
from benchmarks.snapshots import snapshot
from benchmarks.timing import Measure, with_empty_cache
from pinfold.data.batching.rows import batch_rows
from pinfold.machine import TUNED_HEAP
from pinfold.tools import uv_or_fail

_STEPS, _PROMPTS, _SAMPLES, _TOKENS = 6, 4, 8, 32
_SCRIPT = str(Path(__file__).with_name("rl_once.py"))
_ENGINES = {
    "torch": (ROOT / "experiments/exp46", {"engine": "torch", "execution.compile": False}, 0.5),
    "levanter": (ROOT, {}, 0.75),
}
"""Each engine maps to the project whose environment it runs in, its settings and its target."""


def _run(folder: Path, prompts: list[str], kl: float) -> pf.Run:
    (folder / "mine.py").write_text('def letters(text, row):\n    return text.count("e")\n')
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": p}) + "\n" for p in prompts)
    )
    rl = pf.Rl(reward=pf.Reward(function="mine:letters"), group_size=_SAMPLES, max_tokens=_TOKENS)
    return pf.Run(
        name="rl",
        model=pf.pretrained(SMOLLM),
        rl=rl.replace(chat=True, kl=kl, log_kl=bool(kl)),
        optimizer=pf.AdamW(lr=1e-6, weight_decay=0),
        data=pf.Data(train=pf.Source(path=str(folder / "prompts.jsonl")), tokenizer=SMOLLM),
        train=pf.Training(steps=_STEPS, batch_size=_PROMPTS, seq_len=128),
        execution=pf.Execution(gradient_checkpointing=False),
    )


def with_pinfold(folder: Path, prompts: list[str], kl: float, engine: str) -> dict[str, Any]:
    home, changes, _ = _ENGINES[engine]
    run = _run(with_empty_cache(folder), prompts, kl).override(changes)
    (folder / "order.json").write_text(json.dumps({"run": run.to_dict()}))
    # Ahead of the experiment's pin, so that both engines run the working copy.
    working_copy = [] if home == ROOT else ["--with-editable", str(ROOT / "lib")]
    command = ["run", "--project", str(home), *working_copy, "python", "-P", _SCRIPT, engine]
    with mock.patch.dict(os.environ, TUNED_HEAP):  # As a launcher starts its worker.
        uv_or_fail(folder, "run one side", *command)
    return _result(folder, engine)


def beside_us(folder: Path, prompts: list[str], kl: float) -> dict[str, Any]:
    folder.mkdir(parents=True)
    seen = (batch_rows(len(prompts), _PROMPTS, 0, step) for step in range(_STEPS))
    settings = {
        "max_steps": _STEPS,
        "num_generations": _SAMPLES,
        "max_completion_length": _TOKENS,
        "per_device_train_batch_size": _SAMPLES,
        "gradient_accumulation_steps": _PROMPTS,
        "beta": kl,
    }
    order = {"snapshot": str(snapshot(SMOLLM)), "settings": settings}
    in_our_order = [prompts[row] for rows in seen for row in rows]
    (folder / "order.json").write_text(json.dumps(order | {"prompts": in_our_order}))
    with mock.patch.dict(os.environ, TUNED_MALLOC):
        with_trl(folder, _SCRIPT, "trl")
    return _result(folder, "TRL")


def _result(folder: Path, side: str) -> dict[str, Any]:
    result = dict(json.loads((folder / "result.json").read_text()))
    length, steps = statistics.fmean(result["lengths"]), result["seconds"]
    print(
        f"{side}: {length:.1f} tokens a sample; seconds:", *(f"{s:.1f}" for s in steps), flush=True
    )
    return result


def the_prompts() -> list[str]:
    openings = passages(_STEPS * _PROMPTS, 8, 16, random.Random(0))
    return [f"Write a long speech that has these words: {opening}" for opening in openings]


def step(scratch: Path) -> Iterator[Measure]:
    prompts = the_prompts()
    for kl in (0, 0.04):
        theirs = beside_us(scratch / f"trl-{kl}", prompts, kl)
        for engine, (*_, target) in _ENGINES.items():
            ours = with_pinfold(scratch / f"{engine}-{kl}", prompts, kl, engine)
            name = f"An RL step on {engine}, {'with' if kl else 'without'} a KL term, against TRL"
            yield Measure(name, ours["seconds"][1:], theirs["seconds"][1:], "s", target)
            yield Measure(
                f"{name}: peak memory", ours["peak"] / 2**30, theirs["peak"] / 2**30, "GiB", 1
            )
