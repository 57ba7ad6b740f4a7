"""The memory that one device needs for a training step, counted from the run's shapes."""

from pinfold.preflight.hardware import GIB
from pinfold.spec.run import Run

_FLOAT32 = 4
_ATTENTION_BLOCK = 512


def memory_by_part(run: Run, devices: int) -> dict[str, float]:
    """In GiB, with weights and optimizer state sharded over all devices."""
    model, train = run.model, run.train
    share = max(1, train.batch_size // devices)
    rows = min(run.execution.microbatch or share, share)
    tokens = rows * train.seq_len
    compute = 2 if train.precision == "bfloat16" else _FLOAT32
    shard = model.parameters / devices

    heads = model.heads + model.effective_kv_heads
    layer = compute * tokens * (6 * model.width + 4 * model.mlp_width)
    layer += compute * tokens * 4 * heads * model.effective_head_size
    if run.execution.attention == "vanilla":
        layer += 3 * _FLOAT32 * tokens * model.heads * train.seq_len
        scores = 0
    else:
        scores = 4 * _FLOAT32 * rows * model.heads * min(train.seq_len, _ATTENTION_BLOCK) ** 2
    if run.execution.gradient_checkpointing:
        activations = model.layers * compute * tokens * model.width + 2 * layer
    else:
        activations = (model.layers + 1) * layer

    parts = {
        "weights": shard * (_FLOAT32 + (compute if compute < _FLOAT32 else 0)),
        "optimizer": shard * 2 * _FLOAT32,
        "gradients": shard * _FLOAT32 * (2 if rows < share else 1),
        "activations": activations + scores,
        "logits": 2 * _FLOAT32 * tokens * model.vocab_size,
    }
    return {name: size / GIB for name, size in parts.items()}


def memory_gib(run: Run, devices: int) -> float:
    return sum(memory_by_part(run, devices).values())
