from typing import Literal

import pinfold as pf

FINEWEB_EDU = "hf://datasets/HuggingFaceFW/fineweb-edu@87f09149ef4734204d70ed1d046ddc9ca3f2b8f9"
TOKENIZER = pf.missing("Pass --set data.tokenizer=hf://fla-hub/transformer-1.3B-100B@COMMIT.")
RECIPES = {"bf16": None, "fp4": "static_6", "fp4_fouroversix": "mse"}
ONE_BILLION = {"name": "1B", "model.width": 2048, "model.heads": 32, "model.mlp_width": 5632}


def runs(scale: pf.Scale, sample: Literal["10bt", "100bt"] = "100bt") -> list[pf.Run]:
    """Does Four Over Six bring NVFP4 training closer to bfloat16?

    --sample picks the part of FineWeb-Edu, and with it the token budget, of the full scale.
    """
    base = pf.Run(
        name="340M",
        model=pf.Transformer(
            layers=24, width=1024, mlp_width=2816, heads=16, vocab_size=32_000, norm_eps=1e-6
        ),
        torch=pf.Torch(task="recipe:Recipe", tolerance=0.02),
        optimizer=pf.AdamW(lr=1.2e-3, eps=1e-15, weight_decay=0.1, clip=1, skip_nonfinite=True),
        schedule=pf.Schedule(shape="linear", warmup=0, decay=0.15, floor=0.01),
        data=pf.Data(
            train=pf.Source(path=f"{FINEWEB_EDU}/sample/{sample.upper()}/*.parquet"),
            tokenizer=TOKENIZER,
        ),
        train=pf.Training(
            tokens={"10bt": 10**10, "100bt": 10**11}[sample],
            batch_size=16 * 8,
            seq_len=8192,
            seed=42,
            precision="bfloat16",
        ),
        checkpoints=pf.Checkpoints(every=1000, minutes=None, keep=None),
    )
    models = [base, base.override(ONE_BILLION)]
    if scale != "full":
        if sample != "100bt":
            raise pf.InputError("--sample goes with --scale full.")
        speeches = pf.Artifact(name="speeches", function="speeches:write_speeches")
        text = {f"data.{side}": speeches / f"{side}.jsonl" for side in ("train", "validation")}
        models = [base.override(text | LAPTOP | (SMOKE if scale == "smoke" else {}))]
    return [
        model.override({"name": f"{model.name}-{name}", "torch.options.rule": rule})
        for model in models
        for name, rule in RECIPES.items()
    ]


LAPTOP: dict[str, object] = {
    "name": "small",
    "model.layers": 3,
    "model.width": 128,
    "model.mlp_width": 352,
    "model.heads": 4,
    "model.vocab_size": 512,
    "torch.options.precise_blocks": 1,
    "torch.options.emulate_bfloat16": True,
    "data.tokenizer": "tokenizer",
    "train.steps": 300,
    "train.batch_size": 16,
    "train.seq_len": 128,
    "train.precision": "float32",
    "train.eval_rows": 256,
    "checkpoints.every": 100,
    "execution.gradient_checkpointing": False,
}
SMOKE: dict[str, object] = {
    "model.layers": 2,
    "model.width": 32,
    "model.mlp_width": 64,
    "train.steps": 8,
    "train.batch_size": 4,
    "train.eval_rows": 8,
    "execution.compile": False,
}

if __name__ == "__main__":
    pf.launch(runs)
