"""The memory that one device needs for a training step, counted from the run's shapes.

The counts of saved arrays are what JAX keeps of a Levanter layer for the backward pass. The other
factors were fitted to XLA's analysis, and `benchmarks/memory.py` checks them on other shapes.
"""

import functools
import re

from pinfold.models import trials
from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.optimizer import Muon, Optimizer
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.devices import GIB
from pinfold.preflight.kernels import attention_kernel, loss_kernel
from pinfold.spec.accelerators import Platform
from pinfold.spec.inventory import size_of
from pinfold.spec.paths import why_missing

FLOAT32_BYTES = 4
_VOCABULARY_BLOCK = 8192
"""Levanter's loss never holds more logits of a token than this."""
LOGITS_AT_ONCE = 1024
"""Scoring options holds all the logits of this many tokens."""
_BATCHED_ROWS = 8192
"""On an H100, `batched_xla` holds all the logits of this many tokens."""
_FUSED_LOGITS = 2**27
"""torch's fused loss holds this many logits at once."""
STAGED_BYTES = 16 * GIB
"""The most of a checkpoint that a Levanter host copies at once. Past it, training waits."""
_TREE_TOKENS = 384
"""How long a row may grow from short sequences. Its attention costs the square of its length."""
_FLASH_BLOCK = {"cpu": 256, "gpu": 1024, "tpu": 1024}


def flash_block(run: Run, platform: str) -> int:
    """Return the block size for the jax_flash kernel.

    The block must divide the row. With a block longer than the row, the kernel turns into vanilla.
    """
    seq_len = run.train.seq_len
    # Trees are as long as they need to be, and would be padded to a small block's multiple.
    has_rows = run.data.texts or run.objective_settings.layout in ("rows", "chats")
    if run.takes_trees and not has_rows:
        return max(_FLASH_BLOCK.values())
    return max(n for n in range(1, _FLASH_BLOCK[platform] + 1) if seq_len % n == 0)


def tree_tokens(run: Run, microbatch: int) -> int:
    """Return the most tokens in a row of Levanter's RL or distillation."""
    return max(run.train.seq_len, min(microbatch * run.train.seq_len, _TREE_TOKENS))


