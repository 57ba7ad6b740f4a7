"""Bytecode by the content of its source, for all the environments that the tests and CI make.

Each new one would spend half a minute compiling the same libraries.
"""

import _imp
import hashlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader

_compile = SourceFileLoader.source_to_code


def _source_to_code(loader, source, path, **options):
    if "PINFOLD_GUARD" in os.environ:  # A guarded worker may not read or write our folder.
        return _compile(loader, source, path, **options)
    key = hashlib.sha256(f"{sys.version}{sys.flags.optimize}".encode() + source).hexdigest()
    file = os.path.join(os.environ["SHARED_BYTECODE"], key)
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


if os.access(os.environ.get("SHARED_BYTECODE", ""), os.W_OK):
    SourceFileLoader.source_to_code = _source_to_code
