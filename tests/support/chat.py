"""A tiny chat model and pairs for it: the chosen reply repeats the prompt's last word."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, processors

import pinfold as pf
from support import tiny

TEMPLATE = (
    "{{ bos_token }} {% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
ROLES = ["system", "user", "assistant"]


def write_chat_tokenizer(folder, **config):
    """Its turns end in a token that is not its EOS, and it adds a BOS of its own to plain text."""
    config = {"chat_template": TEMPLATE, "bos_token": "<bos>", **config}
    tiny.write_tokenizer(folder, [*tiny.WORDS[:24], *ROLES, "<bos>", "<end>"], **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>", "<eos>", "<bos>", "<end>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 30)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def pairs(count, seed):
    draws, made = random.Random(seed), []
    for _ in range(count):
        words = draws.choices(tiny.WORDS[:12], k=draws.randint(3, 9))
        other = draws.choices(tiny.WORDS[12:24], k=draws.randint(1, 5))
        chosen = [words[-1]] * draws.randint(1, 5)
        made.append(
            {"prompt": " ".join(words), "chosen": " ".join(chosen), "rejected": " ".join(other)}
        )
    return made


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def dpo_run(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return tiny.tiny_run(folder).override(
        {
            "model.architecture": "llama",
            "data.train": write_rows(folder / "pairs.jsonl", pairs(24, seed=0)),
            "data.validation": write_rows(folder / "held_out.jsonl", pairs(7, seed=1)),
            "data.tokenizer": write_chat_tokenizer(folder / "chat"),
            "data.seed": 0,
            "optimizer.weight_decay": 0,
            "schedule.floor": None,
            "train.steps": 10,
            "train.evaluations": 3,
            "dpo": pf.Dpo(beta=0.3, lora=pf.Lora(rank=3, alpha=5)),
        }
    )


def chats(count, seed):
    """Of one round or two. A reply repeats its question's last word."""
    rounds = [
        [{"role": "user", "content": p["prompt"]}, {"role": "assistant", "content": p["chosen"]}]
        for p in pairs(2 * count, seed)
    ]
    return [{"messages": rounds[2 * n] + rounds[2 * n + 1] * (n % 3 == 0)} for n in range(count)]


def sft_run(folder):
    return dpo_run(folder).override(
        {
            "dpo": None,
            "sft": pf.Sft(),
            "data.train": write_rows(folder / "chats.jsonl", chats(30, seed=0)),
            "data.validation": write_rows(folder / "other_chats.jsonl", chats(7, seed=1)),
            "train.seq_len": 48,
        }
    )
