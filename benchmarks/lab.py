"""How the commands on a whole lab scale, and what a launch costs that reads from one."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import EXPERIMENT, Measure, seconds, take_turns, timed
from pinfold.project.project import MANIFEST

_ROOT = EXPERIMENT.parents[1]
_PINFOLD = Path(sys.executable).with_name("pinfold")
_EXPERIMENTS, _RESULTS_EACH, _ROUNDS = 100, 10, 5


def whole(scratch: Path) -> Iterator[Measure]:
    many, few = (_lab(scratch / str(count), count) for count in (_EXPERIMENTS, _EXPERIMENTS // 10))
    for verb in ("audit", "report"):
        large, small = take_turns(
            _ROUNDS,
            lambda verb=verb: timed([_PINFOLD, verb], many)[0],  # type: ignore[misc]
            lambda verb=verb: timed([_PINFOLD, verb], few)[0],  # type: ignore[misc]
        )
        yield Measure(f"{verb} of 100 experiments, against 10", large, small, "s", 11)

    def launch() -> float:
        command = ["uv", "run", "launch.py", "--scale", "smoke"]
        return timed(command, many / "experiments/exp211")[0]

    timed([_PINFOLD, "restore", "exp210/chains"], many)
    launch()
    again, importing = take_turns(
        _ROUNDS, launch, lambda: seconds("python", "-c", "import levanter.main.train_lm")
    )
    yield Measure(
        "exp211 with nothing to do, against importing train_lm", again, importing, "s", 0.1
    )


def _lab(root: Path, count: int) -> Path:
    """Clone this repository as a lab of exp210, exp211 and copies of exp211.

    Every experiment has a lab package, and publishes ten results.
    """
    subprocess.run(["git", "clone", "--quiet", _ROOT, root], check=True)
    folder = root / "experiments"
    for other in folder.iterdir():
        if other.name not in ("exp210", "exp211"):
            shutil.rmtree(other)
    for number in range(count - 2):
        copy = shutil.copytree(folder / "exp211", folder / f"copy{number}")
        # Each differs, so that nothing is parsed once for all.
        for file in (copy / MANIFEST, *copy.glob("*.py"), *copy.glob("*.lock")):
            file.write_text(f"{file.read_text()}# {number}\n")
    result = json.loads((folder / "exp210/published/chains.json").read_text())
    for experiment in list(folder.iterdir()):
        (published := experiment / "published").mkdir(exist_ok=True)
        for number in range(len(list(published.iterdir())), _RESULTS_EACH):
            named = result | {"name": f"{experiment.name}/result{number}"}
            (published / f"result{number}.json").write_text(json.dumps(named, indent=1))
    return root
