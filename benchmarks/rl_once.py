"""One side of `rl.py`: some steps of RL, in a folder that holds `order.json`.

It writes each step's seconds, the samples' mean length and the peak memory to `result.json`.
"""

import itertools
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any


def with_pinfold(order: dict[str, Any]) -> tuple[list[float], list[float], int]:
    import psutil

    import pinfold as pf
    from pinfold.data.sources.files import content_digest
    from pinfold.engines.engine import open_engine
    from pinfold.objectives.base import objective_of
    from pinfold.worker.environment import collect_garbage_rarely, keep_libraries_at_home

    keep_libraries_at_home()
    collect_garbage_rarely()
    sys.path.insert(0, str(Path.cwd()))
    run, ends, lengths = pf.Run.from_dict(order["run"]), [], []
    data = objective_of(run).prepare({"train": content_digest(run.data.train)})
    with open_engine(run) as engine:
        engine.initialize()
        ends.append(time.perf_counter())
        for metrics in engine.updates(data):
            ends.append(time.perf_counter())
            lengths.append(metrics["train/length"])
            rewards = sum(child.memory_info().rss for child in psutil.Process().children())
    return ends, lengths, rewards


def with_trl(order: dict[str, Any]) -> tuple[list[float], list[float], int]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    def letters(completions: list[Any], **_: Any) -> list[float]:
        return [float(turns[0]["content"].count("e")) for turns in completions]

    rows = [{"prompt": [{"role": "user", "content": text}]} for text in order["prompts"]]
    trainer = GRPOTrainer(
        model=order["snapshot"],
        reward_funcs=letters,
        train_dataset=Dataset.from_list(rows),
        callbacks=[Clock()],
        args=GRPOConfig(
            output_dir="trl",
            model_init_kwargs={"dtype": torch.float32},
            shuffle_dataset=False,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **order["settings"],
        ),
    )
    trainer.train()
    return ends, [row["completions/mean_length"] for row in trainer.state.log_history[:-1]], 0


if __name__ == "__main__":
    take_steps = with_trl if sys.argv[1] == "trl" else with_pinfold
    ends, lengths, other_bytes = take_steps(json.loads(Path("order.json").read_text()))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + other_bytes
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    Path("result.json").write_text(
        json.dumps({"seconds": seconds, "lengths": lengths, "peak": peak})
    )
