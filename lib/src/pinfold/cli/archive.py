"""Write one tar file that trains with no network and no git history.

It holds the experiment, its harness, the wheels for this platform, its tokenizer and its local
data. The machine that unpacks it needs only uv and Python 3.12.

examples:
  pinfold archive exp75
  pinfold archive exp108 --output exp108-gpu.tar --extra gpu --max-data 2000
"""

import argparse
import shlex
from pathlib import Path

from pinfold.cli.command import Result
from pinfold.project.archive import write_archive
from pinfold.project.packages.cache import PackageCache
from pinfold.project.project import Project
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.field_types import FieldType, NonNegative


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", nargs="?", default=".", metavar="EXP")
    add("--output", type=Path, metavar="FILE", help="default: EXP.tar")
    add("--max-data", type=float, default=256, metavar="MIB", help="data to include; default: 256")
    add("--extra", default="", help="also the wheels of this extra, such as gpu")
    add("--packages", metavar="STORE", help="take wheels from this store's package cache first")


def run(options: argparse.Namespace) -> Result:
    project = Project.find(options.experiment)
    budget = int(FieldType.of(NonNegative).check(options.max_data, "--max-data") * 2**20)
    extras = project.setting("project", "optional-dependencies") or {}
    if options.extra and options.extra not in extras:
        raise InputError(
            f"There is no extra {options.extra!r}. {list_choices(options.extra, extras)}"
        )
    file = (options.output or Path(f"{project.name}.tar")).absolute()
    if file.exists() or not file.parent.is_dir():
        why = "exists already" if file.exists() else "is in a folder that does not exist"
        raise InputError(f"{file} {why}. Choose another with --output.")
    cache = PackageCache.in_store(options.packages) if options.packages else None
    summary = write_archive(project, file, budget, options.extra, cache)
    size = file.stat().st_size
    lines = [
        f"Wrote {file}: {size / 2**20:,.0f} MiB, for {summary['platform']}.",
        *(f"Left out {path}: {why}." for path, why in summary["left_out"].items()),
        f"To run it: tar -xf {shlex.quote(file.name)} && cd {shlex.quote(summary['folder'])} "
        "&& uv run launch.py",
    ]
    return Result("\n".join(lines), {"path": str(file), "bytes": size, **summary})
