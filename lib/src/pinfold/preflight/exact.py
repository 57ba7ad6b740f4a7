"""Asking XLA what a step needs, in a process of its own so that the launcher never imports JAX."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from pinfold.data.sources.inputs import with_local_inputs
from pinfold.preflight.devices import GIB
from pinfold.preflight.fitting import Fit
from pinfold.preflight.forecast import CompiledMemory
from pinfold.preflight.kernels import KERNEL_NEEDS
from pinfold.spec.errors import PinfoldError


def compiled_memory(found: Fit, on_this_machine: bool, experiment: Path) -> CompiledMemory:
    """Return the memory that XLA reports for a compiled step. Nothing is allocated.

    For another machine's devices, as many CPU devices stand in.
    """
    platform, run, environment = found.hardware.platform, found.run, dict(os.environ)
    if platform == "cpu" or not on_this_machine:
        platform = "cpu"
        flags = environment.get("XLA_FLAGS", "") if on_this_machine else ""
        flags = re.sub(r"--xla_force_host_platform_device_count=\d+", "", flags)
        flags += f" --xla_force_host_platform_device_count={found.hardware.devices}"
        environment |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags.strip()}
        if run.execution.attention in KERNEL_NEEDS:
            run = run.override({"execution.attention": "jax_flash"})
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pinfold.engines.measure", experiment],
        input=json.dumps(with_local_inputs(run).to_dict()),
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise PinfoldError(f"XLA could not compile the step of {run.label}: {why}")
    parts = {name: size / GIB for name, size in json.loads(done.stdout.splitlines()[-1]).items()}
    return {"platform": platform, "memory_gib": round(sum(parts.values()), 4), "parts": parts}
