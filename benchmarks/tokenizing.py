"""Peak memory when tokenizing exp108's sample, and ten times as much."""

import gzip
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import EXPERIMENT, Measure, uv_run, with_empty_cache
from pinfold.project.contracts import launch

# A run's length is in epochs, so `plan` tokenizes and packs its training data.
_PEAK_OF_PLAN = """
import resource, subprocess, sys
subprocess.run([sys.executable, "launch.py", "plan", *sys.argv[1:]], check=True, stdout=2)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def memory(scratch: Path) -> Iterator[Measure]:
    with_empty_cache(scratch)
    sample = Path(launch(EXPERIMENT, "plan")[0]["spec"]["data"]["train"]["path"])
    peaks = []
    for times in (10, 1):
        corpus = scratch / f"{times}.jsonl"
        corpus.write_bytes(gzip.decompress(sample.read_bytes()) * times)
        peaks.append(float(uv_run("python", "-c", _PEAK_OF_PLAN, "--set", f"data.train={corpus}")))
    yield Measure("memory to tokenize ten times the corpus", peaks[0], peaks[1], "MiB", 1.3)
