import os
from collections.abc import Sequence
from typing import Literal

import pinfold as pf

CORPUS = "hf://buckets/open-athena/MarinFold/data/document_structures/contacts_v1"
SAMPLE = "../../shared/data/contacts-v1-a75b3577"
TRAIN_SHA256 = "a75b3577832a0d1776be3ef0704799ae1c2732178baa6365e53a78d2fd131fa0"
VALIDATION_SHA256 = "19bc7d9d9a42f2df6e9cedb0181ee592a7ad8e9b25b4de5d95501e04813f5f96"


def runs(
    scale: pf.Scale,
    variant: Literal["wide", "deep"] = "wide",
    published_loss: bool = False,
    full_width: bool = False,
    structures: str | None = None,
    identity: float = 0.5,
    redraw: bool = False,
    search: bool = False,
) -> Sequence[pf.Node]:
    """Does a 3B Qwen3 model protein contacts better than exp75's 1.5B one?

    --variant deep is the 48-layer model that proved unstable. --published-loss counts padding in
    the loss, as the published runs did, and reports the loss both ways. --full-width gives the
    laptop scale the published width, length and precision, to time kernels on one GPU.
    --structures makes the corpus from a folder of PDB or mmCIF files, and --identity says how alike
    two of its chains must be to stay on one side of the split. --redraw gives each document a new
    start position and order every epoch. --search looks for the best learning rate, starting from
    the three published ones.
    """
    layers, width = {"wide": (24, 2816), "deep": (48, 2048)}[variant]
    run = pf.Run(
        name=variant,
        model=pf.Transformer(
            layers=layers,
            width=width,
            mlp_width=4 * width,
            heads=width // 64,
            kv_heads=width // 256,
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
            packing="in_order" if published_loss else "best_fit",
        ),
        train=pf.Training(
            epochs=16,
            batch_size=128,
            seq_len=8192,
            precision="bfloat16",
            eval_every=500,
            count_padding=published_loss,
        ),
    )
    if scale != "full":
        run = run.override(LAPTOP | {"model.layers": layers // 12} | ({} if full_width else NARROW))
    if scale == "smoke":
        run = run.override(SMOKE)
    if redraw:
        run = run.override({"name": f"{variant}-redrawn", "data.transform": "redraw:redraw"})
    if structures is not None:
        corpus = pf.Artifact(
            name="corpus",
            function="make_corpus:write_corpus",
            inputs={
                "structures": structures if "://" in structures else os.path.abspath(structures)
            },
            options={"identity": identity},
        )
        sides = ("train", "validation")
        run = run.override({f"data.{side}": corpus / f"{side}.jsonl.gz" for side in sides})
    elif identity != 0.5:
        raise pf.InputError("--identity goes with --structures.")
    if search:
        rates = pf.Geometric(start=1e-3, factor=2)
        return [pf.search(run, {"optimizer.lr": rates}, name=run.name, max_runs=12)]
    return pf.sweep(run, {"optimizer.lr": [5e-4, 1e-3, 2e-3]})


NARROW: dict[str, object] = {
    "model.width": 64,
    "model.mlp_width": 256,
    "model.heads": 2,
    "model.kv_heads": 1,
    "train.seq_len": 2048,
    "train.precision": "float32",
}
LAPTOP: dict[str, object] = {
    "data.train.path": f"{SAMPLE}/train.jsonl.gz",
    "data.train.sha256": TRAIN_SHA256,
    "data.validation.path": f"{SAMPLE}/validation.jsonl.gz",
    "data.validation.sha256": VALIDATION_SHA256,
    "train.epochs": 0.6,
    "train.batch_size": 1,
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
    pf.launch(runs)
