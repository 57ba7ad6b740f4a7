"""Time `pinfold audit` on this repository, and on a copy with 100 experiments.

Run: uv run -m benchmarks.audit
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXPERIMENTS = 100


def audit_seconds(root: Path) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        command = [str(Path(sys.executable).with_name("pinfold")), "audit"]
        subprocess.run(command, cwd=root, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["git", "clone", "--quiet", ROOT, scratch], check=True)
        folder = Path(scratch, "experiments")
        present, few = len(list(folder.iterdir())), audit_seconds(Path(scratch))
        for number in range(EXPERIMENTS - present):
            shutil.copytree(folder / "exp108", folder / f"copy{number}")
            # Each differs, so that nothing is parsed once for all.
            for file in (folder / f"copy{number}").glob("*.*"):
                if file.suffix in (".py", ".toml", ".lock"):
                    file.write_text(f"{file.read_text()}# {number}\n")
        many = audit_seconds(Path(scratch))
    print(f"{present} experiments: {few:.2f} s; {EXPERIMENTS}: {many:.2f} s ({many / few:.1f}x)")


if __name__ == "__main__":
    main()
