"""Hold the memory estimate against XLA's analysis of the compiled step, as a Markdown table.

None of these shapes was used to fit the estimate. Run: uv run benchmarks/memory.py
"""

import sys

import pinfold as pf
from pinfold.preflight.exact import compiled_memory
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import Hardware

TARGET = 0.15
BF16: dict[str, object] = {"train.precision": "bfloat16"}
LLAMA: dict[str, object] = {"model.architecture": "llama"}
TIED: dict[str, object] = {"model.tie_embeddings": True}
KEEP: dict[str, object] = {"execution.gradient_checkpointing": False}
# Layers, width, MLP width, heads, KV heads, vocabulary, row length, batch, devices; then the rest.
SHAPES: dict[str, tuple[tuple[int, ...], dict[str, object]]] = {
    "exp108, laptop scale": ((2, 64, 256, 2, 1, 2845, 2048, 1, 1), KEEP),
    "exp108": ((24, 2816, 11264, 44, 11, 2845, 8192, 128, 32), BF16),
    "exp108, microbatch 1": (
        (24, 2816, 11264, 44, 11, 2845, 8192, 128, 8),
        BF16 | {"execution.microbatch": 1},
    ),
    "exp108 deep, no checkpointing": ((48, 2048, 8192, 32, 8, 2845, 8192, 128, 16), BF16 | KEEP),
    "exp75": ((24, 2048, 8192, 32, 8, 2845, 8192, 16, 4), BF16),
    "124M, tied": ((12, 768, 2048, 12, 12, 50257, 1024, 16, 1), LLAMA | TIED),
    "135M, short rows": ((30, 576, 1536, 9, 3, 49152, 256, 4, 1), LLAMA | TIED),
    "190M, vanilla attention": (
        (12, 768, 3072, 12, 12, 100352, 4096, 2, 1),
        {"execution.attention": "vanilla"},
    ),
    "0.5B, microbatch 2": (
        (28, 1024, 3072, 16, 8, 151936, 4096, 8, 1),
        BF16 | TIED | {"execution.microbatch": 2},
    ),
    "1B, 2 copies": (
        (16, 2048, 8192, 32, 8, 128256, 2048, 16, 8),
        LLAMA | BF16 | {"execution.mesh.data": 2},
    ),
    "4B, float32, no checkpointing": ((36, 2560, 9728, 32, 8, 151936, 1024, 4, 4), KEEP),
    "8B": ((32, 4096, 14336, 32, 8, 128256, 4096, 32, 8), LLAMA | BF16),
    "8B, tensor 4": (
        (32, 4096, 14336, 32, 8, 128256, 4096, 8, 16),
        LLAMA | BF16 | {"execution.mesh.tensor": 4},
    ),
    "14B, long rows": ((40, 5120, 17408, 40, 8, 151936, 32768, 16, 16), BF16),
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
    for name, (sizes, rest) in SHAPES.items():
        run, devices = build(sizes, rest), sizes[-1]
        found = fit(run, Hardware("cpu", devices, None))
        exact = compiled_memory(found, on_this_machine=False)["memory_gib"]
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
