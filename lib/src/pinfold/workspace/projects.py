"""Finding the experiments or the stored nodes that a verb is about."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pinfold.project.project import Project, discover
from pinfold.spec.errors import InputError
from pinfold.store.location import Location
from pinfold.store.outputs import StoredPath
from pinfold.store.runs import ARTIFACTS, RUN_ID, NodeFolder, Store


def choose_projects(names: Sequence[str], every: bool, skip_frozen: bool = False) -> list[Project]:
    if not every:
        return [Project.find(name) for name in names or ["."]]
    if names:
        raise InputError("Give either names or --all.")
    projects = [Project.load(folder) for folder in discover(Path.cwd())[1]]
    return [project for project in projects if not (skip_frozen and project.frozen)]


def parse_move(text: str) -> tuple[str, str | None]:
    """Split `NAME`, `NAME==VERSION` or `NAME@COMMIT`. A published result is `EXPERIMENT/NAME`."""
    if re.fullmatch(r"[^/@=\s]+/[^/@\s]+", text.strip()):
        return text.strip(), None
    match = re.fullmatch(r"\s*(\w[\w.-]*)\s*(?:==\s*(\d[\w.+!-]*)|@\s*(\w\S*))?\s*", text)
    if not match:
        raise InputError(f"A package is NAME, NAME==VERSION or NAME@COMMIT, not {text!r}.")
    return match[1], match[2] or match[3]


def find_run(path: str) -> NodeFolder:
    stored = StoredPath.parse(str(Location.parse(path)))
    is_output = stored and stored.part == "out"  # The JSON gives an artifact's path this way.
    folder = NodeFolder.open(
        stored.folder if stored and is_output else path.removesuffix("/record.json")
    )
    Store(folder.location).check_reachable()
    folder.record()  # Raises if there is none.
    return folder


def with_store(target: str) -> str:
    """Return the path for a bare id, looking in `./runs` and then in every experiment's store."""
    if not RUN_ID.fullmatch(target) or Path(target).exists():
        return target

    def stores() -> Iterator[Path]:
        yield Path("runs")
        yield from (folder / "runs" for folder in discover(Path.cwd())[1])

    candidates = (folder / target for store in stores() for folder in (store, store / ARTIFACTS))
    return str(next(filter(Path.exists, candidates), f"runs/{target}"))
