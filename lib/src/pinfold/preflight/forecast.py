"""What `plan` predicts for a node, as `--json` gives it."""

from typing import TypedDict

from pinfold.store.records import HardwareFacts


class Cost(TypedDict, total=False):
    """What a run will take. docs/launching.md describes the keys."""

    memory_gib: float | None
    memory: dict[str, float] | None
    host_memory_gib: float | None
    disk_gib: float | None
    store_gib: float | None
    fits: bool | None
    microbatch: int | None
    attention: str | None
    loss_kernel: str | None
    nodes: int | None
    hardware: HardwareFacts | None
    mfu: float | None
    hours: float | None
    gpu_hours: float | None


class RungPlan(TypedDict, total=False):
    """What `plan` adds to the summary of a ladder's run."""

    batch_tokens: int
    devices: int
    accumulation: int
    lr: float
    warmup_steps: int
    milestones: list[int]


class CompiledMemory(TypedDict):
    """XLA's own count of a step's memory."""

    platform: str
    """The platform that the step was compiled for."""
    memory_gib: float
    parts: dict[str, float]


class Forecast(Cost, RungPlan, total=False):
    """What a kind of node adds to a node's summary in `plan`."""

    problems: list[str]
    exact: CompiledMemory
    note: str
    """A line that `plan` prints below its tables."""
