"""Fitting a run onto a cluster's devices: its microbatch, its memory and its time."""

import contextlib
import itertools
import math
from dataclasses import dataclass

from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.devices import Hardware
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.memory import memory_by_part
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.spec.model import divisor_list, divisors

ASSUMED_MFU = {"gpu": 0.15, "tpu": 0.4, "cpu": 0.5}
"""The MFU for time estimates. The GPU's is the published exp108's smoke run's, on H100s.

The others are guesses.
"""
_HEADROOM = 0.85
"""The share of memory that a picked microbatch may fill, to allow for the estimate's error."""
_MOST_NODES_SUGGESTED = 256


@dataclass(frozen=True)
class Fit:
    run: Run
    """The run, with a microbatch picked if it had none and a device's whole share is too big."""
    hardware: Hardware
    microbatch: int
    memory: dict[str, float]
    layout_problem: str | None

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values())

    @property
    def has_room(self) -> bool:
        return self.memory_gib <= (self.hardware.memory_gib or float("inf"))

    def hours(self, mfu: float, tokens: int) -> float | None:
        """Estimate the hours of training steps, without queue, compiling, evaluation or saving."""
        train, hardware = self.run.train, self.hardware
        if not (hardware.peak_flops and hardware.devices):
            return None
        # Accelerators multiply float32 at half their bfloat16 rate, at best.
        slower = 2 if hardware.platform != "cpu" and train.precision == "float32" else 1
        flops = self.run.without_frozen_gradients(self.run.flops_per_token * tokens * slower)
        return flops / (hardware.peak_flops * hardware.devices * mfu) / 3600


def fit(run: Run, hardware: Hardware) -> Fit:
    devices, problem = hardware.devices or 1, None
    try:
        _, shards, tensor = _layout(run, devices)
    except InputError as error:
        # Memory is still worth a figure, as if the devices did divide the work.
        shards, tensor, problem = devices, 1, str(error) if hardware.devices else None
    share = max(1, run.train.batch_size * tensor // devices)
    requested = run.execution.microbatch
    for rows in [requested] if requested else reversed(divisor_list(share)):
        memory = memory_by_part(run, rows, rows < share, shards, tensor, hardware.platform)
        if sum(memory.values()) <= _HEADROOM * (hardware.memory_gib or float("inf")):
            break
    if rows < share and not problem:
        run = run.override({"execution.microbatch": rows})
    return Fit(run, hardware, rows, memory, problem)


def layout_problem(found: Fit, cluster: Cluster) -> str | None:
    """Return why the run does not divide over the devices, with the node counts that would work."""
    if not found.layout_problem or not _can_grow(cluster):
        return found.layout_problem
    working = []
    for nodes in range(1, (cluster.max_nodes or 2 * cluster.node_count) + 1):
        with contextlib.suppress(InputError):
            _layout(found.run, hardware_of(cluster.replace(nodes=nodes), found.run).devices or 1)
            working.append(str(nodes))
    return found.layout_problem + (
        f" Or choose --nodes from: {', '.join(working)}." if working else ""
    )


def _can_grow(cluster: Cluster) -> bool:
    return not cluster.is_this_machine and not (cluster.device and cluster.device.nodes)


def memory_problem(found: Fit, cluster: Cluster) -> str | None:
    if found.has_room:
        return None
    return (
        f"It needs about {found.memory_gib:,.1f} GiB a device, and there is "
        f"{found.hardware.memory_gib:,.1f}. {_remedy(found.run, cluster)}"
    )


def _remedy(run: Run, cluster: Cluster) -> str:
    free = run.override({"execution.microbatch": None})
    variants = {"": free}
    if run.execution.recompute != "all" or run.execution.reduce_once:
        leanest = {"execution.recompute": "all", "execution.reduce_once": False}
        flags = "".join(
            f" --set {k}={str(v).lower()}" for k, v in leanest.items() if run.get(k) != v
        )
        variants[flags] = free.override(leanest)
    if not run.execution.gradient_checkpointing:
        setting = "execution.gradient_checkpointing"
        variants[f" --set {setting}=true"] = free.override({setting: True})
    can_grow = _can_grow(cluster)
    counts = range(cluster.node_count, _MOST_NODES_SUGGESTED + 1 if can_grow else 0)
    for nodes, (flags, variant) in itertools.product(
        counts or [cluster.node_count], variants.items()
    ):
        with contextlib.suppress(InputError):
            other = fit(variant, hardware_of(cluster.replace(nodes=nodes), variant))
            if other.has_room and not other.layout_problem:
                more = f"--nodes {nodes} " if nodes != cluster.node_count else ""
                beyond = nodes > (cluster.max_nodes or nodes)
                note = (
                    f", but {cluster.name} allows only {cluster.max_nodes} nodes" if beyond else ""
                )
                return f"{more}--microbatch {other.microbatch}{flags} fits{note}."
    return f"No microbatch {'or number of nodes ' if can_grow else ''}makes it fit."


def _layout(run: Run, devices: int) -> tuple[int, int, int]:
    """Return the mesh's sizes. Raise unless the batch and each sharded dimension divide by them."""
    copies, shards, tensor = run.execution.mesh.sizes(devices, run.model.width)
    model, batch, microbatch = run.model, run.train.batch_size, run.execution.microbatch
    groups = copies * shards
    if batch % (groups * (microbatch or 1)):
        times = f", times the microbatch ({microbatch})" if microbatch else ""
        other_way = ", or change --microbatch" if microbatch else ""
        step = groups * (microbatch or 1)
        raise InputError(
            f"train.batch_size ({batch}) must be a multiple of the {groups} devices that take rows"
            f"{times}. Set it to {-(-batch // step) * step}{other_way}."
        )
    if model.width % shards and run.traits.needs_even_shards:
        raise InputError(
            f"model.width ({model.width}) cannot be sharded over {shards} devices. Set "
            f"execution.mesh.fsdp to one of: {divisors(math.gcd(model.width, devices // tensor))}."
        )
    if tensor > 1 and not run.splits_tensors:
        raise InputError(
            f"transformers has no plan for splitting a {model.architecture} that pinfold can "
            "follow. Unset execution.mesh.tensor."
        )
    if (common := math.gcd(model.effective_kv_heads, model.mlp_width)) % tensor:
        raise InputError(
            f"execution.mesh.tensor ({tensor}) must divide model.kv_heads "
            f"({model.effective_kv_heads}) and model.mlp_width ({model.mlp_width}). "
            f"Choose from: {divisors(math.gcd(common, devices))}."
        )
    return copies, shards, tensor
