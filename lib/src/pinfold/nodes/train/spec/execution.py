"""How a run is carried out.

These settings are not in its id, unless they move the result by more than rounding.
"""

import math
from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, Positive, Range
from pinfold.spec.model import divisors

Attention = Literal["auto", "fa4", "jax_flash", "vanilla", "nvte", "splash"]
LossKernel = Literal["auto", "fused", "plain", "xla", "batched_xla"]


class Checkpoints(Spec):
    """Besides these, a run saves one at its start, at its end, and when it is stopped."""

    section = "checkpoints"

    every: Count | None = None
    """In steps."""
    minutes: Positive | None = 10.0
    overhead: Annotated[float, Range(at_least=1e-6, at_most=1)] | None = 0.01
    """Within `minutes`, interim checkpoints come as often as costs this share of the time."""
    keep: Count | None = 3
    """How many of the latest to keep. None keeps all. Those around a `wsds` decay all stay."""
    export_every: Count | None = None
    """In steps: also export the model then, as `hf-step-N`."""
    export_on: Literal["trainer", "cpu"] = "trainer"
    """`cpu` makes the last export a job of its own, once the accelerators are free."""


class Profiler(Spec):
    """Trace `steps` steps from step `start`, into the run's `profile/` folder."""

    section = "execution.profiler"

    start: Count = 3
    steps: Count = 2


class Mesh(Spec):
    """How devices share the work. The three sizes multiply to the number of devices."""

    section = "execution.mesh"

    data: Count | None = None
    """Whole copies of the model. Default: as few as the model's width allows."""
    fsdp: Count | None = None
    """Devices that each hold a slice of one copy, and take rows of their own. Default: the rest."""
    tensor: Count = 1
    """Devices that split the heads and the MLP of the same rows."""

    def sizes(self, devices: int, width: int) -> tuple[int, int, int]:
        """Data, fsdp and tensor."""
        rest = max(1, devices // ((self.data or 1) * (self.fsdp or 1) * self.tensor))
        shards = self.fsdp or (rest if self.data else math.gcd(rest, width))
        sizes = (self.data or (rest if self.fsdp else rest // shards), shards, self.tensor)
        if math.prod(sizes) != devices:
            given = ", ".join(f"{name}={size}" for name, size in self.to_dict().items() if size)
            raise InputError(
                f"execution.mesh ({given}) does not suit {devices} device(s). Its sizes must "
                f"multiply to that; choose each from: {divisors(devices)}."
            )
        return sizes


class Execution(Spec):
    section = "execution"

    attention: Attention = "auto"
    """Levanter's attention kernel. `auto` picks one that suits the device and the run."""
    loss_kernel: LossKernel = "auto"
    """`fused` never holds all the logits, and is `auto` on a GPU. The last two are Levanter's."""
    gradient_checkpointing: bool = True
    recompute: Literal["all", "mlp", "elementwise"] = "all"
    """What gradient checkpointing computes again: a layer, its MLP, or no matrix product."""
    reduce_once: bool = False
    """Under accumulation, devices sum their gradients once a step, and so hold them whole."""
    overlap: bool = False
    """Start collectives early, so that they run beside the computation. It takes memory."""
    deterministic: bool = False
    """On a GPU, take only kernels that give the same bits every time."""
    stall_minutes: Positive | None = 15.0
    """A run restarts if a step takes this long, and ten times as long as usual."""
    microbatch: Count | None = None
    """Rows that one device takes at once. Default: the most of its share that fits."""
    devices: Count | None = None
    """On a cluster of GPU nodes, take just this many, unless `--nodes` is given. On CPUs, torch
    starts this many processes."""
    mesh: Mesh = Mesh()
    live_reference: bool = False
    """In DPO, run the reference beside every batch, and keep none of its log-probabilities."""
    compile: bool = True
    """With torch: `torch.compile` each block."""
    loader_workers: Annotated[int, Range(at_least=0, at_most=256)] = 0
    """With torch: processes that read batches ahead, for each device."""
    capture_step: Count | None = None
    """With torch: save this step's activations and gradients into the run's `capture/` folder."""
    profiler: Profiler | None = None
    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()
