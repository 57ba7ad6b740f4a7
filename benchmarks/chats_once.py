"""One side of `chats.py`, from a file of chats to token ids with masks.

It runs in a folder that holds `order.json`, and writes `result.json`. Our imports and our packing
are on the clock, and TRL's are not.
"""

import hashlib
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

Result = tuple[float, Iterable[tuple[Any, Any]]]
"""A timed run returns the seconds that it took, and each chat's token ids and loss mask."""


def ours(chats: str, tokenizer: str, seq_len: int, in_one_process: bool = False) -> Result:
    started = time.perf_counter()
    import pinfold as pf
    from pinfold.data.sources.files import content_digest
    from pinfold.data.tokens import question_shards
    from pinfold.objectives.base import objective_of

    if in_one_process:  # A pool is killed when it is done, so nothing would learn its memory.
        vars(question_shards)["IN_PROCESS_BYTES"] = 2**30
    run = pf.Run(
        name="chats",
        model=pf.Transformer(layers=1, width=8, mlp_width=8, heads=1, vocab_size=49_152),
        sft=pf.Sft(),
        optimizer=pf.AdamW(lr=1e-3),
        data=pf.Data(train=pf.Source(path=chats), tokenizer=tokenizer, max_dropped=0.5),
        train=pf.Training(epochs=1, batch_size=1, seq_len=seq_len),
    )
    kept = objective_of(run).prepare({"train": content_digest(run.data.train)}).chats["train"].chats
    seconds = time.perf_counter() - started
    options = (kept.read([number])[0].options[0] for number in range(kept.rows))
    return seconds, ((option.tokens, option.scored) for option in options)


def trl(chats: str, tokenizer: str, seq_len: int, processes: int) -> Result:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49_152, num_hidden_layers=1, **sizes))
    settings = SFTConfig(
        "out",
        assistant_only_loss=True,
        max_length=seq_len,
        dataset_num_proc=processes if processes > 1 else None,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    started = time.perf_counter()
    # The file's own rules, which `AutoTokenizer` would build anew and otherwise.
    loaded = PreTrainedTokenizerFast.from_pretrained(tokenizer)
    loaded.chat_template = Path("template").read_text()
    rows = load_dataset("json", data_files=chats, split="train", cache_dir="cache")
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=loaded)
    seconds = time.perf_counter() - started
    return seconds, map(_with_mask, trainer.train_dataset)


def _with_mask(row: dict[str, list[int]]) -> tuple[Any, Any]:
    """Return a chat of TRL's without the line end after its last reply, which nothing scores."""
    is_scored = np.array(row["labels"]) != -100
    length = np.flatnonzero(is_scored)[-1] + 1
    return np.array(row["input_ids"][:length]), is_scored[:length]


def _peak_mib() -> float:
    """Return this process's peak memory. `getrusage` would count its parent's too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    side = globals()[sys.argv[1]]
    seconds, chats = side(**json.loads(Path("order.json").read_text()))
    peak_mib = _peak_mib()
    hasher = hashlib.sha256()
    for ids, is_scored in chats:
        hasher.update(np.where(is_scored, ~ids, ids).astype("<i8"))
    result = {"seconds": seconds, "peak_mib": peak_mib, "digest": hasher.hexdigest()}
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
