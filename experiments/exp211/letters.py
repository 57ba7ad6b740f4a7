"""A tokenizer with one token for each amino acid."""

import json
from pathlib import Path

from contactkit.residues import LETTERS, UNKNOWN
from tokenizers import Tokenizer, models, pre_tokenizers

END = "<eos>"


def write_tokenizer(out: Path) -> None:
    words = [END, "<unk>", UNKNOWN, *sorted(LETTERS.values())]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
