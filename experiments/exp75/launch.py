import runpy
from pathlib import Path

import pinfold as pf

# This pin predates the harness's own check of installed files and its install for an accelerator.
PROLOGUE = Path(__file__).parent / "../../shared/pin/prologue.py"

CORPUS = "hf://buckets/open-athena/MarinFold/data/document_structures/contacts_v1"
SAMPLE = "../../shared/data/contacts-v1-a75b3577"
TRAIN_SHA256 = "a75b3577832a0d1776be3ef0704799ae1c2732178baa6365e53a78d2fd131fa0"
VALIDATION_SHA256 = "19bc7d9d9a42f2df6e9cedb0181ee592a7ad8e9b25b4de5d95501e04813f5f96"


def runs(scale: pf.Scale) -> list[pf.Run]:
    """The 1.5B Qwen3 baseline on protein contacts. Frozen: its pin and lock never move."""
    run = pf.Run(
        name="baseline",
        model=pf.Transformer(
            layers=24,
            width=2048,
            mlp_width=8192,
            heads=32,
            kv_heads=8,
            vocab_size=2845,
            rope_theta=500_000,
            rope_scaling=pf.RopeScaling(),
        ),
        optimizer=pf.AdamW(lr=1e-3, weight_decay=0.2),
        schedule=pf.Schedule(warmup=0.1, floor=0.1),
        data=pf.Data(
            train=pf.Source(path=f"{CORPUS}/train", column="document", tokens=4_672_623_743),
            validation=pf.Source(path=f"{CORPUS}/val", column="document", tokens=47_780_004),
            tokenizer="tokenizer",
        ),
        # Eight epochs, as the published run counted them.
        train=pf.Training(
            steps=35_680, batch_size=128, seq_len=8192, precision="bfloat16", eval_every=500
        ),
    )
    return [run.override({"full": {}, "laptop": LAPTOP, "smoke": LAPTOP | SMOKE}[scale])]


LAPTOP: dict[str, object] = {
    "model.layers": 2,
    "model.width": 64,
    "model.mlp_width": 256,
    "model.heads": 2,
    "model.kv_heads": 1,
    "data.train.path": f"{SAMPLE}/train.jsonl.gz",
    "data.train.sha256": TRAIN_SHA256,
    "data.validation.path": f"{SAMPLE}/validation.jsonl.gz",
    "data.validation.sha256": VALIDATION_SHA256,
    "train.steps": 184,
    "train.batch_size": 1,
    "train.seq_len": 2048,
    "train.precision": "float32",
    "train.eval_every": 50,
    "checkpoints.every": 50,
    "execution.gradient_checkpointing": False,
}
SMOKE: dict[str, object] = {
    "train.steps": 12,
    "train.batch_size": 4,
    "train.seq_len": 128,
    "train.eval_every": 6,
    "train.eval_rows": 16,
    "checkpoints.every": 4,
}

if __name__ == "__main__":
    if PROLOGUE.exists():  # An archive has its packages with it.
        runpy.run_path(str(PROLOGUE))["prepare"](__file__)
    pf.launch(runs)
