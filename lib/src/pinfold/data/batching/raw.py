"""Data that a torch task reads itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.data.sources.files import reading
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.task import Example, Task
from pinfold.spec.errors import InputError
from pinfold.store import s3
from pinfold.store.location import Location


@dataclass(frozen=True)
class Raw:
    rows: int
    folders: tuple[Location, ...] = ()
    """The cache folders that hold this data. Raw data has none."""

    def describe(self) -> dict[str, int]:
        return {"examples": self.rows}


def open_examples(run: Run, task: Task, split: str) -> Sequence[Example]:
    """Return a split's examples. The first is read at once, so that a fault shows early."""
    path = run.data.sources[split].path
    if path.startswith("s3://"):
        s3.configure_fsspec()
    with reading(f"data.{split} ({path})"):
        examples = task.examples(run, split)
        if not len(examples):
            raise InputError(f"data.{split} ({path}) is empty: it holds no example.")
        examples[0]
    return examples
