"""The verb `verify`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.analysis.faults import Inspection
from pinfold.analysis.tables import printable, short_path
from pinfold.data.sources.manifest import Manifest
from pinfold.spec.errors import InputError
from pinfold.store.credentials import credentials_problem
from pinfold.store.damage import Fault
from pinfold.store.outputs import StoredPath
from pinfold.store.runs import ARTIFACTS, RUN_ID, NodeFolder, Store
from pinfold.workspace.projects import with_store
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Result):
    checked: int
    faults: list[Fault]
    unhashed: list[str]
    """The files that were written with no hash, and were checked only for their form."""


def verify(stores: Sequence[str]) -> Verification:
    """Check every stored file against the hash that was taken when it was written."""
    inspection = Inspection()
    for store in [_open(url) for url in stores]:
        if RUN_ID.fullmatch(store.location.name) and not store.run_ids():
            inspection.store(NodeFolder(store.location).store, [store.location.name])
        elif manifest := Manifest.read(store.location):
            inspection.corpus(store.location, manifest)
        else:
            inspection.store(store)
    lines = [printable(f"{short_path(fault.path)}: {fault.why}.") for fault in inspection.faults]
    faults = f"{len(inspection.faults):,} fault{'s' if len(inspection.faults) != 1 else ''}"
    lines.append(f"Checked {inspection.checked:,} files: {faults}.")
    if inspection.unhashed:
        lines.append(
            f"{len(inspection.unhashed):,} records, curves, checkpoints or exports were written "
            "with no hash, and were checked only for their form. --json lists them."
        )
    if inspection.faults:
        lines.append("docs/damage.md says how each kind is mended.")
    return Verification(**vars(inspection), text="\n".join(lines), succeeded=not inspection.faults)


def _open(url: str) -> Store:
    if problem := credentials_problem(url):
        raise InputError(problem)
    store = Store.open(with_store(url))
    if (stored := StoredPath.parse(str(store.location))) and stored.part == "out":
        store = Store.open(stored.folder)
    store.check_reachable()
    names = set(store.location.names())
    is_run = RUN_ID.fullmatch(store.location.name) and names
    is_store = store.run_ids() or names & {"objects", "packages", ARTIFACTS}
    if not (is_run or is_store or Manifest.read(store.location)):
        raise InputError(f"{store.location} holds no run. Give a store, such as runs/.")
    return store
