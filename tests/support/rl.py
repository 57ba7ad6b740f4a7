"""A tiny run of reinforcement learning, and an experiment that launches it."""

import shutil
from pathlib import Path

import pinfold as pf
from support import chat, tiny
from support.launching import Experiment


def rl_run(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    rows = [{"prompt": pair["prompt"]} for pair in chat.pairs(24, seed=3)]
    return tiny.tiny_run(folder).override(
        {
            "data.train": chat.write_rows(folder / "prompts.jsonl", rows[4:]),
            "data.validation": chat.write_rows(folder / "held_out.jsonl", rows[:4]),
            "data.tokenizer": chat.write_chat_tokenizer(folder / "chat"),
            "optimizer.weight_decay": 0,
            "schedule": pf.Schedule(shape="constant", warmup=0),
            "rl": pf.Rl(reward="mine:low_words", group_size=4, max_tokens=6),
            **changes,
        }
    )


def rl_experiment(folder, framework="numpy", run=None, **changes):
    experiment = Experiment.create(folder, run or rl_run(folder, **changes), framework)
    shutil.copy(Path(__file__).with_name("rewards.py"), folder / "mine.py")
    if framework == "numpy":
        # In one module, since the guard takes any other for the experiment's own code.
        learner = Path(__file__).with_name("numpy_learner.py").read_text()
        with (folder / "numpy_engine.py").open("a") as engine:
            engine.write(learner.replace("from numpy_engine import NumpyEngine", ""))
    return experiment
