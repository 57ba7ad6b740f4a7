"""Copying what a node is launched with into the store, so that it outlives the experiment."""

import functools
from collections.abc import Iterable
from pathlib import Path

from pinfold.data.sources.files import DataFile, list_files, relative_names
from pinfold.data.sources.inputs import Input, stored_names
from pinfold.project.audit.secrets import refuse_credentials, refuse_hidden_credentials, refuse_keys
from pinfold.project.ids.imports import digest_of_code
from pinfold.project.ids.lab_code import LabModules
from pinfold.project.ids.modules import Modules
from pinfold.project.lab.wheels import SOURCE_FILE, unpacked
from pinfold.project.pins import harness
from pinfold.project.project import Project
from pinfold.spec.declarations import key_of
from pinfold.spec.node import Node
from pinfold.spec.paths import is_url
from pinfold.spec.python_source import fingerprints
from pinfold.spec.secrets import refuse_secrets, without_words
from pinfold.spec.sources import Source
from pinfold.store.objects import MAX_STORED_DATA_BYTES, put_files, put_object, read_object
from pinfold.store.outputs import StoredPath
from pinfold.store.records import Closure, Record
from pinfold.store.runs import Store


def store_code(
    store: Store | None,
    project: Project,
    modules: Modules,
    imported: Iterable[str],
    secrets: dict[str, str],
) -> Closure:
    """Store the harness and the experiment's code. Return file names and hashes, by purpose.

    Each file is at `store.object(hash)`. With no store, nothing is written.
    """
    for name, content in modules.files.items():
        refuse_secrets(content, project.folder / name, secrets)
        if (project.folder / name).exists():
            refuse_credentials(project.folder / name)
    wheel_name, wheel = harness.wheel()
    experiment = {name: put_object(store, content) for name, content in modules.files.items()}
    closure: Closure = {"harness": {wheel_name: put_object(store, wheel)}, "experiment": experiment}
    if code := {name: experiment[name] for name in imported}:
        closure["code"] = code
    return closure


def with_todays_fingerprints(record: Record, store: Store) -> Record:
    """Return a record as if this harness had taken the fingerprints of the experiment's code.

    Another harness may give the same file another fingerprint, which would look like an edit.
    """
    if not (stored := record["closure"].get("code")):
        return record
    files = {name: read_object(store, key) for name, key in stored.items()}
    imports = record.get("imports", {}) | {"experiment": fingerprints(files)}
    code = digest_of_code(imports["experiment"], imports.get("lab", {}))
    return record | {"imports": imports, "inputs": record["inputs"] | {"code": code}}


def store_lab_packages(store: Store | None, lab: LabModules, secrets: dict[str, str]) -> Closure:
    """Store a wheel of each lab package. Workers, and `reproduce`, take them from there."""
    for wheel in lab.wheels.values():
        for path, content in wheel.files.items():
            refuse_secrets(content, path, secrets)
        source = unpacked(packed) if (packed := wheel.metadata(SOURCE_FILE)) else {}
        hidden = {path: content for path, content in source.items() if "/." in f"/{path}"}
        modules = {path: content for path, content in wheel.files.items() if path.endswith(".py")}
        for path, content in (modules | hidden).items():
            refuse_keys(content.decode(errors="replace"), path)
    wheels = {wheel.name: put_object(store, wheel.zipped) for wheel in lab.wheels.values()}
    return {"lab": wheels} if wheels else {}


def store_declared_inputs(store: Store | None, node: Node, secrets: dict[str, str]) -> Closure:
    """Store the inputs that a node's functions declare. An input left in place maps to None."""
    declared = node.declared_inputs.items()
    return {key_of(setting): _put_input(store, path, secrets) for setting, path in declared}


def _put_input(store: Store | None, path: str, secrets: dict[str, str]) -> dict[str, str] | None:
    if is_url(path) or not (declared := Input(path)).travels:
        return None

    refuse_hidden_credentials(
        Path(path), (Path(file.location.path) for file in declared.files.values())
    )
    return _put_checked(store, stored_names(declared).items(), secrets)


def _put_checked(
    store: Store | None, files: Iterable[tuple[str, DataFile]], secrets: dict[str, str]
) -> dict[str, str]:
    def read(file: DataFile) -> bytes:
        refuse_secrets(content := file.location.read(), file, secrets)
        return content

    return put_files(store, {name: functools.partial(read, file) for name, file in files})


def store_source(
    store: Store | None, source: Source, secrets: dict[str, str], keeps_names: bool = False
) -> dict[str, str] | None:
    if is_url(source.path) or (keeps_names and StoredPath.parse(source.path)):
        return None
    files = list_files(source.path, source.raw, source.format)
    if sum(file.size for file in files) > MAX_STORED_DATA_BYTES:
        return None
    # The number keeps the files' order, and keeps apart equal names from two folders.
    names = [file.raw_name or f"{n:06}-{file.location.name}" for n, file in enumerate(files)]
    named = zip(relative_names(files) if keeps_names else names, files, strict=True)
    return _put_checked(store, named, without_words(secrets))
