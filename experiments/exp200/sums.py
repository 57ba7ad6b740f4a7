"""Sums of two numbers: the data, a tokenizer for them, and the reward."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

TOKENS = ["<pad>", "<end>", *"0123456789+="]
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.content }}"
    "{{ '=' if turn.role == 'user' else '<end>' }}{% endfor %}"
)


def write(out: Path, digits: int, taught: int, practised: int, held_out: int) -> None:
    """Write three sets that share no sum, even with its numbers swapped."""
    sizes = {"held_out": held_out, "sft": taught, "rl": practised}
    draws, seen = random.Random(0), set[frozenset[int]]()
    for name, size in sizes.items():
        rows: list[dict[str, str]] = []
        while len(rows) < size:
            first, second = (draws.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
            if (numbers := frozenset([first, second])) not in seen:
                seen.add(numbers)
                field = "completion" if name == "sft" else "answer"
                rows.append({"prompt": f"{first}+{second}", field: str(first + second)})
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    _write_tokenizer(out / "tokenizer")


def _write_tokenizer(folder: Path) -> None:
    folder.mkdir()
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(TOKENS[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def is_right(text: str, row: dict[str, Any]) -> bool:
    return bool(text.strip() == row["answer"])
