"""Hold the memory estimate against XLA's analysis of the compiled step, as a Markdown table.

None of these shapes was used to fit the estimate. Run: uv run -m benchmarks.memory [GLOB]
"""

import fnmatch
import sys
from pathlib import Path

import pinfold as pf
from pinfold.preflight.devices import Hardware
from pinfold.preflight.exact import compiled_memory
from pinfold.preflight.fitting import fit

TARGET = 0.15
BF16: dict[str, object] = {"train.precision": "bfloat16"}
LLAMA: dict[str, object] = {"model.architecture": "llama"}
TIED: dict[str, object] = {"model.tie_embeddings": True}
KEEP: dict[str, object] = {"execution.gradient_checkpointing": False}
TWO_ROWS = BF16 | {"execution.microbatch": 2}
EXP108 = (24, 2816, 11264, 44, 11, 2845, 8192, 128, 4)
WIDE_HEAD = (24, 1024, 2816, 16, 16, 100352, 2048, 8, 1)
# Layers, width, MLP width, heads, KV heads, vocabulary, row length, batch, devices; then the rest.
SHAPES: dict[str, tuple[tuple[int, ...], dict[str, object]]] = {
    "1M, no checkpointing": ((4, 96, 384, 3, 1, 2845, 1024, 2, 1), KEEP),
    "exp108, 2 nodes": ((24, 2816, 11264, 44, 11, 2845, 8192, 128, 16), BF16),
    "exp108, microbatch 2": (EXP108, TWO_ROWS),
    "exp108 deep, no checkpointing": ((48, 2048, 8192, 32, 8, 2845, 8192, 32, 32), BF16 | KEEP),
    "exp75": ((24, 2048, 8192, 32, 8, 2845, 8192, 128, 8), BF16),
    "350M, tied": ((24, 1024, 2816, 16, 16, 50257, 1024, 8, 1), LLAMA | TIED),
    "360M, short rows": ((32, 960, 2560, 15, 5, 49152, 512, 2, 1), LLAMA | TIED),
    "600M, vanilla attention": (
        (16, 1280, 5120, 16, 16, 100352, 2048, 4, 1),
        {"execution.attention": "vanilla"},
    ),
    "1.5B, microbatch 1": (
        (28, 2048, 6144, 16, 8, 151936, 4096, 4, 1),
        BF16 | TIED | {"execution.microbatch": 1},
    ),
    "3B, 2 copies": (
        (28, 3072, 8192, 24, 8, 128256, 2048, 32, 8),
        LLAMA | BF16 | {"execution.mesh.data": 2},
    ),
    "1B, no checkpointing": ((22, 2048, 5632, 32, 4, 32000, 2048, 4, 2), LLAMA | KEEP),
    "7B": ((32, 4096, 11008, 32, 32, 32000, 4096, 32, 16), LLAMA | BF16),
    "8B, tensor 2": (
        (36, 4096, 12288, 32, 8, 151936, 8192, 8, 8),
        BF16 | {"execution.mesh.tensor": 2},
    ),
    "32B, long rows": ((64, 5120, 25600, 64, 8, 151936, 16384, 32, 32), BF16),
    "exp108, recomputing the MLP": (EXP108, TWO_ROWS | {"execution.recompute": "mlp"}),
    "exp108, recomputing no product": (EXP108, TWO_ROWS | {"execution.recompute": "elementwise"}),
    "exp108, reducing once": (EXP108, TWO_ROWS | {"execution.reduce_once": True}),
    "exp108, float8": (EXP108, TWO_ROWS | {"train.precision": "float8"}),
    "350M, fused loss": (WIDE_HEAD, LLAMA | {"execution.loss_kernel": "fused"}),
    "350M, plain loss": (WIDE_HEAD, LLAMA | {"execution.loss_kernel": "plain"}),
}


def build(sizes: tuple[int, ...], rest: dict[str, object]) -> pf.Run:
    layers, width, mlp_width, heads, kv_heads, vocabulary, length, batch, _ = sizes
    return pf.Run(
        name="shape",
        model=pf.Transformer(
            layers=layers,
            width=width,
            mlp_width=mlp_width,
            heads=heads,
            kv_heads=kv_heads,
            vocab_size=vocabulary,
        ),
        optimizer=pf.AdamW(lr=1e-3),
        data=pf.Data(train=pf.Source(path="unread"), tokenizer="unread"),
        train=pf.Training(steps=1000, batch_size=batch, seq_len=length),
    ).override(rest)


def main() -> int:
    print("| Shape | Precision | Rows x length | Devices | Estimate, GiB | XLA, GiB | Error |")
    print("|---|---|---|--:|--:|--:|--:|")
    worst = 0.0
    for name in fnmatch.filter(SHAPES, sys.argv[1] if sys.argv[1:] else "*"):
        sizes, rest = SHAPES[name]
        run, devices = build(sizes, rest), sizes[-1]
        found = fit(run, Hardware("cpu", devices, None))
        exact = compiled_memory(found, False, Path.cwd())["memory_gib"]
        error = found.memory_gib / exact - 1
        worst = max(worst, abs(error))
        print(
            f"| {name} | {run.train.precision} | {found.microbatch} x {run.train.seq_len} "
            f"| {devices} | {found.memory_gib:,.2f} | {exact:,.2f} | {error:+.1%} |",
            flush=True,
        )
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
