"""Take RL steps on a real engine, and keep their rollouts, weights, losses and gradients.

Its arguments are a JSON file of runs by name, and the folder to fill for `trl_replay.py`.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pinfold as pf
from pinfold.engines.engine import open_engine
from support import tiny


def gradient_of(engine, run):
    if run.engine_name == "torch":
        return {name: tensor.grad.numpy() for name, tensor in engine.model.inner.named_parameters()}
    from pinfold.engines.levanter.arrays import to_hugging_face

    return to_hugging_face(engine._pending[0])


def save(tensors, file):
    save_file({name: np.array(tensors[name], order="C") for name in tensors}, file)


def take_steps(run, folder):
    folder.mkdir()
    with open_engine(run) as engine:
        engine.initialize()
        add_gradient, sample = engine.add_gradient, engine.procedure._sample
        episodes, steps = [], itertools.count(1)

        def sampling(*arguments):
            groups = sample(*arguments)
            episodes.extend(episode for group in groups for episode in group)
            return groups

        def adding(batch):
            step = next(steps)
            save(engine.hugging_face_weights(), folder / f"weights-{step}.safetensors")
            observed = add_gradient(batch)
            save(gradient_of(engine, run), folder / f"gradient-{step}.safetensors")
            return observed

        engine.add_gradient, engine.procedure._sample = adding, sampling
        metrics = list(map(dict, engine.updates(tiny.prepared(run))))
    rollouts = [
        {"prompt": e.prompt.tokens, "tokens": e.own_tokens, "reward": e.rewards["rl.reward"]}
        for e in episodes
    ]
    (folder / "ours.json").write_text(json.dumps({"metrics": metrics, "rollouts": rollouts}))


if __name__ == "__main__":
    for name, settings in json.loads(Path(sys.argv[1]).read_text()).items():
        take_steps(pf.Run.from_dict(settings), Path(sys.argv[2], name))
