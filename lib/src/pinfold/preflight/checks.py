"""Reasons that a run cannot work on some hardware, each with its fix."""

import netrc
import os
from collections.abc import Iterator, Sequence

from pinfold.pins.environment import installed_versions
from pinfold.preflight.hardware import Hardware
from pinfold.preflight.memory import memory_gib
from pinfold.spec.run import Run

_KERNEL_NEEDS = {"nvte": ("gpu", "transformer-engine"), "splash": ("tpu", "libtpu")}


def fits(run: Run, hardware: Hardware) -> bool:
    available = hardware.memory_gib
    return available is None or memory_gib(run, hardware.devices or 1) <= available


def memory_problem(run: Run, hardware: Hardware) -> str | None:
    if fits(run, hardware):
        return None
    share = max(1, run.train.batch_size // (hardware.devices or 1))
    smaller = (size for size in range(min(share, 4096), 0, -1) if share % size == 0)
    fitting = (n for n in smaller if fits(run.override({"execution.microbatch": n}), hardware))
    microbatch = next(fitting, None)
    return (
        f"It needs about {memory_gib(run, hardware.devices or 1):,.1f} GiB a device, and there is "
        f"{hardware.memory_gib:,.1f}. "
        + (f"--microbatch {microbatch} fits." if microbatch else "No microbatch makes it fit.")
    )


def placement_problems(run: Run, hardware: Hardware) -> Iterator[str]:
    if hardware.devices and run.train.batch_size % (
        hardware.devices * (run.execution.microbatch or 1)
    ):
        yield (
            f"train.batch_size ({run.train.batch_size}) must be a multiple of the "
            f"{hardware.devices} devices times the microbatch ({run.execution.microbatch or 1})."
        )
    if needs := _KERNEL_NEEDS.get(run.execution.attention):
        platform, package = needs
        if hardware.platform != platform or package not in installed_versions():
            yield (
                f"The attention kernel {run.execution.attention} needs a {platform.upper()} and "
                f"the package {package}. Here, choose from: auto, jax_flash, vanilla."
            )
    profiler, steps = run.execution.profiler, run.train.total_steps
    if profiler and profiler.start + profiler.steps - 1 > steps:
        yield (
            f"The profiler's window ends at step {profiler.start + profiler.steps - 1}, after the "
            f"run's {steps} steps. Lower execution.profiler.start or execution.profiler.steps."
        )


def credential_problems(run: Run, secrets: Sequence[str]) -> Iterator[str]:
    if unset := [name for name in secrets if not os.environ.get(name)]:
        yield f"The cluster profile names secrets that are not set: export {', '.join(unset)}."
    if "wandb" not in run.execution.trackers:
        return
    mode = os.environ.get("WANDB_MODE", "online")
    if mode == "disabled":
        yield "The wandb tracker was asked for, but WANDB_MODE=disabled. Unset that."
    elif mode not in ("offline", "dryrun") and not _has_wandb_key():
        yield "The wandb tracker needs WANDB_API_KEY, `wandb login`, or WANDB_MODE=offline."


def _has_wandb_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai").split("://")[-1].strip("/")
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False
