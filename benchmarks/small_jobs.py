"""The fixed cost of a job: of a function that writes one line, and of a run of a tiny model."""

import itertools
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.timing import EXPERIMENT, Measure, Samples, take_turns, timed, with_empty_cache
from pinfold.machine import usable_cores
from pinfold.tools import uv_or_fail

SNAKEMAKE = "snakemake==9.15.0"
_BARE_JOBS = Path(__file__).with_name("bare_jobs.py")
_ROUNDS, _FUNCTIONS, _RUNS = 5, 100, 5
_FUNCTION = 'def line(out, number: int):\n    (out / "line.txt").write_text(f"{number}\\n")\n'
_LAUNCH = """\
import pinfold as pf


def nodes(scale: str, functions: int = 0, runs: int = 0, searched: int = 0):
    lines = [
        pf.Artifact(name=f"line{n}", function="mine:line", options={"number": n})
        for n in range(functions)
    ]
    tiny = pf.Run(
        name="tiny",
        model=pf.Transformer(layers=2, width=16, mlp_width=40, heads=2, vocab_size=2845),
        optimizer=pf.AdamW(lr=1e-3),
        data=pf.Data(train="text.txt", validation="held_out.txt", tokenizer="tokenizer"),
        train=pf.Training(steps=8, batch_size=4, seq_len=32),
    )
    if searched:
        axes = {"optimizer.lr": pf.Geometric(start=1e-4, factor=1.02)}
        return [pf.search(tiny, axes, max_runs=searched)]
    rates = [1e-3 * (1 + n) for n in range(runs)]
    return [*lines, *(pf.sweep(tiny, {"optimizer.lr": rates}) if runs else [])]


pf.launch(nodes)
"""
_SNAKEFILE = f"""\
rule all:
    input: expand("out/{{number}}.txt", number=range({_FUNCTIONS}))

rule line:
    output: "out/{{number}}.txt"
    shell: "echo {{wildcards.number}} > {{output}}"
"""


def functions(scratch: Path) -> Iterator[Measure]:
    """Snakemake's rule is a shell command, which is its fastest kind: it starts no Python."""
    launch = launcher_in(with_empty_cache(scratch))
    peer = str(scratch / "peer")
    # Outside the experiment's folder, whose manifest would constrain the versions.
    uv_or_fail(scratch.parent, "make an environment", "venv", "--python", sys.executable, peer)
    uv_or_fail(scratch.parent, "install Snakemake", "pip", "install", "--python", peer, SNAKEMAKE)
    (scratch / "Snakefile").write_text(_SNAKEFILE)

    def snakemake(is_first: bool) -> float:
        for name in ("out", ".snakemake") if is_first else ():
            shutil.rmtree(scratch / name, ignore_errors=True)
        return _seconds(scratch, f"{peer}/bin/snakemake", "--cores", usable_cores())

    def bare_jobs() -> float:
        return _seconds(scratch, sys.executable, _BARE_JOBS, mkdtemp(dir=scratch), _FUNCTIONS)

    launch("--functions", 1), snakemake(True)  # Each makes its bytecode.
    one, first, again, their_first, their_again, importing, bare, imports = take_turns(
        _ROUNDS,
        lambda: launch("--functions", 1),
        lambda: launch("--functions", _FUNCTIONS),
        lambda: launch("--functions", _FUNCTIONS, again=True),
        lambda: snakemake(True),
        lambda: snakemake(False),
        lambda: importing_levanter(scratch),
        bare_jobs,
        lambda: _seconds(scratch, sys.executable, "-c", "import pinfold.api, pinfold.cli.launcher"),
    )
    more = _each_further(one, first, _FUNCTIONS)
    yield Measure("one more function, against importing train_lm", more, importing, "s", 0.005)
    yield Measure("100 functions, against Snakemake", first, their_first, "s", 0.5)
    yield Measure("the same with nothing to do", again, their_again, "s", 0.24)
    yield Measure("only the forks and flushes of 100 functions", bare, their_first, "s", math.inf)
    yield Measure("only the launcher's imports", imports, their_again, "s", math.inf)


def runs(scratch: Path) -> Iterator[Measure]:
    """Each run evaluates, saves and exports. The compiled programs are in the cache."""
    launch = launcher_in(with_empty_cache(scratch))
    launch("--runs", 1)
    one, several, importing = take_turns(
        _ROUNDS,
        lambda: launch("--runs", 1),
        lambda: launch("--runs", _RUNS),
        lambda: importing_levanter(scratch),
    )
    more = _each_further(one, several, _RUNS)
    yield Measure("one more tiny run, against importing train_lm", more, importing, "s", 0.25)


def launcher_in(folder: Path) -> Callable[..., float]:
    """Write an experiment on the working copy's harness. Return what times a launch of it."""
    for name in ("pyproject.toml", "requirements.lock"):
        shutil.copy(EXPERIMENT.parents[1] / name, folder)
    shutil.copytree(EXPERIMENT / "tokenizer", folder / "tokenizer")
    (folder / "mine.py").write_text(_FUNCTION)
    (folder / "launch.py").write_text(_LAUNCH)
    for name, first in (("text.txt", 0), ("held_out.txt", 100)):
        lines = (" ".join(f"<p{n + k}>" for k in range(20)) for n in range(first, first + 40))
        (folder / name).write_text("\n".join(lines))
    stores, store = (f"store-{number}" for number in itertools.count()), ""

    def launch(*options: object, again: bool = False) -> float:
        nonlocal store
        store = store if again else next(stores)
        return _seconds(folder, sys.executable, "launch.py", "--store", store, *options)

    return launch


def _each_further(one: Samples, many: Samples, count: int) -> Samples:
    return [(more - fewer) / (count - 1) for fewer, more in zip(one, many, strict=True)]


def importing_levanter(folder: Path) -> float:
    return _seconds(folder, sys.executable, "-c", "import levanter.main.train_lm")


def _seconds(folder: Path, *command: object) -> float:
    return timed(command, folder)[0]
