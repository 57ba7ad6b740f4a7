"""The verb `list`."""

import collections
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from pinfold.analysis.comparable import unlike
from pinfold.analysis.tables import number, printable, table
from pinfold.project.project import Project, commits_between, discover
from pinfold.project.reproduce.results import COMMITTED_SCALES, final_metrics, read_results
from pinfold.spec.errors import PinfoldError
from pinfold.store.records import Row
from pinfold.store.runs import Store
from pinfold.workspace.result import Result


class CommittedRun(TypedDict):
    name: str
    id: str
    final: Row
    is_like_first: bool
    """Whether its loss can be compared with that of the scale's first run."""


class ListedExperiment(TypedDict):
    name: str
    path: str
    results: dict[str, list[CommittedRun]]
    """The committed results, by scale."""
    problems: list[str]
    runs: dict[str, int]
    """The number of runs in each state, in the experiment's own store."""

    # These are absent if its pyproject.toml cannot be read.
    description: NotRequired[str | None]
    frozen: NotRequired[bool]
    pin: NotRequired[dict[str, str] | None]
    behind: NotRequired[int | None]
    """The number of harness commits since its pin, if git knows the pin."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Listing(Result):
    experiments: list[ListedExperiment]


def list_experiments() -> Listing:
    """Show each experiment, how far its pin is behind, and its results."""
    root, folders = discover(Path.cwd())
    experiments = [describe_experiment(root, folder) for folder in folders]
    notes = [printable(problem) for listed in experiments for problem in listed["problems"]]
    text = "\n\n".join(filter(None, [table(list(map(_row, experiments))), "\n".join(notes)]))
    return Listing(experiments=experiments, text=text)


def describe_experiment(root: Path, folder: Path) -> ListedExperiment:
    """Describe an experiment. An unreadable file goes into `problems`, and the rest is shown."""
    experiment = ListedExperiment(
        name=folder.name, path=str(folder), results={}, problems=[], runs={}
    )
    try:
        project = Project.load(folder)
        behind = commits_between(root, project.pin, "HEAD") if project.pin else None
        experiment |= {
            "description": project.setting("project", "description"),
            "frozen": project.frozen,
            "pin": vars(project.pin) if project.pin else None,
            "behind": None if behind is None else len(behind),
        }
    except PinfoldError as error:
        experiment["problems"].append(str(error))
    for scale in COMMITTED_SCALES:
        try:
            outcomes = read_results(folder, scale) or []
            experiment["results"][scale] = [
                CommittedRun(
                    name=run["name"],
                    id=run["id"],
                    final=final_metrics(run),
                    is_like_first=not unlike(outcomes[0]["facts"], run["facts"]),
                )
                for run in outcomes
            ]
        except PinfoldError as error:
            experiment["problems"].append(str(error))
    store = Store.open(str(folder / "runs"))
    statuses = [store.run(run_id).status() for run_id in store.run_ids()]
    experiment["problems"] += [
        status.message for status in statuses if status.message and not status.record
    ]
    return experiment | {"runs": dict(collections.Counter(status.state for status in statuses))}


def best_run(experiment: ListedExperiment, scale: str) -> CommittedRun | None:
    """Return the committed run with the lowest validation loss, among those that are comparable."""
    alike = (run for run in experiment["results"].get(scale, []) if run["is_like_first"])
    scored = (run for run in alike if run["final"].get("eval/loss") is not None)
    return min(scored, key=lambda run: run["final"]["eval/loss"] or 0, default=None)


def _row(experiment: ListedExperiment) -> dict[str, str]:
    def best(scale: str) -> float | None:
        run = best_run(experiment, scale)
        return run["final"]["eval/loss"] if run else None

    pin, behind = experiment.get("pin"), experiment.get("behind")
    return {
        "name": experiment["name"],
        "pin": (pin["rev"][:12] if pin else "") + (" (frozen)" if experiment.get("frozen") else ""),
        "commits behind": "unknown" if pin and behind is None else number(behind, "d"),
        **{f"{scale} eval/loss": number(best(scale), ".4f") for scale in COMMITTED_SCALES},
        "in runs/": ", ".join(f"{count} {state}" for state, count in experiment["runs"].items()),
        "description": str(experiment.get("description") or ""),
    }
