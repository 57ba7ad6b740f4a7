"""Where one node stands, as `--json` and `Results` give it."""

from collections.abc import Mapping
from typing import Any, Literal, Required, TypedDict, cast

from pinfold.store.documents import Document


class MostCost(TypedDict):
    """The most that a search, a comparison or a loop can still take."""

    nodes: int
    """The runs and artifacts that are planned and not finished, and those that it may yet add."""
    hours: float | None
    gpu_hours: float | None


class NodeSummary(TypedDict, total=False):
    """A node's state and results. docs/launching.md describes the keys."""

    name: Required[str]
    id: Required[str]
    kind: Required[Literal["run", "function", "best", "published", "search", "compare", "loop"]]
    state: Required[str]
    path: Required[str]
    final: Required[dict[str, Any]]
    message: Required[str | None]
    damage: Required[list[str]]
    pin: Required[str | None]
    dirty: Required[bool]
    job: Required[Document | None]
    """The scheduler's latest answer on the node's job."""
    waits_for: Required[list[str]]

    # Only for a run.
    step: int
    steps: int | None
    tokens: int | None
    parameters: int | None
    trained_parameters: int | None
    non_embedding_parameters: int | None
    recipe: str | None
    scale: str | None
    rung: dict[str, str] | None
    milestones: list[int]
    tokens_per_second: float | None
    weights_sha256: str | None
    exports: dict[str, dict[str, Any]]
    reused_for: str | None

    # Only for an evaluation.
    model: str

    # Only for a `best`, or a node that grows the graph.
    winner: str | None
    winner_id: str | None
    left_out: list[str]
    seeds: list[str]
    mean: float

    # Only for a node that grows the graph. docs/searching.md has the keys that each kind adds.
    grown: list[str]
    nodes_left: int
    verdict: str | None

    # From `plan`, beside a run's cost.
    needs: list[str]
    action: str
    why: list[str]
    provisional: bool
    spec: dict[str, Any]
    inputs: dict[str, str]
    network: bool
    most: MostCost
    problems: list[str]
    note: str


def with_fields(summary: NodeSummary, fields: Mapping[str, Any]) -> NodeSummary:
    """Return a summary with the keys that one verb adds, such as a benchmark's timings."""
    return cast(NodeSummary, {**summary, **fields})
