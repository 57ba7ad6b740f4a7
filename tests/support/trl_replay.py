"""Have TRL take two steps on the rollouts and at the weights that `rl_gradients.py` has kept.

It runs in an environment of its own, in a folder with `order.json` and a folder for each case.
"""

import json
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class AtOurWeights(TrainerCallback):
    def __init__(self, folder):
        self.folder = folder

    def on_step_begin(self, _, state, __, model, **___):
        weights = load_file(self.folder / f"weights-{state.global_step + 1}.safetensors")
        model.load_state_dict(weights)

    def on_pre_optimizer_step(self, _, state, __, model, **___):
        gradient = {name: tensor.grad for name, tensor in model.named_parameters()}
        save_file(gradient, self.folder / f"trl-gradient-{state.global_step + 1}.safetensors")


def replay(folder, model, settings):
    rollouts = json.loads((folder / "ours.json").read_text())["rollouts"]
    given = {
        "prompt_ids": [rollout["prompt"] for rollout in rollouts],
        "completion_ids": [rollout["tokens"] for rollout in rollouts],
        "logprobs": None,
    }
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token  # TRL takes a last padding token for an ending.
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=lambda **_: [rollout["reward"] for rollout in rollouts],
        rollout_func=lambda *_: given,
        train_dataset=Dataset.from_list([{"prompt": "w1"}] * len(rollouts)),
        callbacks=[AtOurWeights(folder)],
        args=GRPOConfig(
            output_dir=str(folder / "trl"),
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=len(rollouts),
            num_iterations=2,
            max_steps=2,
            max_grad_norm=0,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **settings,
        ),
    )
    trainer.train()
    (folder / "trl.json").write_text(json.dumps(trainer.state.log_history[:2]))


if __name__ == "__main__":
    order = json.loads(Path("order.json").read_text())
    for name, settings in order["cases"].items():
        replay(Path(name), order["model"], settings)
