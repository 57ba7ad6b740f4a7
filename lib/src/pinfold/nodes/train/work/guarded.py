"""Guarding a run's own functions, which share their process with the harness and its engine."""

import contextlib
import glob
import itertools
import os
from pathlib import Path

from pinfold.data.sources.inputs import readable_with
from pinfold.guard import guarding
from pinfold.nodes.function.work.given import readable_for
from pinfold.nodes.train.spec.job import RunJob
from pinfold.spec.declarations import policy_for
from pinfold.spec.paths import is_url
from pinfold.store.cache import cache_folder
from pinfold.store.outputs import StoredPath
from pinfold.store.runs import folder_of
from pinfold.store.supplies import supplies_of
from pinfold.worker.lab_files import lab_paths

_SYSTEM_FOLDERS = ("/usr", "/opt", "/run", "/var/run", "/var/spool")
_HOME_CACHES = (".cache", ".config", ".local", ".nv", ".triton", ".aws")
_PATH_VARIABLES = (
    *("PINFOLD_", "AWS_", "GOOGLE_", "CLOUDSDK_", "FSSPEC_", "HF_", "WANDB_", "NETRC", "XDG_"),
    *("JAX_", "XLA_", "TORCH", "TRITON_", "CUDA_", "NCCL_"),
)
"""The prefixes of the environment variables that tell libraries where their files are."""


def guard_run(job: RunJob, scratch: Path) -> None:
    """Turn the guard on, if the run names any code of the experiment. Its inputs must be local."""
    run = job.run
    if not run.declarations:
        return
    data = [path for setting, path in run.locations.items() if setting != "train.init.run"]
    # A large source that is only read as tokens still lies where the user has it.
    local = [path for path in data if not (is_url(path) or glob.has_magic(path))]
    lab_files = lab_paths(job, scratch / "code")
    policy = policy_for(
        run.declarations.values(),
        scratch / "g",
        supplies_of(job)["tools"],
        code=[*(str(scratch / "code" / name) for name in _own_modules(job)), *lab_files],
        lab_files=lab_files,
        readable=[*readable_for(run.declared_inputs), *itertools.chain(*map(readable_with, local))],
        library_caches=[str(cache_folder(kind)) for kind in ("inductor", "xla")],
        # A task reads a raw source itself, and the source's content is in the id.
        network=any(source.raw and is_url(source.path) for source in run.data.sources.values()),
        experiment_files=list(job.experiment_files),
        shares_process=True,
    )
    guarding.prepare(policy)
    # A TPU's runtime keeps files in places that nobody has listed on real hardware.
    uses_landlock = job.placement.platform != "tpu"
    guarding.guard_this_process(policy, *_needs_of_harness(job, scratch), uses_landlock)


def _own_modules(job: RunJob) -> list[str]:
    """Return the experiment's modules, except an engine of its own, which does harness work."""
    engine = f"{(job.engine or '').partition(':')[0]}.py"
    return [name for name in job.header["closure"].get("code") or () if name != engine]


def _needs_of_harness(job: RunJob, scratch: Path) -> tuple[list[str], list[str]]:
    """Return the further paths that Landlock must let this process read, and write."""
    folder, home = folder_of(job), Path.home()
    named = {
        name: Path(value)
        for name, value in os.environ.items()
        if name.startswith(_PATH_VARIABLES) and os.path.isabs(value)
    }
    harness_folders = [folder.location.local, folder.store.shared_cache.local, cache_folder("")]
    caches = [path for name, path in named.items() if name.endswith(("_DIR", "_HOME", "_CACHE"))]
    # Landlock can allow only paths that exist.
    for needed in filter(None, [*harness_folders, *caches, home / ".cache"]):
        with contextlib.suppress(OSError):
            needed.mkdir(parents=True, exist_ok=True)
    writable = [*filter(None, harness_folders), scratch, *named.values()]
    writable += [home / name for name in _HOME_CACHES]
    # A scheduler's job has a folder of its own, where it leaves a file at its time limit.
    writable += [Path.cwd()] if job.placement.submission else []
    readable = [*_SYSTEM_FOLDERS, *home.glob(".*"), job.store]
    for path in job.run.locations.values():
        if is_url(path):
            continue
        stored = StoredPath.parse(path)
        fixed = itertools.takewhile(lambda part: not glob.has_magic(part), Path(path).parts)
        readable += [stored.folder] if stored else readable_with(str(Path(*fixed)))
    return list(map(str, readable)), list(map(str, writable))
