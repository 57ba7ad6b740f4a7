"""The other side of `sft.py`: an SFT sweep with TRL and PEFT, in one process.

It runs in an environment of its own, in a folder that holds `order.json`. For each rate it leaves
a folder with the merged model, the adapter and the logged metrics.
"""

import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer


def main() -> None:
    order = json.loads(Path("order.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(order["base"])
    tokenizer.chat_template = order["template"]
    for number, rate in enumerate(order["rates"]):
        folder = Path(str(number))
        trainer = SFTTrainer(
            model=AutoModelForCausalLM.from_pretrained(order["base"], dtype=torch.float32),
            processing_class=tokenizer,
            peft_config=order["lora"] and LoraConfig(**order["lora"], task_type="CAUSAL_LM"),
            train_dataset=Dataset.from_list(order["train"]),
            eval_dataset=Dataset.from_list(order["validation"]),
            args=SFTConfig(
                output_dir=str(folder),
                learning_rate=rate,
                assistant_only_loss=True,
                use_cpu=True,
                bf16=False,
                gradient_checkpointing=False,
                lr_scheduler_type="cosine",
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                **order["settings"],
            ),
        )
        if order["first_adapter"]:
            set_peft_model_state_dict(trainer.model, load_file(order["first_adapter"]))
        trainer.train()
        trainer.evaluate()
        (folder / "log.json").write_text(json.dumps(trainer.state.log_history))
        model = trainer.model
        if order["lora"]:
            model.save_pretrained(folder / "adapter")
            model = model.merge_and_unload()
        model.save_pretrained(folder / "merged")
        tokenizer.save_pretrained(folder / "merged")


if __name__ == "__main__":
    main()
