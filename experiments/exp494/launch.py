from collections.abc import Sequence
from typing import Literal

import pinfold as pf

OLMO_MIX = pf.missing("Stage OLMo-mix-0925, or your own text, and pass --set data.train=URL.")
DOLMA2 = "hf://allenai/dolma2-tokenizer@5292e5d6c0f40b67cc765fe41bec991cf4345b5c"
# fmt: off
#   label   width  layers  heads    MLP  microbatch in 4,096 tokens an H100
OLMO3 = [
    ("190M",  768,     12,    12,  3072, 16),
    ("370M", 1024,     16,    16,  4096, 12),
    ("600M", 1280,     16,    16,  5120, 10),
    ("760M", 1536,     16,    16,  6144, 10),
    ("1B",   2048,     16,    16,  8192,  8),
    ("3B",   3328,     16,    16, 13312,  4),
    ("7B",   4096,     32,    32, 11008,  2),
    ("13B",  5120,     40,    40, 13824,  2),
]
# fmt: on
SMALL_WIDTHS = {"17k": 16, "31k": 24, "49k": 32, "72k": 40, "130k": 56}


def runs(
    scale: pf.Scale,
    multiple: float | None = None,
    max_devices: int = 64,
    gpu: Literal["h100", "b200"] = "h100",
    length: Literal["2048", "4096", "8192"] = "8192",
    optimizer: Literal["adamw", "muon"] = "adamw",
    settle: bool = False,
    seeds: int = 5,
) -> Sequence[pf.Node]:
    """OLMo 3's model ladder: do the small rungs predict the next one?

    --multiple is the duration in Chinchilla multiples: 4 at the full scale, else 2. Raise it, and
    each rung goes on from where it ended. --optimizer muon makes a second ladder, olmo3-muon, with
    the same rates and decay. --settle tunes both optimizers on the smallest rung, and compares them
    over --seeds. The other options shape the full scale's batches.
    """
    if not settle:
        if seeds != 5:
            raise pf.InputError("--seeds goes with --settle.")
        return ladder(scale, multiple, max_devices, gpu, length, optimizer)
    tuned = {}
    for name in ("adamw", "muon"):
        smallest = ladder(scale, multiple, max_devices, gpu, length, name)[0]
        axes = {
            "optimizer.lr": pf.Geometric(start=float(f"{smallest.optimizer.lr:.0e}"), factor=2),
            "optimizer.weight_decay": pf.Geometric(start=0.1, factor=4),
        }
        # Without its rung's label, so that `pinfold fit` takes no trial for a part of the ladder.
        tuned[name] = pf.search(smallest.replace(rung=None), axes, name=name, max_runs=30)
    adamw, muon = tuned.values()
    return [pf.compare(name="verdict", baseline=adamw, candidate=muon, seeds=seeds)]


def ladder(
    scale: pf.Scale, multiple: float | None, max_devices: int, gpu: str, length: str, optimizer: str
) -> list[pf.Run]:
    base = pf.Run(
        name="olmo3",
        model=pf.Transformer(
            architecture="olmo3",
            layers=12,
            width=768,
            mlp_width=3072,
            heads=12,
            vocab_size=100_352,
            norm_eps=1e-6,
            rope_theta=500_000,
            sliding_window=4096,
        ),
        optimizer=pf.AdamW(lr=1e-3, weight_decay=0.1, skip_outliers=128),
        data=pf.Data(train=pf.Source(path=OLMO_MIX), tokenizer=DOLMA2, packing="chunks"),
        train=pf.Training(
            steps=1, batch_size=1, seq_len=int(length), seed=42, precision="bfloat16", z_loss=1e-5
        ),
        checkpoints=pf.Checkpoints(every=1000, keep=1),
    )
    if optimizer == "muon":
        muon = pf.Muon(lr=1e-3, scaling="match_adamw", weight_decay=0.1, skip_outliers=128)
        base = base.replace(name="olmo3-muon", optimizer=muon)
    if scale == "full":
        sizes = [
            pf.Size(
                label=label,
                width=width,
                layers=layers,
                heads=heads,
                mlp_width=mlp_width,
                microbatch_tokens=microbatch * 4096 * (2 if gpu == "b200" else 1),
                min_devices=32 if label == "13B" else 8,
            )
            for label, width, layers, heads, mlp_width, microbatch in OLMO3
        ]
        return pf.ladder(
            base, sizes, pf.wsds_rule(4 if multiple is None else multiple, max_devices)
        )

    if (max_devices, gpu, length) != (64, "h100", "8192"):
        raise pf.InputError("--max-devices, --gpu and --length go with --scale full.")
    sizes = [pf.Size(label=label, width=w, layers=2, heads=1) for label, w in SMALL_WIDTHS.items()]
    if scale == "smoke":
        rule = pf.wsds_rule(
            multiple or 1 / 16,
            first_multiple=1 / 32,
            batch_tokens=lambda _: 1024,
            learning_rate=small_rate,
        )
        return pf.ladder(base.override(LAPTOP | SMOKE), sizes[:2], rule)
    rule = pf.wsds_rule(2 if multiple is None else multiple, learning_rate=small_rate)
    return pf.ladder(base.override(LAPTOP), sizes, rule)


def small_rate(parameters: int) -> float:
    """Half the rule's, which is a thousand times below the sizes that it was fitted on."""
    return pf.rules.learning_rate(parameters) / 2


CORPUS = pf.Artifact(name="corpus", function="corpus:write_corpus")
LAPTOP: dict[str, object] = {
    "model.vocab_size": 512,
    "model.sliding_window": 32,
    "data.train": CORPUS / "train.jsonl",
    "data.validation": CORPUS / "validation.jsonl",
    "data.tasks.next_words": CORPUS / "next_words.jsonl",
    "data.tokenizer": "tokenizer",
    "train.seq_len": 64,
    "train.precision": "float32",
    "checkpoints.every": None,
    "execution.attention": "vanilla",
    "execution.gradient_checkpointing": False,
}
SMOKE: dict[str, object] = {"train.eval_rows": 32, "data.tasks.next_words": None}

if __name__ == "__main__":
    pf.launch(runs)
