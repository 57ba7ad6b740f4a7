"""Stand-ins for undeclared programs, so that a script which calls one is found out.

A shell only says that it cannot find a program, and may go on to exit with 0.
"""

import contextlib
import os
import re
import shlex
from pathlib import Path

from pinfold.guard.policy import Policy

_SCRIPT = """\
#!/bin/sh
echo "denied: run ${{0##*/}}" >&2
echo "[\\"run\\", \\"${{0##*/}}\\"]" >> {denials}
exit 126
"""


def write_stand_ins(policy: Policy) -> None:
    """Write the stand-ins, but only if the code starts programs, since there are thousands."""
    (folder := Path(policy.stand_ins)).mkdir()
    modules = (file for path in policy.code for file in Path(os.path.dirname(path)).glob("*.py"))
    in_lab = (file for path in policy.lab_files for file in Path(path).rglob("*.py"))
    if not any(b"subprocess" in file.read_bytes() for file in (*modules, *in_lab)):
        return
    (script := folder / ".stand-in").write_text(_SCRIPT.format(denials=shlex.quote(policy.denials)))
    script.chmod(0o755)
    names: set[str] = set()
    for outside in policy.outer_path.split(os.pathsep):
        with contextlib.suppress(OSError):
            names.update(os.listdir(outside))
    for name in filter(re.compile(r"\w[\w.+-]*").fullmatch, names):
        os.symlink(script.name, folder / name)
