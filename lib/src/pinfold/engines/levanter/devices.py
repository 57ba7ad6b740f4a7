"""Setting JAX up, and describing what it found."""

import contextlib
import os
import platform
from collections.abc import Iterator
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from fray.device_flops import device_flops_for_jax_device

from pinfold.engines import processor
from pinfold.engines.engine import RankInfo
from pinfold.nodes.train.spec.execution import Execution
from pinfold.preflight.devices import local_hardware
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import Placement
from pinfold.store.cache import cache_folder
from pinfold.store.records import HardwareFacts

_DETERMINISTIC = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_autotune_level=0")
"""Flags for repeatable results. Autotuning picks kernels by timing, so its choice can vary."""
_OVERLAP = (
    "--xla_gpu_enable_latency_hiding_scheduler=true",
    "--xla_gpu_enable_while_loop_double_buffering=true",
    "--xla_gpu_pipeline_all_gather=on",
    "--xla_gpu_pipeline_all_reduce=on",
    "--xla_gpu_pipeline_reduce_scatter=on",
)


def set_flags(execution: Execution) -> None:
    """Set XLA's flags, before JAX starts. The user's own flags come last, and so win."""
    flags = list(_DETERMINISTIC) if execution.deterministic else []
    if execution.overlap:
        flags += _OVERLAP
    if flags:
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
    if execution.deterministic:
        os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"


def start_jax(rank_info: RankInfo) -> str:
    """Start JAX and return its platform. All runs on this machine share compiled programs."""
    if (rank_info.placement.platform or local_hardware().platform) == "cpu":
        processor.keep_freed_memory()
    # Only rank 0 writes the cache. If it alone found a program there, the others would wait for it
    # to join them in tuning kernels.
    tunes_together = rank_info.coordinator and rank_info.placement.platform in ("gpu", "tpu")
    keep_programs(in_our_cache=not tunes_together)
    if rank_info.coordinator:
        # JAX's preemption service would take SIGTERM, and the worker would never save.
        jax.config.update("jax_enable_preemption_service", False)
        # gRPC would send even these calls through a job's inherited `http_proxy`, and time out.
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        host = rank_info.coordinator.rpartition(":")[0]
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [direct, host]))  # noqa: SIM112
        on_loopback = rank_info.coordinator.startswith("127.")
        jax.distributed.initialize(
            rank_info.coordinator,
            rank_info.placement.nodes,
            rank_info.rank,
            # Detection asks metadata servers, and on Slurm gives a process only one of its GPUs.
            cluster_detection_method="deactivate",
            coordinator_bind_address=rank_info.coordinator if on_loopback else None,
        )
    _check_devices(rank_info.placement)
    return str(jax.default_backend())


def keep_programs(in_our_cache: bool = True) -> None:
    if in_our_cache and not jax.config.jax_compilation_cache_dir:
        # A program compiled for one processor can crash on another that shares the home folder.
        folder = cache_folder("xla") / processor.features()
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # XLA's autotuner would get the same folder. It cannot open a bucket, and races on a disk.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def computing_on(device: Any) -> Iterator[jax.sharding.Mesh]:
    """Compute on one device, with float32 products that an accelerator does not round further."""
    mesh = jax.sharding.Mesh(np.array([device]), ("data",))
    with jax.set_mesh(mesh), hax.axis_mapping({}), jax.default_matmul_precision("highest"):
        yield mesh


def _check_devices(placement: Placement) -> None:
    expected = placement.platform or local_hardware().platform
    try:
        actual, count = jax.default_backend(), jax.local_device_count()
        for device in jax.local_devices():
            (jax.device_put(1.0, device) + 1).block_until_ready()
    except RuntimeError as error:
        raise PinfoldError(
            f"The {expected.upper()} is unusable: {describe_error(error)}"
        ) from error
    if actual != expected:
        other_way = "" if placement.platform else ", or set JAX_PLATFORMS=cpu to train on the CPU"
        raise PinfoldError(
            f"This job needs a {expected.upper()}, but JAX found only a {actual.upper()} on "
            f"{platform.node()}. Check the driver{other_way}."
        )
    if placement.devices_per_node not in (None, count):
        raise PinfoldError(
            f"This job asked for {placement.devices_per_node} devices a node, but JAX found "
            f"{count} on {platform.node()}. Check the node, and the profile's accelerator."
        )


def identity() -> HardwareFacts:
    device = jax.devices()[0]
    hardware = {"platform": device.platform, "devices": jax.device_count()}
    if device.platform != "cpu":
        return hardware | {"kind": device.device_kind}
    return hardware | processor.identity()


def describe_hardware(precision: str) -> HardwareFacts:
    hardware = identity()
    if hardware["platform"] == "cpu":
        return hardware | {"peak_flops": _matmul_flops() * jax.process_count()}
    peak = device_flops_for_jax_device(
        hardware["kind"], "bf16" if precision == "bfloat16" else "fp32"
    )
    return hardware | {"peak_flops": peak and peak * jax.device_count()}


def _matmul_flops() -> float:
    matrix = jnp.ones((processor.MATRIX_SIZE,) * 2, jnp.float32)
    library = f"jax {jax.__version__} in {jax.process_count()}"
    return processor.peak_flops(library, lambda: (matrix @ matrix).block_until_ready())
