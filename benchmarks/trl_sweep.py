"""The other side of `dpo.py`: a LoRA-DPO sweep with TRL and PEFT, in one process.

It runs in an environment of its own, in a folder that holds `order.json`. For each rate it leaves
a folder with the merged model, the adapter, the first gradient and the logged metrics.
"""

import json
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer


class FirstGradient(TrainerCallback):
    def __init__(self, file: Path) -> None:
        self._file = file

    def on_pre_optimizer_step(self, _: Any, state: Any, __: Any, model: Any, **___: Any) -> None:
        if state.global_step == 0:
            found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            save_file(get_peft_model_state_dict(model, found), self._file)


class SweepTrainer(DPOTrainer):
    """TRL's own cache of the reference misses from one trainer to the next."""

    scored: ClassVar[dict[str, Dataset]] = {}

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        if name not in self.scored:
            self.scored[name] = super()._precompute_ref_logps(dataset, name, batch_size)
        return self.scored[name]


def main() -> None:
    order = json.loads(Path("order.json").read_text())
    start = Path(order["start"])
    tokenizer = AutoTokenizer.from_pretrained(start)
    tokenizer.eos_token = tokenizer.pad_token = order["end_of_turn"]

    def as_text(pair: dict[str, str]) -> dict[str, str]:
        # TRL closes plain text with the EOS. From messages it would also score the line break
        # that the template writes after the turn.
        turns = [{"role": "user", "content": pair["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        # And it lets the tokenizer add its own BOS to that.
        return pair | {"prompt": prompt.removeprefix(tokenizer.decode(tokenizer("")["input_ids"]))}

    train, validation = (
        Dataset.from_list(list(map(as_text, order[s]))) for s in ("train", "validation")
    )
    for number, rate in enumerate(order["rates"]):
        folder = Path(str(number))
        folder.mkdir()
        trainer = SweepTrainer(
            model=AutoModelForCausalLM.from_pretrained(order["base"], dtype=torch.float32),
            processing_class=tokenizer,
            peft_config=LoraConfig(**order["lora"]),
            train_dataset=train,
            eval_dataset=validation,
            callbacks=[FirstGradient(folder / "gradient.safetensors")],
            args=DPOConfig(
                output_dir=str(folder),
                learning_rate=rate,
                use_cpu=True,
                bf16=False,
                gradient_checkpointing=False,
                precompute_ref_log_probs=True,
                train_sampling_strategy="sequential",
                lr_scheduler_type="cosine",
                eval_strategy="steps",
                eval_on_start=True,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                **order["settings"],
            ),
        )
        set_peft_model_state_dict(
            trainer.model, load_file(start / "adapter/adapter_model.safetensors")
        )
        trainer.train()
        (folder / "log.json").write_text(json.dumps(trainer.state.log_history))
        trainer.model.save_pretrained(folder / "adapter")
        trainer.model.merge_and_unload().save_pretrained(folder / "merged")
        tokenizer.save_pretrained(folder / "merged")


if __name__ == "__main__":
    main()
