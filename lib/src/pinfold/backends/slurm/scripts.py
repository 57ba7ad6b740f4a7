"""A Slurm job's two scripts: one for sbatch, and one that srun starts on each node."""

import math
import shlex
from pathlib import Path

from pinfold.backends.bundle import START, Bundle
from pinfold.backends.slurm.profile import LIMITS, Container, Slurm, SlurmCluster
from pinfold.spec.errors import InputError
from pinfold.spec.job import (
    ERROR_PREFIX,
    HANDOVER_FILE,
    HOST_VARIABLE,
    INTERRUPTED_EXIT_CODE,
    RANK_VARIABLE,
)
from pinfold.store.cache import cache_folder

_REQUEUE_JOB = (
    "# The worker has saved ahead of the time limit.",
    f'if [[ -e {HANDOVER_FILE} ]]; then scontrol requeue "$SLURM_JOB_ID"; fi',
)

_NAME_GPUS = (
    "# Slurm numbers our GPUs from 0. To Docker's daemon, outside the job, those may be others.",
    'ours=(--id="${CUDA_VISIBLE_DEVICES:?}" --query-gpu=uuid --format=csv,noheader)',
    'gpus=$(nvidia-smi "${ours[@]}") || {',
    f'    echo "{ERROR_PREFIX}nvidia-smi cannot name the GPUs of the job: $gpus" >&2; exit 1',
    "}",
    r"gpus=${gpus//$'\n'/,}",
)


def batch_script(cluster: SlurmCluster, bundle: Bundle, folder: Path, task: str) -> str:
    slurm, device = cluster.slurm or Slurm(), cluster.device
    tasks = bundle.job.placement.tasks
    settings = {
        "job-name": bundle.name,
        "array": tasks and f"0-{tasks - 1}",
        "nodes": cluster.node_count,
        "ntasks-per-node": 1,
        "cpus-per-task": cluster.cpus,
        "mem": cluster.memory_gib and f"{math.ceil(cluster.memory_gib * 1024)}M",
        "gres": slurm.gres or (device and f"gpu:{device.per_node}"),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "signal": f"USR1@{slurm.margin}",
        "open-mode": "append",
        "export": "ALL",
    }
    options = [f"--{name}={value}" for name, value in settings.items() if value]
    # Since 22.05, srun does not take the CPUs of a task from sbatch.
    srun = ["srun", "--kill-on-bad-exit=1", *(o for o in options if "cpus-per-task" in o)]
    container, limits = slurm.container, []
    if container and container.runtime == "pyxis":
        srun += [
            f"--container-image={container.image}",
            f"--container-mounts={','.join(_mounts(container, bundle, folder))}",
            f"--container-workdir={folder}",
            *container.options,
        ]
    if container and container.runtime != "docker":
        limits = [f"ulimit {LIMITS[n]} {size}" for n, size in (container.limits or {}).items()]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in [*options, "--requeue", *slurm.options]),
        "set -e",
        *slurm.setup,
        *limits,
        f"cd {shlex.quote(str(folder))}",
        f"rm -f {HANDOVER_FILE}",
        "code=0",
        f"{shlex.join([*srun, 'bash', task])} || code=$?",
        *(_requeue_task(cluster.restarts) if tasks else _REQUEUE_JOB),
        "exit $code",
    ]
    return "\n".join(lines) + "\n"


def _requeue_task(retries: int) -> list[str]:
    """Return the shell lines that requeue an interrupted task of an array.

    They do not use the task's job id, which for the last task is that of the whole array.
    """
    is_cut_short = f"code == {INTERRUPTED_EXIT_CODE} || code > 128"
    return [
        "# The task was killed, or its time was up. Its finished shards stay.",
        f"if (( ({is_cut_short}) && ${{SLURM_RESTART_COUNT:-0}} < {retries} )); then",
        '    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"',
        "fi",
    ]


def task_script(cluster: SlurmCluster, bundle: Bundle, folder: Path) -> str:
    container = cluster.slurm and cluster.slurm.container
    # Slurm sets HOSTNAME to its own name for the first node, which need not resolve.
    number = "SLURM_ARRAY_TASK_ID" if bundle.job.placement.tasks else "SLURM_PROCID"
    rank = f'export {RANK_VARIABLE}="${number}" {HOST_VARIABLE}="$(uname -n)"'
    lines = ["#!/bin/bash", rank]
    wrapper = ""
    if container:
        lines.append(f"export PINFOLD_CACHE={shlex.quote(str(cache_folder('')))}")
        has_gpus, mounts = cluster.device is not None, _mounts(container, bundle, folder)
        if container.runtime == "apptainer":
            wrapper = _apptainer(container, mounts, folder, has_gpus)
        elif container.runtime == "docker":
            wrapper = _docker(container, mounts, folder, has_gpus, bundle.job.secrets)
            lines += _NAME_GPUS if has_gpus else ()
    return "\n".join([*lines, f"exec {wrapper}bash {START}"]) + "\n"


def _apptainer(container: Container, mounts: list[str], folder: Path, has_gpus: bool) -> str:
    command = [
        "apptainer",
        "exec",
        "--no-privs",
        *(["--nv"] if has_gpus else []),
        "--pwd",
        str(folder),
    ]
    command += [part for mount in mounts for part in ("--bind", mount)]
    # Without --no-eval, Apptainer would run shell syntax in environment variables' values.
    return shlex.join([*command, "--no-eval", *container.options, container.image]) + " "


def _docker(
    container: Container, mounts: list[str], folder: Path, has_gpus: bool, secrets: tuple[str, ...]
) -> str:
    command = ["--rm", "--init", "--network=host", "--ipc=host", f"--workdir={folder}"]
    command += [f"--volume={mount}" for mount in mounts]
    # By name: Docker takes each value from its own environment.
    command += [f"--env={n}" for n in (RANK_VARIABLE, HOST_VARIABLE, "PINFOLD_CACHE", *secrets)]
    command.append(f"--env=HOME={cache_folder('')}")
    for name, size in (container.limits or {}).items():
        in_bytes = 1 if name == "nofile" else 1024
        command.append(f"--ulimit={name}={-1 if size == 'unlimited' else size * in_bytes}")
    gpus = """--gpus "\\"device=$gpus\\"" """ if has_gpus else ""
    rest = shlex.join([*command, *container.options, container.image])
    return f'docker run --user "$(id -u):$(id -g)" {gpus}{rest} '


def _mounts(container: Container, bundle: Bundle, folder: Path) -> list[str]:
    """Return the profile's mounts, and the job's folder, the caches, and a store on disk."""
    store = bundle.job.store
    needed = [*([store] if store.startswith("/") else []), str(cache_folder(""))]
    for path in (str(folder), *bundle.packages.folders):
        if not any(map(Path(path).is_relative_to, needed)):
            needed.append(path)
    for path in needed:
        if ":" in path or "," in path:
            raise InputError(f"A container cannot mount {path}. Use a path with no colon or comma.")
    return [m if ":" in m else f"{m}:{m}" for m in dict.fromkeys([*container.mounts, *needed])]
