"""The code of a launch: which files it is, keeping them in the ledger, and putting them back."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pinfold.project.audit.secrets import credential_findings
from pinfold.project.bytecode import forget_bytecode
from pinfold.project.project import MANIFEST
from pinfold.spec.errors import PinfoldError
from pinfold.spec.secrets import SECRET_NAME
from pinfold.store.launches import Ledger
from pinfold.store.location import Location
from pinfold.tools import git

_NAMED_SETTINGS = re.compile(rb"""["']([\w./-]{1,200}\.(?:json|ya?ml|toml|jinja|ini|cfg))["']""")
_SECRET_SETTING = re.compile(rf"""(?i)(?:{SECRET_NAME}|\bkey)["']?[ \t]*[:=][ \t]*\S""".encode())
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
        is_inside = "/." not in f"/{name}" and not os.path.isabs(name) and _is_inside(folder, name)
        if is_inside and file.is_file() and file.stat().st_size <= _LARGEST_SETTINGS_BYTES:
            files.setdefault(name, file.read_bytes())
    return dict(sorted(files.items()))


def keep_code(
    ledger: Ledger, folder: Path, files: Mapping[str, bytes], secrets: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Copy files into the ledger. Return their hashes by name, and those withheld for a secret."""
    hashes, withheld = {}, []
    for name, content in files.items():
        if not ledger.has_code(content):
            has_secret = any(os.fsencode(value) in content for value in secrets.values())
            if has_secret or _is_private(folder, name, content):
                withheld.append(name)
                continue
            ledger.put_code(content)
        hashes[name] = hashlib.sha256(content).hexdigest()
    return hashes, withheld


def _is_private(folder: Path, name: str, content: bytes) -> bool:
    """Return whether a file has a credential, or is a file of settings that may well have one."""
    if (folder / name).exists() and any(credential_findings(folder / name)):
        return True
    if name.endswith((".py", ".lock")) or name == MANIFEST:
        return False
    return bool(_SECRET_SETTING.search(content) or git(folder, "check-ignore", "--", name))


def _is_inside(folder: Path, name: str) -> bool:
    """Return whether a file lies in the folder, and is not reached through a link out of it."""
    return (folder / name).resolve().is_relative_to(folder.resolve())


def place_of(folder: Path, name: str) -> Path:
    if not _is_inside(folder, os.path.dirname(name)) or name.endswith(".."):
        raise PinfoldError(f"The launch names a file outside its experiment: {name!r}.")
    return folder / name


def write_code(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        Location.parse(file := place_of(folder, name)).write(content)
        forget_bytecode(file)


def _imported_from_subfolders(folder: Path) -> Iterator[str]:
    prefix = f"{folder}/"
    for module in list(sys.modules.values()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(origin, str) and origin.startswith(prefix) and origin.endswith(".py")):
            continue
        name = origin.removeprefix(prefix)
        is_installed = "/." in f"/{name}" or "site-packages/" in name
        if "/" in name and not is_installed and os.path.isfile(origin) and _is_inside(folder, name):
            yield name
