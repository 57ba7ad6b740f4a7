"""What runs wrote during reinforcement learning, as a table and for a report."""

from collections.abc import Sequence
from typing import Any, TypedDict

from pinfold.analysis.overview import Stored
from pinfold.spec.errors import InputError
from pinfold.store.documents import UnreadableError
from pinfold.store.rollouts import RolloutRow, RolloutShelf
from pinfold.store.runs import NodeFolder

_MOST_RUNS, _MOST_SAMPLES = 20, 8


class ShownRollouts(TypedDict):
    name: str
    rows: list[RolloutRow]


def rollout_frame(path: str) -> Any:
    """Return a data frame of a run's stored rollouts, with a column for each named reward."""
    import pandas

    folder = NodeFolder.open(path)
    if not folder.read_record():
        raise InputError(f"There is no run at {path}. Give the path that `status --json` shows.")
    shelf = RolloutShelf(folder.location)
    if not (steps := shelf.steps()):
        raise InputError(
            f"The run at {path} has stored no rollouts. Only a run with rl does, once it has taken "
            "a step, and only within its rl.stored_mib."
        )
    return pandas.DataFrame(
        {name: value for name, value in row.items() if name != "rewards"}
        | {f"{name}_reward": value for name, value in row["rewards"].items()}
        for step in steps
        for row in shelf.read(step)
    )


def first_and_last_rollouts(runs: Sequence[Stored], notes: list[str]) -> list[ShownRollouts]:
    """Return a few samples from each end of some runs. Damaged files are added to `notes`."""
    shown: list[ShownRollouts] = []
    for run in [run for run in runs if run.record.get("spec", {}).get("rl")][:_MOST_RUNS]:
        shelf = RolloutShelf(run.folder.location)
        steps = shelf.steps()
        try:
            ends = map(shelf.read, sorted({*steps[:1], *steps[-1:]}))
            if rows := [row for batch in ends for row in batch[:_MOST_SAMPLES]]:
                shown.append({"name": run.name, "rows": rows})
        except UnreadableError as error:
            notes.append(str(error))
    return shown