def fused_tokens(run: Run) -> int:
    return max(1, _FUSED_LOGITS // run.model.vocab_size)


def memory_by_part(
    run: Run, rows: int, accumulates: bool, shards: int, tensor: int, platform: Platform
) -> dict[str, float]:
    """Return one device's GiB by part, for `rows` rows at once and these fsdp and tensor sizes."""
    estimate = _with_torch if run.engine_name == "torch" else _with_levanter
    # A procedure's step takes as many passes as its tokens need.
    parts = estimate(run, rows, accumulates or bool(run.procedure), shards, tensor, platform)
    return parts | _beside_the_trainer(run, is_sharded=shards * tensor > 1)


def _beside_the_trainer(run: Run, is_sharded: bool) -> dict[str, float]:
    """Return the GiB of the whole models that RL and distillation hold on each rank.

    The key-value cache is counted for one text, since it takes only the memory that is free.
    """
    model, parts = run.model, {}
    value_bytes = 2 if run.train.compute_type == "bfloat16" else FLOAT32_BYTES
    if run.rl:
        is_copied = is_sharded or run.engine_name != "torch" or value_bytes != FLOAT32_BYTES
        cache = 2 * model.layers * model.effective_kv_heads * model.effective_head_size
        parts["sampler"] = value_bytes * (is_copied * run.parameters + cache * run.train.seq_len)
    if run.distill and not why_missing(run.distill.teacher):
        parts["teacher"] = value_bytes * Pretrained(run.distill.teacher).model.parameters
        at_once = max(run.train.seq_len, LOGITS_AT_ONCE) if run.engine_name == "torch" else 256
        parts["teacher"] += 2 * FLOAT32_BYTES * at_once * model.vocab_size
    return {name: size / GIB for name, size in parts.items()}


def _with_levanter(
    run: Run, rows: int, accumulates: bool, shards: int, tensor: int, platform: Platform
) -> dict[str, float]:
    if run.jax:
        shards = 1  # Only arrays with named axes are sharded, and it may have none.
    model, length, lora = run.model, run.train.seq_len, run.adapter
    objective = run.objective_settings
    if options := objective.replies_per_example:
        # However many trees a device takes, its row is at most the transcripts of one.
        rows, length, accumulates = 1, options * length, True
    elif run.procedure:
        rows, length = 1, tree_tokens(run, rows)
    tokens = rows * length
    is_narrow = run.train.compute_type == "bfloat16"
    # Peculiar to the CPU: it widens bfloat16 to compute with it, and keeps the wide copy.
    compute = 2 if is_narrow and platform != "cpu" else FLOAT32_BYTES
    layer_weights = model.layer_matrix_parameters / tensor
    unsplit = run.parameters - model.layers * model.layer_matrix_parameters
    held = (model.layers * layer_weights + unsplit) / shards
    head = model.vocab_size * model.width

    layer = tokens * _saved_by_a_layer(run, compute, tensor)
    live = 0.85 if is_narrow and platform == "cpu" else 1.1
    scores = FLOAT32_BYTES * rows * model.heads / tensor
    if attention_kernel(run, platform, ()) == "vanilla" or length < flash_block(run, platform):
        layer += scores * length**2
        working = live * layer + scores * length**2
    else:
        working = live * layer + 4 * scores * min(length, flash_block(run, platform)) ** 2
    kept = compute * tokens * _kept_of_a_layer(run, tensor, platform)
    kept = kept if run.execution.gradient_checkpointing else layer
    logits = 2.3 * FLOAT32_BYTES * _logits_at_once(run, tokens, platform)
    if run.loss:
        logits += 4 * FLOAT32_BYTES * tokens * model.vocab_size
    if run.takes_trees:
        logits = 3 * FLOAT32_BYTES * min(tokens, LOGITS_AT_ONCE) * model.vocab_size
        working += length**2  # The mask of its tree.
    if run.execution.overlap and shards > 1 and platform == "gpu":
        working += 2 * compute * layer_weights  # The next layer, and the last one's gradient.
    if shards > 1 and lora:
        working += compute * layer_weights
        logits += compute * head
    elif shards > 1:
        # A layer or the head is gathered whole to be used, and has a whole gradient for a moment.
        working += 2 * compute * layer_weights
        logits += (2.25 if is_narrow else 2.75) * FLOAT32_BYTES * head

    trained = lora.parameters(model) / shards if lora else held
    # Without LoRA, a second model is held while it scores the reference, or throughout.
    frozen = held * compute if lora else held * FLOAT32_BYTES * objective.has_reference
    parts = {
        "weights": trained * (FLOAT32_BYTES + 2 * is_narrow) + frozen,
        "optimizer": trained * optimizer_slots(run, is_stacked=True) * FLOAT32_BYTES,
        "gradients": trained * FLOAT32_BYTES * (1 + accumulates),
        # The loss is done with its room before the backward pass needs it.
        "activations": model.layers * kept + max(0, working - logits),
        "logits": logits,
    }
    if run.execution.reduce_once:
        # Whole on each device: the weights, a microbatch's gradient, and the sum of those.
        parts["weights"] += held * shards * compute * (shards > 1)
        parts["gradients"] = trained * shards * (FLOAT32_BYTES + compute * accumulates)
    elif platform == "cpu" and not (accumulates or is_narrow):
        # Peculiar to the CPU: it does not fuse the update, which then needs an array of its own.
        parts["optimizer"] += max(0, held * FLOAT32_BYTES - parts["activations"] - logits)
    return {name: size / GIB for name, size in parts.items()}


def _kept_of_a_layer(run: Run, tensor: int, platform: Platform) -> float:
    """Return how many values a layer keeps for each token under gradient checkpointing."""
    model, recompute = run.model, run.execution.recompute
    if recompute == "all":
        return model.width
    # Queries, keys and values, and off the CPU the output of a fused kernel.
    heads = model.heads * (1 + (platform != "cpu")) + 2 * model.effective_kv_heads
    products = heads * model.effective_head_size + 2 * model.mlp_width * (recompute != "mlp")
    return 2 * model.width + products / tensor


def _logits_at_once(run: Run, tokens: int, platform: Platform) -> int:
    size, kernel = run.model.vocab_size, loss_kernel(run, platform)
    if kernel == "plain":
        return tokens * size
    if kernel == "batched_xla":
        return min(tokens, _BATCHED_ROWS) * size
    return tokens * min(size, _VOCABULARY_BLOCK)


def optimizer_slots(run: Run, is_stacked: bool = False) -> float:
    """Return how many values the optimizer keeps, on average, for each trainable parameter.

    Levanter stacks the layers, and a stack has state unless all of it is frozen.
    """
    optimizer = run.optimizer
    usual = trials.of_optimizer(run) if isinstance(optimizer, Optimizer) else 2.0
    if not (optimizer.groups or isinstance(optimizer, Muon)):
        return usual
    every = {name: param for name, param in run.inventory.parameters.items() if param.is_trained}
    stack = functools.partial(re.sub, r"\.\d+\.", ".") if is_stacked else str
    moving = set(map(stack, run.trained))
    kept = [param for name, param in every.items() if stack(name) in moving]
    orthogonal = (param for param in kept if param.role == "matrix" and isinstance(optimizer, Muon))
    return (usual * size_of(kept) - size_of(orthogonal)) / size_of(every.values())


def state_bytes(run: Run) -> float:
    """Return the bytes of one checkpoint."""
    saved = run.trained_parameters if run.adapter else run.parameters
    return FLOAT32_BYTES * saved * (1 + optimizer_slots(run, is_stacked=run.engine_name != "torch"))


def _with_torch(
    run: Run, rows: int, accumulates: bool, shards: int, tensor: int, platform: Platform
) -> dict[str, float]:
    """Estimate `memory_by_part` for torch, with transformer blocks that are not compiled.

    The peak comes in the backward pass: at the loss, in the last block, or at its very end.
    """
    model, execution, objective = run.model, run.execution, run.objective_settings
    tokens = rows * run.train.seq_len * (objective.replies_per_example or 1)
    is_sharded = shards * tensor > 1
    compute = 2 if run.train.compute_type == "bfloat16" else FLOAT32_BYTES
    # Only FSDP narrows the weights themselves, and with them the residual stream.
    stream = compute if is_sharded and not run.torch else FLOAT32_BYTES

    head = model.vocab_size * model.width
    tables = min(head * (1 if model.tie_embeddings else 2), run.parameters)
    block = (run.parameters - tables) / model.layers / tensor
    held = (tables + model.layers * block) / shards
    trained = run.trained_parameters / run.parameters
    free = run.replace(optimizer=run.optimizer.replace(groups=None)).trained_parameters
    gradients = FLOAT32_BYTES * trained * held * (shards if execution.reduce_once else 1)
    weights = FLOAT32_BYTES * held * (1 + objective.has_reference)
    weights += stream * tables * is_sharded  # They stay gathered through a step.

    # FSDP holds the blocks that it has gathered, and one block's gradient as it is reduced.
    ahead = 3 + execution.overlap
    in_flight = is_sharded * block * (stream * ahead + trained * (stream + FLOAT32_BYTES))
    saved, kept = _torch_activations(run, compute, stream, tensor)
    activations = tokens * model.layers * kept
    in_a_block = in_flight + tokens * (1.2 * saved - kept) + trained * stream * head * is_sharded
    at_once = min(tokens, fused_tokens(run)) if loss_kernel(run, platform) == "fused" else tokens
    outside = 3 * model.vocab_size * (2 if run.loss else 1)
    outside = run.torch.load().activations_outside_blocks(run) if run.torch else outside
    logits = FLOAT32_BYTES * at_once * outside + 12 * tokens * model.width
    at_the_end = trained * is_sharded * (stream + FLOAT32_BYTES) * (tables + block / 2)
    # Peculiar to the CPU: gloo copies all of a gradient to reduce it.
    at_the_end += trained * FLOAT32_BYTES * (tables + block) * (shards > 1 and platform == "cpu")

    so_far = gradients * accumulates
    moments = [
        (so_far, activations, logits + stream * (head + block) * is_sharded),
        (so_far, activations + in_a_block, 0),
        (gradients, tokens * kept + in_a_block, 0),
        (gradients + at_the_end, 0, 0),
    ]
    parts = {
        "weights": weights,
        "optimizer": optimizer_slots(run) * FLOAT32_BYTES * held * free / run.parameters,
        **dict(zip(("gradients", "activations", "logits"), max(moments, key=sum), strict=True)),
    }
    return {name: size / GIB for name, size in parts.items()}


def _torch_activations(run: Run, compute: int, stream: int, tensor: int) -> tuple[float, float]:
    """Return a block's bytes for each token: all that it saves, and what it keeps until later."""
    model, execution = run.model, run.execution
    queries = model.heads * model.effective_head_size
    keys = model.effective_kv_heads * model.effective_head_size
    # A norm saves its input in float32, and its result before and after the gain.
    norm = FLOAT32_BYTES + stream + compute
    split = compute * (3 * queries + 2 * keys + 4 * model.mlp_width)
    split += (FLOAT32_BYTES + stream) * (queries + keys) * model.has_qk_norm
    saved = 2 * norm * model.width + split / tensor
    if not execution.gradient_checkpointing:
        return saved, saved
    if execution.recompute == "all":
        return saved, stream * model.width
    dropped = {"mlp": 4, "elementwise": 2}[execution.recompute] * model.mlp_width
    return saved, saved - compute * dropped / tensor


def _saved_by_a_layer(run: Run, compute: int, tensor: int) -> float:
    """Return the bytes that a layer saves for the backward pass, for each token.

    A norm keeps three arrays in float32, and two in the run's precision.
    """
    model = run.model
    norm = 3 * FLOAT32_BYTES + 2 * compute
    queries = model.heads * model.effective_head_size
    keys = model.effective_kv_heads * model.effective_head_size
    split = compute * (3 * queries + 2 * keys + 6 * model.mlp_width)
    if model.has_qk_norm:
        split += norm * (queries + keys)
    return 2 * (norm + 1.5 * compute) * model.width + split / tensor
