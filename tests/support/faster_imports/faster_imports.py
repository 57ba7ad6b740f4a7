"""Faster imports in every Python process that the tests start, whatever harness it runs.

Two things are cached by content. One is bytecode, since each new environment would spend half a
minute compiling the same libraries. The other is what transformers learns at every import by
reading all of its own source and of the environment's metadata, which is a third of a worker's
start.

The cache is the folder that `SHARED_BYTECODE` names. CI also copies this file into a Python of its
own, and makes the folder `shared-bytecode` beside it. That reaches guarded processes and a
cluster's jobs too, which get neither the variable nor `PYTHONPATH`.
"""

import _imp
import gc
import hashlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader

_compile, _execute = SourceFileLoader.source_to_code, SourceFileLoader.exec_module
_write = SourceFileLoader.set_data
_in_python = os.path.join(os.path.dirname(os.__file__), "shared-bytecode")
_folder = _in_python if os.path.isdir(_in_python) else os.environ.get("SHARED_BYTECODE", "")


def _cached(content, compute):
    # The guard lets a process read Python's own folder, and denies the rest.
    is_guarded = "PINFOLD_GUARD" in os.environ
    if is_guarded and _folder != _in_python:
        return compute()
    key = hashlib.sha256(f"{sys.version}{sys.flags.optimize}".encode() + content).hexdigest()
    file = os.path.join(_folder, key)
    if os.path.exists(file):
        with open(file, "rb") as kept:
            return marshal.loads(kept.read())
    value = compute()
    if not is_guarded:
        with open(f"{file}.{os.urandom(8).hex()}", "wb") as new:
            new.write(marshal.dumps(value))
        os.replace(new.name, file)
    return value


def _source_to_code(loader, source, path, **options):
    code = _cached(source, lambda: _compile(loader, source, path, **options))
    _imp._fix_co_filename(code, os.fspath(path))
    return code


def _set_data(loader, path, data, **options):
    # A test's own environment is soon deleted, with the thousands of files that this would add.
    if not ("/pytest-of-" in path and "/site-packages/" in path):
        _write(loader, path, data, **options)


def _exec_module(loader, module):
    if module.__name__ == "transformers.utils.import_utils":
        _execute_with_cached_scans(loader, module)
    else:
        _execute(loader, module)


def _execute_with_cached_scans(loader, module):
    from importlib import metadata

    # Each is a folder with a package's name and version. Hidden packages are not among them.
    installed = repr(sorted(package._path.name for package in metadata.distributions()))
    list_packages = metadata.packages_distributions
    metadata.packages_distributions = lambda: _cached(installed.encode(), list_packages)
    try:
        _execute(loader, module)
    finally:
        metadata.packages_distributions = list_packages

    scan, version = (
        module.create_import_structure_from_path,
        sys.modules["transformers"].__version__,
    )

    def scan_once(path):
        if not str(path).endswith(("models", "models/__init__.py")):
            return scan(path)
        return _cached(f"the models of transformers {version}".encode(), lambda: scan(path))

    module.create_import_structure_from_path = scan_once


if os.access(_folder, os.W_OK):
    SourceFileLoader.source_to_code = _source_to_code
    SourceFileLoader.set_data = _set_data
    SourceFileLoader.exec_module = _exec_module
# Importing a framework makes millions of objects, and almost no garbage.
gc.set_threshold(200_000, 20, 20)
