"""Each RL loss and its gradient on both engines, held against TRL's on the same rollouts."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import pinfold as pf
from benchmarks.dpo import with_trl
from support import ROOT, tiny
from support.launching import call
from support.rl import rl_run
from support.torch_environments import python_of

pytestmark = pytest.mark.engine
_GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
CASES = {
    "grpo": (
        {"loss": "grpo", "kl": 0.1, "temperature": 0.7},
        {"loss_type": "grpo", "beta": 0.1, "temperature": 0.7},
    ),
    "dapo": (
        {"mask_cut": True, "max_tokens": 20},
        {"epsilon_high": 0.28, "mask_truncated_completions": True, "max_completion_length": 20},
    ),
    "dr_grpo": ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "cispo": ({"loss": "cispo", "clip_high": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    "gspo": (
        {"loss": "gspo", "clip": 0.3, "clip_high": 0.4},
        _GSPO | {"epsilon": 0.3, "epsilon_high": 0.4},
    ),
}
"""Each case pairs pinfold's settings for a loss with the settings that give it in TRL."""
ENGINES = {"levanter": {}, "torch": {"engine": "torch", "execution.compile": False}}


def test_losses_and_gradients_are_trls_in_a_first_step_and_in_a_reused_batch(tmp_path):
    tiny.write_data(tmp_path)
    run = rl_run(tmp_path, **{"data.tokenizer": str(tmp_path / "tokenizer"), "train.steps": 2})
    model = tiny.write_model(run.replace(rl=None), tmp_path / "model")
    # transformers would give the padding token's embedding no gradient, and this model writes it.
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token_id": None}))
    # One prompt at a time, so that our gradient is a sum over passes, and TRL's is not.
    changes = {"model": pf.pretrained(model), "rl.updates": 2, "execution.microbatch": 1}
    run = run.override({**changes, "optimizer.lr": 0.03, "rl.reward": "mine:noisy"})
    shutil.copy(ROOT / "tests/support/rewards.py", tmp_path / "mine.py")
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    for engine, python in {"levanter": sys.executable, "torch": python_of("exp46")}.items():
        runs = {
            f"{engine}-{name}": run.replace(rl=run.rl.replace(**ours)).override(ENGINES[engine])
            for name, (ours, _) in CASES.items()
        }
        (tmp_path / "runs.json").write_text(json.dumps({n: r.to_dict() for n, r in runs.items()}))
        command = [python, "-m", "support.rl_gradients", "runs.json", tmp_path]
        call(command, tmp_path, {"PYTHONPATH": path}).expect(0)
    usual = {"num_generations": 4, "max_completion_length": 6}
    cases = {f"{e}-{name}": usual | theirs for e in ENGINES for name, (_, theirs) in CASES.items()}
    (tmp_path / "order.json").write_text(json.dumps({"model": model, "cases": cases}))
    with_trl(tmp_path, str(ROOT / "tests/support/trl_replay.py"))

    for case in cases:
        folder = tmp_path / case
        ours = json.loads((folder / "ours.json").read_text())["metrics"]
        theirs = json.loads((folder / "trl.json").read_text())
        assert ours[0]["train/clipped"] == 0 < ours[1]["train/clipped"] < 1, case
        assert 0 < ours[0]["train/cut"] < 1 and ours[0]["train/sampler_gap"] < 1e-5, case
        for step in (1, 2):
            one, other = (
                np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
                for side in ("", "trl-")
                for tensors in [load_file(folder / f"{side}gradient-{step}.safetensors")]
            )
            losses = ours[step - 1]["train/loss"], theirs[step - 1]["loss"]
            apart = np.linalg.norm(one - other) / np.linalg.norm(other)
            print(f"{case}, step {step}: loss {losses[0] - losses[1]:.1e}, gradient {apart:.1e}")
            assert losses[0] == pytest.approx(losses[1], abs=1e-5) and apart < 1e-5, case
    first = json.loads((tmp_path / "torch-grpo/trl.json").read_text())[0]
    ours = json.loads((tmp_path / "torch-grpo/ours.json").read_text())["metrics"][0]
    assert ours["train/entropy"] == pytest.approx(first["entropy"], abs=1e-5)
