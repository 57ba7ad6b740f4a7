"""A Slurm cluster's profile."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pinfold.spec.base import Spec
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.field_types import Range
from pinfold.spec.paths import is_url
from pinfold.spec.resources import Resources

_WORD = re.compile(r"[\w.,:+=/@&|*()\[\]-]+", re.ASCII)
"""Text that needs no quoting on an #SBATCH line."""
_SLURM_TIME = re.compile(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", re.ASCII)
_OWN_SBATCH_OPTIONS = (
    "account array chdir clusters cpus-per-task error export gres job-name mem no-requeue nodes "
    "ntasks ntasks-per-node open-mode output partition qos requeue signal time wait wrap"
)
_HOLDS_GPUS = re.compile(r"--(\w+-per-)?gpu|--exclusive|--tres-")
LIMITS = {"memlock": "-l", "stack": "-s", "nofile": "-n"}
"""The `ulimit` flag of each limit that a container may set."""


class Container(Spec):
    section = "slurm.container"

    runtime: Literal["apptainer", "docker", "pyxis"]
    image: str
    mounts: tuple[str, ...] = ()
    """The paths to mount, each as `PATH`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`."""
    limits: dict | None = None  # type: ignore[type-arg]
    options: tuple[str, ...] = ()
    """Further arguments of the runtime."""

    def _check(self) -> None:
        if not self.image.strip() or self.image.startswith("-"):
            raise InputError("slurm.container.image must name an image or its file.")
        for mount in self.mounts:
            if not re.fullmatch(r"/[^:,]*(:/[^:,]*(:r[ow])?)?", mount):
                raise InputError(
                    f"slurm.container.mounts has {brief(mount)}. Write /PATH, /SOURCE:/TARGET or "
                    "/SOURCE:/TARGET:ro, with no comma."
                )
        for name, value in (self.limits or {}).items():
            if name not in LIMITS:
                choices = list_choices(name, LIMITS)
                raise InputError(f"There is no slurm.container.limits.{name}. {choices}")
            if value != "unlimited" and not (type(value) is int and value > 0):
                raise InputError(f'slurm.container.limits.{name} must be a number or "unlimited".')


class Slurm(Spec):
    section = "slurm"

    partition: str | None = None
    cpu_partition: str | None = None
    """The partition for functions that ask for no accelerator. Default: `partition`."""
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    margin: Annotated[int, Range(at_least=1, at_most=65_535)] = 300
    """Seconds before the time limit at which a run checkpoints and requeues."""
    gres: str | None = None
    options: tuple[str, ...] = ()
    """Further long options of sbatch."""
    setup: tuple[str, ...] = ()
    """Shell lines that open the batch script, such as `module load`."""
    folder: str | None = None
    """Where a job's files go when the store is not a folder. Nodes must see it."""
    container: Container | None = None

    def _check(self) -> None:
        for name in ("partition", "cpu_partition", "account", "qos", "gres"):
            if (value := getattr(self, name)) is not None and not _WORD.fullmatch(value):
                raise InputError(f"slurm.{name} must be one word, not {brief(value)}.")
        for option in self.options:
            if not option.startswith("--") or not _WORD.fullmatch(option):
                raise InputError(
                    f"slurm.options has {brief(option)}. Write each as --NAME or --NAME=VALUE."
                )
            if option[2:].partition("=")[0] in _OWN_SBATCH_OPTIONS.split():
                raise InputError(
                    f"slurm.options has {option}, which pinfold sets or cannot follow. Remove it."
                )
        if self.time is not None:
            self._check_time(self.time)

    def _check_time(self, time: str) -> None:
        # Slurm would read 12:00 as twelve minutes.
        if not (match := _SLURM_TIME.fullmatch(time)):
            raise InputError(
                f'slurm.time must be "HH:MM:SS" or "DAYS-HH:MM:SS", not {brief(time)}.'
            )
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        # Slurm may send its warning up to a minute early.
        if ((days * 24 + hours) * 60 + minutes) * 60 + seconds <= self.margin + 60:
            raise InputError(
                f"slurm.time ({time}) leaves nothing before the checkpoint at slurm.margin "
                f"({self.margin} s). Make it longer than the margin by more than a minute."
            )


class SlurmCluster(Cluster):
    has_numeric_job_ids: ClassVar[bool] = True

    backend: str = "slurm"
    slurm: Slurm | None = None

    def _check(self) -> None:
        super()._check()
        gres = re.fullmatch(r"gpu(?::[\w-]+)?:(\d+)", self.get("slurm.gres") or "")
        if gres and int(gres[1]) != (self.device.per_node if self.device else 0):
            raise InputError(
                f"slurm.gres asks for {gres[1]} GPUs a node, but accelerator is "
                f"{self.accelerator or 'unset'}. Make them agree."
            )

    @property
    def sees_local_files(self) -> bool:
        return self.shared_filesystem is not False

    @property
    def image(self) -> str | None:
        return self.slurm.container.image if self.slurm and self.slurm.container else None

    @property
    def local_paths(self) -> list[str]:
        paths = [*super().local_paths, "slurm.folder"]
        if self.image and not is_url(self.image) and self.image.endswith((".sif", ".sqsh")):
            paths.append("slurm.container.image")
        return paths

    def as_stored(self) -> Self:
        stored = super().as_stored()
        return stored.override({"slurm.cpu_partition": None}) if self.slurm else stored

    def _with_gpus(self, accelerator: str) -> dict[str, object]:
        changes, count = super()._with_gpus(accelerator), accelerator.rpartition(":")[2]
        if gres := self.get("slurm.gres"):
            changes["slurm.gres"] = re.sub(r"(\bgpu[^,]*:)\d+", rf"\g<1>{count}", gres)
        return changes

    def _function(self, asked: Resources) -> dict[str, object]:
        changes = super()._function(asked)
        if slurm := self.slurm:
            changes["slurm.gres"] = None
            changes["slurm.options"] = tuple(o for o in slurm.options if not _HOLDS_GPUS.match(o))
            if not asked.accelerator:
                changes["slurm.partition"] = slurm.cpu_partition or slurm.partition
        return changes
