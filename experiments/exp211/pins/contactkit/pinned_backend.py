"""Written by `pinfold lock`; do not edit. Builds the package at the experiment's pin."""

import runpy
from pathlib import Path

_hooks = runpy.run_path(str(Path(__file__).parent / "../../../../shared/pin/package.py"))
get_requires_for_build_wheel = _hooks["get_requires_for_build_wheel"]
build_wheel = _hooks["build_wheel"]
