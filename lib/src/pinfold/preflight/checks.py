"""Reasons that a run cannot work where it is sent, each with its fix. None needs the cluster."""

import collections
import netrc
import os
import shutil
from collections.abc import Iterator

from pinfold.data.sources.files import size_of
from pinfold.data.sources.inputs import Input
from pinfold.machine import CPU_COMPILER, installed_versions
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.devices import Hardware
from pinfold.preflight.hardware import hardware_of, has_cuda
from pinfold.preflight.kernels import KERNEL_NEEDS, kernel_problem
from pinfold.project.locks.lock import Lock
from pinfold.spec.cluster import Cluster
from pinfold.spec.node import Node
from pinfold.spec.paths import is_url, why_missing
from pinfold.store.location import SHARDED_SCHEMES
from pinfold.store.objects import MAX_STORED_DATA_BYTES
from pinfold.store.outputs import StoredPath
from pinfold.store.runs import Store

_RUNTIMES = {"gpu": ("jax-cuda", "pinfold[gpu]"), "tpu": ("libtpu", "jax[tpu]")}


def missing_inputs(node: Node) -> Iterator[str]:
    by_reason = collections.defaultdict(list)
    for setting, path in node.locations.items():
        if setting not in node.references:
            by_reason[why_missing(path)].append(setting.removesuffix(".path"))
    for why in filter(None, by_reason):
        yield f"It lacks {' and '.join(by_reason[why])}. {why}"


def packages_on(cluster: Cluster, platform: str, lock: Lock) -> set[str]:
    """Return the names of the packages that a worker on this cluster will have."""
    if cluster.installs:
        return {p.name for p in lock.packages if p.extra in (None, platform)}
    return {*installed_versions(), *(p.name for p in lock.packages if p.extra == platform)}


def software_problems(run: Run, cluster: Cluster, hardware: Hardware, lock: Lock) -> Iterator[str]:
    platform = hardware.platform
    packages = packages_on(cluster, platform, lock)
    fix = f"List %s as {platform} under [tool.pinfold.accelerators], and run `uv run pinfold lock`."
    runtime = _RUNTIMES.get(platform)
    if run.engine_name == "torch":
        yield from _torch_problems(run, cluster, hardware, packages)
    elif runtime and not any(name.startswith(runtime[0]) for name in packages):
        yield f"Nothing in the lock can drive a {platform.upper()}. {fix % runtime[1]}"
    kernel = run.execution.attention
    if problem := kernel_problem(run, platform):
        yield problem
    elif kernel in KERNEL_NEEDS and (package := KERNEL_NEEDS[kernel][1]) not in packages:
        yield (
            f"The attention kernel {kernel} needs {package}, which the lock does not have. "
            f"{fix % package} Or pass --attention auto."
        )
    if cluster.is_this_machine and cluster.node_count > 1 and platform != "cpu":
        yield "Several nodes on one machine would fight for its accelerators. Use one."
    profiler, steps = run.execution.profiler, run.train.total_steps
    if profiler and profiler.start + profiler.steps - 1 > steps:
        yield (
            f"The profiler's window ends at step {profiler.start + profiler.steps - 1}, after the "
            f"run's {steps} steps. Lower execution.profiler.start or execution.profiler.steps."
        )


def _torch_problems(
    run: Run, cluster: Cluster, hardware: Hardware, packages: set[str]
) -> Iterator[str]:
    if "torch" not in packages:
        yield "torch is not locked. Add it to the dependencies, and run `uv run pinfold lock`."
    elif not run.torch and not {"transformers", "peft"} <= packages:
        yield "transformers and PEFT are not locked. Depend on pinfold[torch], and lock again."
    elif hardware.platform == "tpu":
        yield "The torch worker runs on CPUs and NVIDIA GPUs, not on a TPU. Choose another cluster."
    elif hardware.platform == "gpu" and not has_cuda(packages):
        yield "The locked torch is a CPU build. Lock the CUDA one: docs/torch.md says how."
    compiler = os.environ.get("CXX") or CPU_COMPILER
    if run.execution.compile and cluster.is_this_machine and not shutil.which(compiler):
        yield f"torch.compile needs {compiler}. Install it, or pass --compile off."
    if (run.execution.capture_step or 0) > run.train.total_steps:
        yield f"execution.capture_step is after the run's {run.train.total_steps} steps. Lower it."
    if cluster.is_this_machine and (run.execution.devices or 0) > (hardware.devices or 0):
        yield f"execution.devices is more than the {hardware.devices} GPU(s) here. Lower it."


def checkpoint_problems(run: Run, cluster: Cluster, store: Store) -> Iterator[str]:
    where = str(store.location)
    is_spread = cluster.node_count > 1 or (
        run.traits.has_process_per_device and hardware_of(cluster, run).devices != 1
    )
    if is_spread and is_url(where) and not where.startswith(SHARDED_SCHEMES):
        yield f"Several nodes cannot checkpoint to {where}. Use a folder, s3:// or gs://."


def storage_problems(node: Node, cluster: Cluster, store: Store) -> Iterator[str]:
    where = str(store.location)
    packages = cluster.packages or ""
    is_in_reach = packages.startswith("s3://") or (
        cluster.sees_local_files and not is_url(packages)
    )
    if packages and cluster.installs and not is_in_reach:
        yield f"The nodes of {cluster.name} cannot install from {packages}. Push to an s3:// store."
    if cluster.sees_local_files:
        return
    if not is_url(where):
        yield (
            f"The store {where} is a folder on this machine, which a job on {cluster.name} cannot "
            "see. Pass --store s3://BUCKET/PREFIX, or set store in the profile."
        )
    for setting, path in node.locations.items():
        is_input = setting in node.declared_inputs
        is_data = setting.startswith("data.") and not is_input
        if is_data or node.is_source_path(setting) or is_url(path):
            continue
        if is_url(where) and not (is_input and Input(path).travels):
            yield f"{setting} is {path}, which {cluster.name} cannot see. Copy it to the store."
    for setting, source in node.sources.items():
        # A run's data is copied into the store, but what another node has made for a map is not.
        is_left_here = not node.trains and is_url(where) and StoredPath.parse(source.path)
        if is_left_here and not is_url(source.path):
            yield f"{cluster.name} cannot see {setting}, {source.path}. Make it in {where}."
        elif not is_url(source.path) and size_of(source) > MAX_STORED_DATA_BYTES:
            yield (
                f"{setting} is on this machine, and too large to travel with the job. Copy it "
                f"with `uv run pinfold stage {'--raw ' if source.raw else ''}{source.path} "
                "s3://BUCKET/PREFIX`, and point at that."
            )


def tracker_problems(run: Run, cluster: Cluster) -> Iterator[str]:
    if "wandb" not in run.execution.trackers:
        return
    mode = os.environ.get("WANDB_MODE", "online")
    if mode == "disabled":
        yield "The wandb tracker was asked for, but WANDB_MODE=disabled. Unset that."
    elif mode in ("offline", "dryrun"):
        return
    elif not cluster.sends_secrets:
        if "WANDB_API_KEY" not in cluster.secrets:
            yield "The wandb tracker needs WANDB_API_KEY on the cluster. Then name it in secrets."
    elif os.environ.get("WANDB_API_KEY"):
        return
    elif not cluster.sees_local_files:
        yield f"The wandb tracker needs WANDB_API_KEY here, to pass on to {cluster.name}."
    elif not _has_wandb_login():
        yield "The wandb tracker needs WANDB_API_KEY, `wandb login`, or WANDB_MODE=offline."


def _has_wandb_login() -> bool:
    if os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai").split("://")[-1].strip("/")
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False
