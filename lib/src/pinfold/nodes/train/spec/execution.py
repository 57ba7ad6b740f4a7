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
    """When a run saves checkpoints, besides at its start, at its end, and when it is stopped."""

    section = "checkpoints"

    every: Count | None = None
    """The number of steps between lasting checkpoints."""
    minutes: Positive | None = 10.0
    overhead: Annotated[float, Range(at_least=1e-6, at_most=1)] | None = 0.01
    """The share of the time that interim checkpoints may cost, between those of `minutes`."""
    keep: Count | None = 3
    """How many recent checkpoints to keep, or None for all. Those around a `wsds` decay stay."""
    export_every: Count | None = None
    """The number of steps between extra exports of the model, each named `hf-step-N`."""
    export_on: Literal["trainer", "cpu"] = "trainer"
    """Where the last export runs. `cpu` makes it a separate job, once the accelerators are free."""


class Profiler(Spec):
    """A trace of `steps` steps from step `start`, written to the run's `profile/` folder."""

    section = "execution.profiler"

    start: Count = 3
    steps: Count = 2


class Mesh(Spec):
    """How devices share the work. The three sizes multiply to the number of devices."""

    section = "execution.mesh"

    data: Count | None = None
    """The number of whole copies of the model. Default: as few as the model's width allows."""
    fsdp: Count | None = None
    """Devices that each hold a slice of one copy, and take rows of their own. Default: the rest."""
    tensor: Count = 1
    """Devices that split the heads and the MLP of the same rows."""

    def sizes(self, devices: int, width: int) -> tuple[int, int, int]:
        """Return the sizes of the data, fsdp and tensor axes for this many devices."""
        rest = max(1, devices // ((self.data or 1) * (self.fsdp or 1) * self.tensor))
        shards = self.fsdp or (rest if self.data else math.gcd(rest, width))
        sizes = (self.data or (rest if self.fsdp else rest // shards), shards, self.tensor)
        if math.prod(sizes) != devices:
            described = ", ".join(f"{name}={size}" for name, size in self.to_dict().items() if size)
            raise InputError(
                f"execution.mesh ({described}) does not suit {devices} device(s). Its sizes must "
                f"multiply to that; choose each from: {divisors(devices)}."
            )
        return sizes


class Execution(Spec):
    section = "execution"

    attention: Attention = "auto"
    """Levanter's attention kernel. `auto` picks one that suits the device and the run."""
    loss_kernel: LossKernel = "auto"
    """The kernel that computes the loss.

    `fused` never holds all the logits, and is what `auto` picks on a GPU. `xla` and `batched_xla`
    are Levanter's.
    """
    gradient_checkpointing: bool = True
    recompute: Literal["all", "mlp", "elementwise"] = "all"
    """What gradient checkpointing computes again: a layer, its MLP, or no matrix product."""
    reduce_once: bool = False
    """Whether devices sum accumulated gradients only once a step, and so hold them unsharded."""
    overlap: bool = False
    """Whether to start collectives early, to overlap the computation. This takes memory."""
    deterministic: bool = False
    """Whether a GPU uses only kernels that give the same bits every time."""
    stall_minutes: Positive | None = 15.0
    """The stall timeout. A run restarts if a step takes this long, and ten times its usual time."""
    microbatch: Count | None = None
    """Rows that one device takes at once. Default: the most of its share that fits."""
    devices: Count | None = None
    """The number of devices to take on a cluster of GPU nodes, unless `--nodes` is given.

    On CPUs, torch starts this many processes.
    """
    mesh: Mesh = Mesh()
    live_reference: bool = False
    """Whether DPO runs the reference model on every batch, and caches no log-probabilities."""
    compile: bool = True
    """Whether the torch engine applies `torch.compile` to each block."""
    loader_workers: Annotated[int, Range(at_least=0, at_most=256)] = 0
    """The number of processes for each device that read batches ahead, in the torch engine."""
    capture_step: Count | None = None
    """The step whose activations and gradients the torch engine saves in the run's `capture/`."""
    profiler: Profiler | None = None
    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()
