"""What planning says of a node: its id, its folder, and the hashes that they come from."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pinfold.graph.planning.graph import AnyNode
from pinfold.nodes.function.spec import Artifact, Best
from pinfold.nodes.train.plan.lineage import Parent
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.identity import recipe_id
from pinfold.project.ids.imports import Imports
from pinfold.project.pins import harness
from pinfold.spec.artifact_kinds import artifact_class
from pinfold.store.documents import Document
from pinfold.store.outputs import relocated, stored_inputs
from pinfold.store.runs import NodeFolder, is_artifact


@dataclass(frozen=True)
class Plan:
    run: Run
    """Resolved: steps counted, defaults spelled out, paths absolute."""
    id: str
    inputs: dict[str, str]
    folder: NodeFolder
    tokens: int
    parent: Parent | None = None
    provisional: bool = False
    """The id will change once a source that planning did not read has been hashed."""
    imports: Imports | None = None
    """None for a run that is known only from its record."""
    reused_for: str | None = None
    """The id that today's code gives the run, if an earlier one has been taken in its place."""
    tokenizing: "TokensPlan | None" = None
    needed_steps: tuple[int, ...] = ()
    """Other nodes will read the checkpoints of these steps."""

    @property
    def node(self) -> Run:
        return self.run


@dataclass(frozen=True)
class ArtifactPlan:
    node: Artifact
    """Resolved: paths absolute, and options in their canonical form."""
    id: str
    inputs: dict[str, str]
    folder: NodeFolder
    provisional: bool = False
    imports: Imports | None = None
    header: Document = field(default_factory=dict)
    """What else its record starts with."""


@dataclass(frozen=True, kw_only=True)
class TokensPlan(ArtifactPlan):
    """The job on CPU nodes that makes a run's data ready. Runs with the same data share it."""

    run: Run
    large: list[str]
    """The splits that are too large for the launcher."""


@dataclass(frozen=True)
class Choice:
    """A `Best` whose candidates have all ended."""

    node: Best
    id: str
    winner: str
    folder: NodeFolder
    """The winner's."""
    left_out: tuple[str, ...]
    seeds: tuple[str, ...] = ()
    """The candidates whose mean won, if several differ only in their seeds."""
    mean: float | None = None


@dataclass(frozen=True)
class Waiting:
    """A node that has no final id, since not all of its inputs have been made."""

    node: AnyNode
    id: str
    folder: NodeFolder
    """Nothing is ever written there. It gives a name to a request to stop."""
    waits_for: tuple[str, ...]
    preview: Plan | ArtifactPlan | None = None
    """As far as it can be planned. None if its length or its model is not known."""
    sized: Run | Artifact | None = None
    """What to hold against the hardware. None if its model is not known."""
    problem: str | None = None
    """Its inputs are made, and do not suit it."""
    tokenizing: TokensPlan | None = None
    """Its length is not known until this has been made."""


Workable = Plan | ArtifactPlan
AnyPlan = Plan | ArtifactPlan | Choice | Waiting


def record_header(plan: Workable, experiment: str) -> Document:
    """What a node's record says before any work."""
    header = {
        "id": plan.id,
        "name": plan.node.label,
        "experiment": experiment,
        **(_run_header(plan) if isinstance(plan, Plan) else {"kind": "artifact", **plan.header}),
        "spec": plan.node.to_dict(),
        "inputs": plan.inputs,
        "harness": harness.describe(),
        **({"imports": plan.imports.describe()} if plan.imports else {}),
    }
    return header | {"needs": {name: one.describe() for name, one in stored_inputs(header).items()}}


def stored_plan(folder: NodeFolder) -> Workable | None:
    """From its record alone, whatever options or edits have come since."""
    if not (record := folder.read_record()):
        return None
    name, inputs, spec = folder.location.name, record["inputs"], record["spec"]
    if is_artifact(record):
        return ArtifactPlan(artifact_class(spec).from_dict(spec), name, inputs, folder)
    run = Run.from_dict(spec)
    moved = {setting: relocated(path, folder.store) for setting, path in run.locations.items()}
    return Plan(with_paths(run, moved), name, inputs, folder, record["tokens"])


def with_paths[N: (Run, Artifact)](node: N, paths: dict[str, str]) -> N:
    """Only where each path leads changes, so what its source declares still holds."""
    declared = {
        f"{setting}.{name}": source.get(name)
        for setting, source in node.sources.items()
        for name in ("tokens", "pairs", "sha256")
    }
    return node.override(paths | declared)


def tokenizing_of(plan: AnyPlan) -> TokensPlan | None:
    return plan.tokenizing if isinstance(plan, Plan | Waiting) else None


def runs_among(plans: Iterable[AnyPlan]) -> list[Plan]:
    return [plan for plan in plans if isinstance(plan, Plan)]


def workable_among(plans: Iterable[AnyPlan]) -> list[Workable]:
    return [plan for plan in plans if isinstance(plan, Plan | ArtifactPlan)]


def _run_header(plan: Plan) -> Document:
    run = plan.run
    return {
        "parameters": run.parameters,
        "trained_parameters": run.trained_parameters,
        "non_embedding_parameters": run.non_embedding_parameters,
        "flops_per_token": run.flops_per_token,
        "steps": run.train.total_steps,
        "tokens": plan.tokens,
        **({"milestones": run.milestones} if run.milestones else {}),
        "recipe": recipe_id(run.to_dict(), plan.inputs),
        "lineage": plan.parent.describe() if plan.parent else None,
    }
