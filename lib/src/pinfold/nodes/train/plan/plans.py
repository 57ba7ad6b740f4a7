"""The plan of a training run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pinfold.graph.planning.plans import AnyPlan, Plan
from pinfold.nodes.train.plan.lineage import Parent
from pinfold.nodes.train.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class RunPlan(Plan[Run]):
    """A run with its id. Its steps have been counted, and its defaults are spelled out."""

    tokens: int
    parent: Parent | None = None
    reused_for: str | None = None
    """The id that today's code gives the run, if an earlier run has been taken in its place."""
    needed_steps: tuple[int, ...] = ()
    """The steps whose checkpoints other nodes will read."""

    @property
    def run(self) -> Run:
        return self.node


def runs_among(plans: Iterable[AnyPlan]) -> list[RunPlan]:
    return [plan for plan in plans if isinstance(plan, RunPlan)]


def large_sources_of(run: Run, inputs: Mapping[str, str]) -> dict[str, str]:
    sources = run.data.sources.items()
    return {source.path: inputs[split] for split, source in sources if source.is_large}
