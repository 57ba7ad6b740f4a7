"""What a run needs beside its devices' memory: each host's memory and disk, and room in the store.

These are counted from shapes, as upper bounds.
"""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.spec import is_worth_caching
from pinfold.preflight.devices import GIB, Hardware
from pinfold.preflight.memory import FLOAT32_BYTES, STAGED_BYTES, state_bytes
from pinfold.spec.cluster import Cluster
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.store.location import SHARDED_SCHEMES

_PROCESS_GIB = {"cpu": 1.5, "gpu": 3.0, "tpu": 3.0}
"""The memory of a framework with its runtime. The figures for accelerators are guesses."""
_TORCH_CPU_GIB = 1.1
"""The memory of a torch process on a CPU, beside its tensors. It was fitted to real ranks."""
_PACKAGES_GIB = {"cpu": 2.5, "gpu": 8.0, "tpu": 3.0}
_TORCH_PACKAGES_GIB = 5.5
_ANY_FEES = "MARIN_I_WILL_PAY_FOR_ALL_FEES"


@dataclass(frozen=True)
class Needs:
    """A run's needs in GiB: host memory and disk for one node, and space in the store."""

    host_memory_gib: float
    disk_gib: float
    store_gib: float


def host_needs(run: Run, cluster: Cluster, hardware: Hardware, store: str) -> Needs:
    weights, state, nodes = FLOAT32_BYTES * run.parameters, state_bytes(run), cluster.node_count
    devices, is_torch = hardware.devices or 1, run.engine_name == "torch"
    processes = -(-devices // nodes) if is_torch else 1
    if is_torch:
        mesh = run.execution.mesh
        parts = mesh.fsdp * mesh.tensor if mesh.fsdp else max(1, devices // (mesh.data or 1))
        # Each process copies all that it holds of a checkpoint.
        loading, saving = processes * _torch_loading_bytes(run), processes * state / parts
    else:
        # Levanter reads a pretrained model whole, and TensorStore encodes a copy of staged state.
        loading = 2 * weights * bool(run.model.weights)
        saving = 2 * min(state / nodes, STAGED_BYTES)
        saving += 2 * weights * bool(run.rl)  # Its sampler's weights pass through the host.
    is_exported_here = run.is_exported and not run.is_exported_on_cpu
    # An export for a remote store is built in the temporary folder, as are some checkpoints.
    # A CPU node that exports gets the same disk as the others.
    built = weights * run.is_exported * is_url(store)
    staged = state * (is_url(store) and not store.startswith(SHARDED_SCHEMES))
    # On a TPU worker, that folder is memory.
    in_memory = (built * is_exported_here + staged) * (hardware.platform == "tpu")
    exporting = export_bytes(run) + in_memory if is_exported_here else in_memory
    packages = max(_PACKAGES_GIB[hardware.platform], _TORCH_PACKAGES_GIB * is_torch)
    downloads = _download_bytes(run) + _teacher_download_bytes(run) + _target_bytes(run)
    process_gib = _TORCH_CPU_GIB if is_torch and hardware.platform == "cpu" else None
    return Needs(
        round(
            processes * (process_gib or _PROCESS_GIB[hardware.platform])
            + max(loading, saving, exporting) / GIB,
            2,
        ),
        round(packages * cluster.installs + (built + staged + downloads) / GIB, 2),
        round(_stored_bytes(run, weights, state) / GIB, 3),
    )


def _torch_loading_bytes(run: Run) -> float:
    """Return what one process holds beside its shards, while it makes the first weights."""
    if run.torch:  # A task builds its model in one piece.
        return FLOAT32_BYTES * run.parameters
    # One tensor as it is read, as it is converted, and as it arrives from another rank.
    return 3 * FLOAT32_BYTES * _largest_tensor(run)


def _largest_tensor(run: Run) -> int:
    return max(each.size for each in run.inventory.parameters.values())


def _download_bytes(run: Run) -> float:
    """Return the disk that pretrained weights take on a node. torch reads a bucket's in place."""
    path = run.model.weights or ""
    if not has_revision(path):
        return FLOAT32_BYTES * run.parameters * (is_url(path) and run.engine_name != "torch")
    config = Pretrained(path).config
    is_narrow = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    return run.parameters * (2 if is_narrow else FLOAT32_BYTES)


def _teacher_download_bytes(run: Run) -> float:
    if not (run.distill and is_url(path := run.distill.teacher)) or why_missing(path):
        return 0
    return FLOAT32_BYTES * Pretrained(path).model.parameters


def _target_bytes(run: Run) -> float:
    """Return the size of a teacher's likeliest tokens for the corpus.

    As with the tokens themselves, only a declared size counts.
    """
    if not run.distill:
        return 0
    seen = (run.train.steps or 0) * run.train.tokens_per_step
    sources = run.data.sources.items()
    declared = sum(source.tokens or 0 for split, source in sources if is_trained_on(split))
    return 8 * run.distill.top_k * declared if is_worth_caching(seen, declared) else 0


def export_bytes(run: Run) -> float:
    """Return the memory that an export needs beside the weights.

    Its check holds an embedding table, a layer and a row's activations.
    """
    model, length = run.model, run.train.seq_len
    row = length * (8 * model.width + 5 * model.mlp_width)
    if not model.is_native:  # Two tensors are kept as they are converted, and all logits are made.
        return FLOAT32_BYTES * (4 * _largest_tensor(run) + row + 2 * length * model.vocab_size)
    return FLOAT32_BYTES * (
        2 * model.vocab_size * model.width + 2 * model.layer_matrix_parameters + row
    )


def export_node_gib(run: Run) -> float:
    """Return the memory needed by a CPU node that exports the run."""
    return _PROCESS_GIB["cpu"] + (3 * FLOAT32_BYTES * run.parameters + 2 * export_bytes(run)) / GIB


def _stored_bytes(run: Run, weights: float, state: float) -> float:
    """Return the most that a run holds in the store at once.

    Checkpoints that are saved on a timer count only where `keep` bounds them.
    """
    if run.benchmark:
        return 0
    policy, steps = run.checkpoints, run.train.steps or 0
    counted = 2 + steps // policy.every if policy.every else 2
    # Beside those that are kept: an interim one, the last good one, and the one being written.
    checkpoints = (policy.keep or counted) + 3 + (len(run.milestones) if steps else 0)
    exports = run.is_exported * (1 + steps // policy.export_every if policy.export_every else 1)
    sources = run.data.sources.values()
    tokens = sum(s.tokens or 0 for s in sources) * (2 if run.model.vocab_size <= 2**16 else 4)
    rollouts = run.rl.stored_mib * 2**20 if run.rl else 0
    return checkpoints * state + exports * weights + tokens + rollouts + _target_bytes(run)


def node_problems(needs: Needs, cluster: Cluster) -> Iterator[str]:
    """Yield each way in which a node needs more than the profile asks its scheduler for."""
    if cluster.is_this_machine:
        return
    memory, disk = cluster.node_memory_gib, cluster.node_disk_gib
    if memory and needs.host_memory_gib > memory:
        yield (
            f"Each node needs about {needs.host_memory_gib:,.0f} GiB of host memory, and gets "
            f"{memory:,g}. Raise memory_gib in the profile."
        )
    if disk and needs.disk_gib > disk:
        yield (
            f"Each node needs about {needs.disk_gib:,.0f} GiB of disk, and gets {disk:,g}. Raise "
            f"{cluster.backend}.disk_gib in the profile."
        )


def region_problem(run: Run, cluster: Cluster, store: str) -> str | None:
    """Return a problem if the store's bucket seems to be in another region than the job.

    Planning contacts no server, so this goes by a region in the bucket's name. Workers do ask.
    """
    regions = cluster.get("iris.regions") if "iris" in cluster.field_types() else None
    will_pay = _ANY_FEES in (cluster.env or {})
    if not (regions and store.startswith("gs://")) or will_pay or state_bytes(run) < GIB / 10:
        return None
    bucket = store.split("/")[2]
    bucket_regions = [
        region for region in regions if re.search(rf"\b{re.escape(region.lower())}\b", bucket)
    ]
    if not bucket_regions or cluster.get("iris.region") in bucket_regions:
        return None
    return (
        f"The bucket {bucket} is in {bucket_regions[0]}, and Levanter moves at most 10 GiB between "
        f"regions. Pass --region {bucket_regions[0]}, or a --store in the job's region."
    )


def store_warning(needs: Needs, store: str) -> str | None:
    """Return a warning if a local store may run out of space.

    It is only a warning, since some of the run's files may be there already.
    """
    if is_url(store):
        return None
    folder = next(path for path in (Path(store), *Path(store).parents) if path.exists())
    free = shutil.disk_usage(folder).free / GIB
    if needs.store_gib <= free:
        return None
    return (
        f"A run's checkpoints and exports take up to {needs.store_gib:,.1f} GiB, and {folder} has "
        f"{free:,.1f} free. Lower checkpoints.keep, or choose another --store."
    )
