"""The code of a launch: which files it is, keeping them in the ledger, and putting them back."""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pinfold.project.audit.secrets import credential_findings
from pinfold.spec.errors import PinfoldError
from pinfold.spec.secrets import secret_values
from pinfold.store.launches import Ledger
from pinfold.store.location import Location

_NAMED_SETTINGS = re.compile(rb"""["']([\w./-]{1,200}\.(?:json|ya?ml|toml|jinja|ini|cfg))["']""")
_LARGEST_SETTINGS_BYTES = 2**18


def code_files(folder: Path, modules: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the modules, manifest and locks, with the further files that decide the nodes.

    Those are the modules in subfolders that this process has imported, and the small files of
    settings that a module names. No other file is taken, since it may be private.
    """
    files = dict(modules)
    files |= {name: (folder / name).read_bytes() for name in _imported_from_subfolders(folder)}
    sources = [content for name, content in files.items() if name.endswith(".py")]
    for named in {
        match.decode() for source in sources for match in _NAMED_SETTINGS.findall(source)
    }:
        name = os.path.normpath(named)
        file = folder / name
        is_inside = not (os.path.isabs(name) or "/." in f"/{name}" or file.is_symlink())
        if is_inside and file.is_file() and file.stat().st_size <= _LARGEST_SETTINGS_BYTES:
            files.setdefault(name, file.read_bytes())
    return dict(sorted(files.items()))


def keep_code(
    ledger: Ledger, folder: Path, files: Mapping[str, bytes], secrets: tuple[str, ...] = ()
) -> tuple[dict[str, str], list[str]]:
    """Copy files into the ledger. Return their hashes by name, and those withheld for a secret."""
    values, hashes, withheld = secret_values(secrets).values(), {}, []
    for name, content in files.items():
        if not ledger.has_code(content):
            has_value = any(os.fsencode(value) in content for value in values)
            if has_value or ((folder / name).exists() and any(credential_findings(folder / name))):
                withheld.append(name)
                continue
            ledger.put_code(content)
        hashes[name] = hashlib.sha256(content).hexdigest()
    return hashes, withheld


def place_of(folder: Path, name: str) -> Path:
    if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
        raise PinfoldError(f"The launch names a file outside its experiment: {name!r}.")
    return folder / name


def write_code(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        Location.parse(file := place_of(folder, name)).write(content)
        # Python would take its bytecode for current after an edit of one size within a second.
        with contextlib.suppress(OSError):
            os.remove(importlib.util.cache_from_source(str(file)))


def _imported_from_subfolders(folder: Path) -> Iterator[str]:
    prefix = f"{folder}/"
    for module in list(sys.modules.values()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(origin, str) and origin.startswith(prefix) and origin.endswith(".py")):
            continue
        name = origin.removeprefix(prefix)
        is_installed = "/." in f"/{name}" or "site-packages/" in name
        if "/" in name and not is_installed and os.path.isfile(origin):
            yield name
