"""The shapes of what a store holds as JSON.

They are dicts, so that a key which another harness wrote is kept, and stays under the file's seal.
A key is required only if every harness has written it.
"""

from typing import Any, Literal, NotRequired, Required, TypedDict

from pinfold.guard.reports import GuardReport

State = Literal["planned", "running", "done", "failed", "diverged", "stopped"]
Row = dict[str, int | float | None]
"""Metrics by name. JSON has no NaN, so a value that is not finite is None."""
Settings = dict[str, Any]
"""A spec's `to_dict`, from a harness whose settings may not be ours."""


class Checksum(TypedDict):
    size: int
    crc32: str
    version: NotRequired[str | None]
    """What the file system said when it was written. While that holds, nobody has touched it."""


class OutputFile(TypedDict):
    size: int
    sha256: str
    version: NotRequired[str | None]


class CurveMark(TypedDict):
    """Where `metrics.jsonl` stood at a step."""

    size: int
    crc32: str
    first_step: int | None
    gaps: list[list[int]]
    final: NotRequired[Row]
    """In a checkpoint. A record has its own."""


class Export(TypedDict):
    step: int
    weights_sha256: NotRequired[str]
    verified_tokens: NotRequired[int]
    logit_error: dict[str, float]
    files: NotRequired[dict[str, Checksum]]


class Lineage(TypedDict, total=False):
    id: Required[str]
    step: Required[int | None]
    name: str
    path: str
    load: str
    weights_sha256: str


class Need(TypedDict):
    id: str
    kind: Literal["run", "artifact"]
    part: str


class Harness(TypedDict, total=False):
    rev: str | None
    tree: str
    dirty: bool


class Attempt(TypedDict, total=False):
    outcome: Required[str]
    """A state, or `lost` if its worker ended without notice."""
    number: int
    started: str
    ended: str
    message: str | None
    phase: str
    start_step: int
    end_step: int
    interrupted_by: str
    gang: str
    """The same for the attempts of one job."""
    cluster: str
    submission: int | None
    job: dict[str, Any] | None
    host: str
    hosts: list[str]
    pid: int
    python: str
    harness: str | None
    execution: Settings
    checkpoints: Settings
    resources: Settings
    environment: dict[str, str]
    forwarded: dict[str, str]
    secrets: list[str]
    hardware: dict[str, Any]
    attention: str | None
    loss_kernel: str | None
    microbatch: int
    mesh: list[int]
    compiled: bool
    probes: dict[str, float]


class Scored(TypedDict):
    """The model of an evaluation."""

    name: str
    weights_sha256: str | None
    """If a run trained it."""
    key: NotRequired[str]
    """If a run trained it: its `model_key`."""
    files_sha256: NotRequired[str]
    """Of a Hugging Face folder, as a run that starts from it has it among its inputs."""
    started_from: list[str]
    """What names the weights that this run began with."""


class ScoredSet(TypedDict):
    key: str
    """Of all that decides its scores. They are kept under it in the store's cache."""
    measure: str
    """The same without the model and the harness: what two models' scores must share."""


class Record(TypedDict, total=False):
    """A node's `record.json`."""

    id: Required[str]
    name: Required[str]
    state: Required[State]
    harness: Required[Harness]
    spec: Required[Settings]
    inputs: Required[dict[str, str]]
    closure: Required[dict[str, dict[str, str] | None]]
    """By part, the hash of each file in `objects/`. A part that stayed where it lay is None."""
    attempts: Required[list[Attempt]]
    final: Required[Row]
    kind: Literal["artifact"]
    node_class: str
    """The public name of the node's class, such as `Map`. Earlier records lack it."""
    experiment: str
    scale: str | None
    message: str | None
    imports: dict[str, dict[str, str]]
    needs: dict[str, Need]
    guard: GuardReport | None
    """None for a node that runs no code of the experiment."""
    edited: bool
    """Its seal was once found broken."""

    scored: Scored
    sets: dict[str, ScoredSet]
    """These two are an evaluation's."""
    files: dict[str, OutputFile]
    files_sha256: str | None
    """Of an artifact's `files.json`, which stands in for a long list. All below are a run's."""

    steps: int
    tokens: int
    parameters: int | float
    """As a torch task gave it."""
    trained_parameters: int | float
    non_embedding_parameters: int | float
    milestones: list[int]
    recipe: str
    lineage: Lineage | None
    continues: dict[str, Any]
    data: dict[str, dict[str, Any]]
    caches: list[str]
    curve: CurveMark | None
    tokens_per_second: float | None
    weights_sha256: str | None
    exports: dict[str, Export]


class CheckpointMarker(TypedDict):
    weights_sha256: str
    step: NotRequired[int]
    curve: NotRequired[CurveMark | None]
    interim: NotRequired[bool]


class Checksums(TypedDict):
    files: dict[str, Checksum]


class JobEnd(TypedDict):
    state: Literal["queued", "running", "succeeded", "failed", "cancelled", "forgotten"]
    detail: str


class ArrayPlace(TypedDict):
    """A node's place in an array that has a task for each of several nodes."""

    task: int
    first: str
    """The id of the first task's node."""
    nodes: NotRequired[list[str]]
    """Every task's node. Only the first has this list."""


class SubmissionRecord(TypedDict):
    number: int
    action: str
    cluster: Settings
    attempts_before: int
    job: dict[str, Any] | None
    """The scheduler's answer, once it has come."""
    end: JobEnd | None
    run: NotRequired[str]
    """The node's name."""
    submitted: NotRequired[float]
    own_launcher: NotRequired[bool]
    array: NotRequired[ArrayPlace]


class ClaimRecord(TypedDict):
    machine: str
    pid: int
    started: float
    renewed: float
    released: bool
