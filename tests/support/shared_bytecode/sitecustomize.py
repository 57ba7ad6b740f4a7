"""Faster imports in every Python process that the tests start.

Bytecode is kept by the content of its source, since each new environment would spend half a minute
compiling the same libraries. It goes into the folder that `SHARED_BYTECODE` names. CI also copies
this file into a Python of its own, and makes the folder `shared-bytecode` beside it. That reaches
guarded processes and a cluster's jobs too, which get neither the variable nor `PYTHONPATH`.
"""

import _imp
import gc
import hashlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader

_compile = SourceFileLoader.source_to_code
_in_python = os.path.join(os.path.dirname(os.__file__), "shared-bytecode")
_folder = _in_python if os.path.isdir(_in_python) else os.environ.get("SHARED_BYTECODE", "")


def _source_to_code(loader, source, path, **options):
    if "PINFOLD_GUARD" in os.environ and _folder != _in_python:  # The guard would deny it.
        return _compile(loader, source, path, **options)
    key = hashlib.sha256(f"{sys.version}{sys.flags.optimize}".encode() + source).hexdigest()
    file = os.path.join(_folder, key)
    if os.path.exists(file):
        with open(file, "rb") as kept:
            code = marshal.loads(kept.read())
        _imp._fix_co_filename(code, os.fspath(path))
        return code
    code = _compile(loader, source, path, **options)
    with open(f"{file}.{os.urandom(8).hex()}", "wb") as new:
        new.write(marshal.dumps(code))
    os.replace(new.name, file)
    return code


if os.access(_folder, os.W_OK):
    SourceFileLoader.source_to_code = _source_to_code
# Importing a framework makes millions of objects, and almost no garbage.
gc.set_threshold(200_000, 20, 20)
