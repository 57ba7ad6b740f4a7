"""Which attention kernel a run gets."""

from collections.abc import Collection

from pinfold.objectives import objective_of
from pinfold.spec.run import Run

KERNEL_NEEDS = {
    "fa4": ("gpu", "flash-attn-4"),
    "nvte": ("gpu", "transformer-engine"),
    "splash": ("tpu", "libtpu"),
}
"""A platform and a package. The other kernels are plain JAX."""
FA4_BLOCK = 128


def attention_kernel(run: Run, platform: str, packages: Collection[str]) -> str:
    """Always a named kernel: only from its default does Levanter fall back in silence."""
    if run.execution.attention != "auto":
        return run.execution.attention
    if platform == "gpu" and KERNEL_NEEDS["fa4"][1] in packages and suits_fa4(run):
        return "fa4"
    return "splash" if platform == "tpu" else "jax_flash"


def suits_fa4(run: Run) -> bool:
    """It cannot take the mask of a tree."""
    is_shaped = run.model.effective_head_size in (64, 128) and run.train.seq_len % FA4_BLOCK == 0
    has_trees = objective_of(run).options_in_a_row
    return is_shaped and run.train.precision == "bfloat16" and not has_trees


def kernel_problem(run: Run, platform: str) -> str | None:
    kernel, others = run.execution.attention, "Choose from: auto, jax_flash, vanilla."
    if (needed := KERNEL_NEEDS.get(kernel, [platform])[0]) != platform:
        return f"The attention kernel {kernel} needs a {needed.upper()}. {others}"
    if kernel == "fa4" and not suits_fa4(run):
        return (
            f"The attention kernel fa4 needs bfloat16, heads of 64 or 128, a multiple of "
            f"{FA4_BLOCK} as train.seq_len, and no DPO. {others}"
        )
    return None
