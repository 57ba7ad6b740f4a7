"""The jobs that were handed to a scheduler for a run, so that any shell can find them again."""

from dataclasses import dataclass

from pinfold.store.documents import Document, damaged, read_document, write_document
from pinfold.store.location import Location

_FIELDS = {
    "number": int,
    "action": str,
    "cluster": dict,
    "attempts_before": int,
    "job": dict | None,
    "end": dict | None,
}
"""`job` is the scheduler's answer, once it has come; `end`, how the job ended, once known."""


@dataclass(frozen=True)
class Submissions:
    folder: Location

    @property
    def claims(self) -> Location:
        """Held from the look for a live job until the new one is written down."""
        return self.folder / "claims"

    def count(self) -> int:
        stems = (name.removesuffix(".json") for name in self.folder.names() if ".json" in name)
        return max((int(stem) for stem in stems if stem.isdecimal()), default=0)

    def latest(self) -> Document | None:
        number = self.count()
        return self.read(number) if number else None

    def read(self, number: int) -> Document | None:
        file = self.folder / f"{number}.json"
        submission = read_document(file, _FIELDS)
        for key, kind in _FIELDS.items():
            if submission and not isinstance(submission[key], kind):
                raise damaged(file, f"its {key} is of the wrong type")
        return submission

    def write(self, submission: Document) -> None:
        write_document(self.folder / f"{submission['number']}.json", submission)
