"""A worker's copy of the lab's own packages, which holds only the files in the node's id."""

import io
import zipfile
from pathlib import Path

from pinfold.guard.imports import FROM_THE_STORE
from pinfold.machine import canonical_name
from pinfold.spec.job import Job
from pinfold.spec.lab_files import name_in_id
from pinfold.store.objects import read_object
from pinfold.store.runs import folder_of
from pinfold.store.supplies import supplies_of

_METADATA = ".dist-info/METADATA"


def unpack_lab_files(job: Job, folder: Path) -> None:
    """Write the files of the lab packages that a node imports, as they were at launch."""
    if not (packages := job.header.get("lab")):
        return
    in_id, rebuilt = job.header["imports"]["lab"], supplies_of(job)["wheels"]
    for file, sha256 in job.header["closure"]["lab"].items():
        if (name := canonical_name(file.partition("-")[0])) not in packages:
            continue
        source = rebuilt.get(name) or io.BytesIO(read_object(folder_of(job).store, sha256))
        with zipfile.ZipFile(source) as wheel:
            for member in wheel.infolist():
                if name_in_id(member.filename) in in_id or member.filename.endswith(_METADATA):
                    path = Path(wheel.extract(member, folder))
                    path.chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)
                    if member.filename.endswith(_METADATA):
                        path.with_name("INSTALLER").write_text(FROM_THE_STORE)


def lab_paths(job: Job, folder: Path) -> list[str]:
    """Return the top-level files and folders that `unpack_lab_files` has written."""
    tops = {path.partition("/")[0] for path in job.header["imports"].get("lab", ())}
    return [str(path) for path in sorted(folder.glob("*")) if name_in_id(path.name) in tops]
