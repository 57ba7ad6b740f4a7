"""Which kernels a run gets, for attention and for the loss."""

from collections.abc import Collection

from pinfold.nodes.train.spec.run import Run

KERNEL_NEEDS = {
    "fa4": ("gpu", "flash-attn-4"),
    "nvte": ("gpu", "transformer-engine"),
    "splash": ("tpu", "libtpu"),
}
"""The platform and the package that each kernel needs. The other kernels are plain JAX."""
FA4_BLOCK = 128
_VANILLA_CPU_TOKENS = 512
"""The longest rows of chats whose attention scores a CPU keeps, which beats recomputing them."""


def attention_kernel(run: Run, platform: str, packages: Collection[str]) -> str:
    """Return the attention kernel for a run.

    It is always named, because Levanter silently falls back to another only from its default.
    """
    if run.execution.attention != "auto":
        return run.execution.attention
    has_fa4 = KERNEL_NEEDS["fa4"][1] in packages and not run.execution.deterministic
    if platform == "gpu" and has_fa4 and suits_fa4(run):
        return "fa4"
    has_chat_trees = run.objective_settings.layout == "chats" and run.engine_name == "levanter"
    if platform == "cpu" and has_chat_trees and run.train.seq_len <= _VANILLA_CPU_TOKENS:
        return "vanilla"
    return "splash" if platform == "tpu" else "jax_flash"


def loss_kernel(run: Run, platform: str) -> str:
    """Return the loss kernel for a run.

    `auto` avoids Levanter's own choice on a GPU, `batched_xla`, which unrolls the vocabulary and
    times itself.
    """
    if run.execution.loss_kernel != "auto":
        return run.execution.loss_kernel
    if run.engine_name == "torch":
        can_fuse = not (run.torch or run.needs_all_logits)
        return "fused" if platform == "gpu" and can_fuse else "plain"
    return "fused" if platform == "gpu" else "xla"


def suits_fa4(run: Run) -> bool:
    """Return whether fa4 supports a run's shapes and precision. It cannot take a tree's mask."""
    is_shaped = run.model.effective_head_size in (64, 128) and run.train.seq_len % FA4_BLOCK == 0
    return is_shaped and run.train.compute_type == "bfloat16" and not run.takes_trees


def kernel_problem(run: Run, platform: str) -> str | None:
    kernel, others = run.execution.attention, "Choose from: auto, jax_flash, vanilla."
    if (needed := KERNEL_NEEDS.get(kernel, [platform])[0]) != platform:
        return f"The attention kernel {kernel} needs a {needed.upper()}. {others}"
    if run.execution.loss_kernel == "batched_xla" and platform != "gpu":
        return "The loss kernel batched_xla needs a GPU. Choose from: auto, fused, plain, xla."
    if kernel == "fa4" and not suits_fa4(run):
        return (
            f"The attention kernel fa4 needs bfloat16, heads of 64 or 128, a multiple of "
            f"{FA4_BLOCK} as train.seq_len, and none of dpo, rl and distill. {others}"
        )
    return None
