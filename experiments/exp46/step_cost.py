"""What simulated FP4 costs: a compiled step of each recipe, against the unquantized one.

Run: uv run step_cost.py [OPTIONS OF launch.py]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        # Without the emulation, the unquantized step is as fast as it can be.
        options = ["--store", store, "--set", "torch.options.emulate_bfloat16=off", *sys.argv[1:]]
        command = [
            sys.executable,
            str(Path(__file__).with_name("launch.py")),
            "benchmark",
            "--json",
        ]
        done = subprocess.run([*command, *options], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    runs = json.loads(done.stdout)["runs"]
    for run in runs:
        ratio = run["step_seconds"] / runs[0]["step_seconds"]
        print(f"{run['name']}: {run['step_seconds']:.3f} s a step, {ratio:.2f} times the first")
