"""The verb `stage`."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from pinfold.backends.profiles import load_cluster
from pinfold.data.sources.staging import Stager
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import FieldType, Range
from pinfold.spec.paths import check_path
from pinfold.store.credentials import credentials_problem
from pinfold.store.runs import Store
from pinfold.workspace.result import Result

_log = logging.getLogger(__name__)

_MOST_WORKERS = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class StagedCorpus(Result):
    destination: str
    sha256: str
    files: int
    bytes: int
    copied_files: int
    copied_bytes: int


def stage(
    source: str,
    destination: str,
    *,
    cluster: str | None = None,
    raw: bool = False,
    format: str | None = None,
    workers: int = 8,
) -> StagedCorpus:
    """Copy a corpus to another store, with the manifest that names its content."""
    check_path(source, "SOURCE")
    check_path(destination, "DEST")
    FieldType(int, bounds=Range(at_least=1, at_most=_MOST_WORKERS)).check(workers, "--workers")
    if cluster:
        load_cluster(cluster, Path.cwd())
    if problem := next(filter(None, map(credentials_problem, (source, destination))), None):
        raise InputError(problem)
    stager = Stager(source, destination, workers, raw, format)
    Store.open(destination).check_writable("Fix that, or choose another DEST.")
    try:
        staged = stager.run()
    except KeyboardInterrupt:
        _log.info("The same command goes on from here.")
        raise
    text = (
        f"Copied {staged.copied_files:,} of {staged.files:,} files "
        f"({staged.copied_bytes / 2**20:,.1f} of {staged.bytes / 2**20:,.1f} MiB) to "
        f"{destination}.\nsha256: {staged.sha256}"
    )
    return StagedCorpus(destination=destination, text=text, **dataclasses.asdict(staged))
