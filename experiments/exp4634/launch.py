import os
from typing import Literal

import pinfold as pf

SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
PAIRS = pf.missing("The published pairs, Bloom SpecEval v2, are private. Pass --data PATH.")
MARIN = pf.missing(
    "The published runs name no commit of marin-community/marin-8b-instruct. Pick one, and pass "
    "--model hf://marin-community/marin-8b-instruct@COMMIT."
)
LORA_RATES = [1e-6, 2.5e-6, 3.75e-6, 4.5e-6, 5e-6, 6.25e-6, 7.5e-6, 8.75e-6, 1e-5]


def runs(
    scale: pf.Scale,
    data: str | None = None,
    model: str | None = None,
    method: Literal["lora", "full"] | None = None,
    seeds: tuple[int, ...] = (),
) -> list[pf.Run]:
    """Which learning rate suits LoRA-DPO, and does it match full DPO?

    --data takes your own preference pairs, and holds a tenth out. --model takes another chat
    model: a folder, or hf://OWNER/MODEL@COMMIT. Below the full scale, the method is lora.
    """
    run = pf.Run(
        name="lora",
        model=pf.Transformer(
            architecture="llama",
            weights=MARIN,
            layers=32,
            width=4096,
            mlp_width=14336,
            heads=32,
            kv_heads=8,
            vocab_size=128_256,
            rope_theta=500_000,
            rope_scaling=pf.RopeScaling(),
        ),
        optimizer=pf.AdamW(lr=5e-7, weight_decay=0),
        schedule=pf.Schedule(warmup=0.1),
        data=pf.Data(
            train=pf.Source(path=PAIRS, pairs=108_765),
            validation=pf.Source(path=PAIRS, pairs=2_606),
            tokenizer=MARIN,
        ),
        train=pf.Training(epochs=1, batch_size=64, seq_len=4096, precision="bfloat16"),
        dpo=pf.Dpo(beta=0.1, lora=pf.Lora(rank=64, alpha=64), one_per_prompt=True),
        checkpoints=pf.Checkpoints(every=200, export_every=200),
    )
    if scale != "full":
        run = run.override(LAPTOP | (SMOKE if scale == "smoke" else {}))
    if model := model or (SMOLLM if scale == "laptop" else None):
        model = from_here(model)
        run = run.override({"model": pf.pretrained(model), "data.tokenizer": model})
    if data:
        own = {"data.train": from_here(data), "data.validation": None, "dpo.holdout": 0.1}
        run = run.override(own)

    full = run.override({"name": "full", "dpo.lora": None})
    if scale != "full":
        rates = [3e-4, 1e-3, 3e-3] if scale == "laptop" else [1e-2, 3e-2]
        base, rates = (full, [r / 20 for r in rates]) if method == "full" else (run, rates)
        return pf.sweep(base, {"optimizer.lr": rates, "data.seed": seeds or [0]})
    original = full.override({"name": "full-batch128", "train.batch_size": 128})
    grid = {"dpo.beta": [0.1, 0.01], "optimizer.lr": [5e-7, 7.5e-7]}
    every = [
        *pf.sweep(run, {"optimizer.lr": LORA_RATES, "data.seed": seeds or [0, 2]}),
        *pf.sweep(full, {"optimizer.lr": [5e-7], "data.seed": seeds or [0, 1, 2]}),
        *pf.sweep(original, {**grid, "data.seed": seeds or [0, 1, 2]}),
    ]
    return [one for one in every if one.name.startswith(method or "")]


def from_here(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


LAPTOP: dict[str, object] = {
    "data.train": "data/train.jsonl",
    "data.validation": "data/validation.jsonl",
    "train.batch_size": 8,
    "train.seq_len": 512,
    "train.precision": "float32",
    "train.eval_rows": 64,
    "dpo.lora": pf.Lora(rank=16),
    "checkpoints.export_every": None,
    "execution.gradient_checkpointing": False,
}
SMOKE: dict[str, object] = {
    "model": pf.Transformer(
        architecture="llama", layers=2, width=32, mlp_width=96, heads=4, kv_heads=2, vocab_size=512
    ),
    "data.tokenizer": "tokenizer",
    "train.seq_len": 1024,
    "checkpoints.every": 6,
}

if __name__ == "__main__":
    pf.launch(runs)
