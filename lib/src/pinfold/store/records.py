"""The shapes of what a store holds as JSON.

They are dicts, so that a key which another harness wrote is kept, and stays under the file's seal
(the hash of its content). A key is required only if every version of the harness has written it.
"""

from typing import Any, Literal, NotRequired, Required, TypedDict

from pinfold.guard.reports import GuardReport

State = Literal["planned", "running", "done", "failed", "diverged", "stopped"]
Row = dict[str, int | float | None]
"""Metrics by name. JSON has no NaN, so a value that is not finite is None."""
SettingsJson = dict[str, Any]
"""A spec's `to_dict`, from a harness whose settings may not be ours."""
Closure = dict[str, dict[str, str] | None]
"""The hash of each file in `objects/`, by part. A part that was not copied there is None."""
SplitCounts = dict[str, Any]
"""What became of a split's rows, such as how many were kept. The keys depend on its kind."""
HardwareFacts = dict[str, Any]
"""An engine's description of its devices. The keys depend on the engine and the platform."""


def without_timings(metrics: Row) -> Row:
    """Return the metrics that do not depend on the clock."""
    return {name: value for name, value in metrics.items() if not name.startswith("throughput/")}


class Checksum(TypedDict):
    size: int
    crc32: str
    version: NotRequired[str | None]
    """The file system's version of the file when it was written. A later write changes it."""


class OutputFile(TypedDict):
    size: int
    sha256: str
    version: NotRequired[str | None]


class CurveMark(TypedDict):
    """The state of `metrics.jsonl` at a step."""

    size: int
    crc32: str
    first_step: int | None
    gaps: list[list[int]]
    final: NotRequired[Row]
    """The last value of each metric. Only checkpoints have it: a record has its own `final`."""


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


class EngineSetup(TypedDict, total=False):
    """How an engine carries out a run on the devices that it has found."""

    hardware: HardwareFacts
    attention: str | None
    loss_kernel: str | None
    microbatch: int
    mesh: list[int]
    compiled: bool


class Attempt(EngineSetup, total=False):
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
    """A name that all the attempts of one job share."""
    launch: str | None
    """The id of the launch that started the attempt's job."""
    cluster: str
    submission: int | None
    job: dict[str, Any] | None
    host: str
    hosts: list[str]
    pid: int
    python: str
    harness: str | None
    execution: SettingsJson
    checkpoints: SettingsJson
    resources: SettingsJson
    environment: dict[str, str]
    forwarded: dict[str, str]
    secrets: list[str]
    probes: dict[str, float]


class Scored(TypedDict):
    """The model that an evaluation scores."""

    name: str
    weights_sha256: str | None
    """The hash of the model's weights, if a run trained it."""
    key: NotRequired[str]
    """The model's `model_key`, if a run trained it."""
    files_sha256: NotRequired[str]
    """The hash of a Hugging Face folder, as in the `inputs` of a run that starts from it."""
    started_from: list[str]
    """The hashes that identify the weights from which the model's run started."""


class ScoredSet(TypedDict):
    key: str
    """The hash of all that decides the set's scores, and their key in the store's cache."""
    measure: str
    """A hash like `key`, without the model and the harness. Comparable scores must share it."""
    journal: NotRequired[str]
    """The key of the journal in the store's cache that has the model's work on such sets."""


class Outputs(TypedDict, total=False):
    """The fields of a record that the node's work fills in, apart from its metrics."""

    guard: GuardReport | None
    """The guard's report, or None for a node that runs no code of the experiment."""
    data: dict[str, SplitCounts]

    # Only artifacts have these two.
    files: dict[str, OutputFile]
    files_sha256: str | None
    """The hash of an artifact's `files.json`, which replaces `files` when the list is long."""

    # Only runs have the fields below.
    curve: CurveMark | None
    tokens_per_second: float | None
    weights_sha256: str | None
    exports: dict[str, Export]


class FinalFields(Outputs, total=False):
    """What an attempt writes into the record as it ends."""

    final: Row


class KindHeader(TypedDict, total=False):
    """The fields that a kind of node puts into a record before any work."""

    kind: Literal["artifact"]

    # Only evaluations, samples and exports have these.
    scored: Scored
    sets: dict[str, ScoredSet]
    run: SettingsJson
    """The run whose checkpoint is read, cut down to its model."""
    engine: str
    checkpoint_sha256: str
    """The hash of that checkpoint's weights."""

    # Only runs have the fields below.
    steps: int
    tokens: int
    flops_per_token: float | None
    parameters: int | float
    """The number of parameters. It can be a float where a torch task supplies it."""
    trained_parameters: int | float
    non_embedding_parameters: int | float
    milestones: list[int]
    recipe: str
    lineage: Lineage | None


class PartialHeader(KindHeader):
    """As much of a header as is known of a node that still waits for its inputs."""

    id: str
    name: str
    spec: SettingsJson


class Header(PartialHeader, total=False):
    """All that a node's record says before any work."""

    harness: Required[Harness]
    inputs: Required[dict[str, str]]
    node_class: str
    """The public name of the node's class, such as `Map`. Earlier records lack it."""
    experiment: str
    scale: str | None
    imports: dict[str, dict[str, str]]
    lab: dict[str, Harness]
    """The pin of each of the lab's own packages that the node imports."""
    needs: dict[str, Need]


class Record(Header, Outputs, total=False):
    """A node's `record.json`."""

    state: Required[State]
    closure: Required[Closure]
    attempts: Required[list[Attempt]]
    final: Required[Row]
    message: str | None
    edited: bool
    """Whether the record was ever found not to match its own hash."""

    # Only runs have these two.
    continues: dict[str, Any]
    caches: list[str]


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
    cluster: SettingsJson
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
