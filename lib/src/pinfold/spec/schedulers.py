"""The sections of a cluster profile that belong to one back end."""

import re
from typing import Annotated, Literal

from pinfold.spec.base import Spec
from pinfold.spec.data import check_path
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.kinds import Count, Positive, Range

_WORD = re.compile(r"[\w.,:+=/@&|*()\[\]-]+", re.ASCII)
"""What can stand on an #SBATCH line and mean only itself."""
_SLURM_TIME = re.compile(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", re.ASCII)
_OWN_SBATCH_OPTIONS = (
    "account array chdir clusters cpus-per-task error export gres job-name mem no-requeue nodes "
    "ntasks ntasks-per-node open-mode output partition qos requeue signal time wait wrap"
)
VOLUME_PATH = "/pinfold"
"""Where a Modal container has its volume."""
LIMITS = {"memlock": "-l", "stack": "-s", "nofile": "-n"}
"""With the flag of `ulimit`."""


def _check_version(version: str | None, setting: str) -> None:
    if version not in (None, "latest") and not re.fullmatch(r"\d[\w.+!]*", str(version), re.ASCII):
        raise InputError(f'{setting} must be one version, or "latest", not {brief(version)}.')


class Iris(Spec):
    section = "iris"

    cluster: str | None = None
    """A name from `iris cluster list`."""
    config: str | None = None
    controller: str | None = None
    local: bool = False
    """Start a cluster on this machine."""
    region: str | None = None
    regions: dict | None = None  # type: ignore[type-arg]
    """The accelerators that each region has, for `plan` to check."""
    disk_gib: Positive | None = None
    image: str | None = None
    tools: tuple[str, ...] = ()
    """Programs that the client needs to reach the controller."""
    version: str | None = None
    """Of `marin-iris`, the client, or `latest`. Default: the one that was tested."""

    def _check(self) -> None:
        _check_version(self.version, "iris.version")
        if sum(map(bool, (self.cluster, self.config, self.controller, self.local))) != 1:
            raise InputError("[iris] needs exactly one of cluster, config, controller and local.")
        if self.controller:
            check_path(self.controller, "iris.controller")
            if not re.fullmatch(r"https?://\S+", self.controller):
                raise InputError("iris.controller must be a URL, such as http://localhost:10000.")
        for region, kinds in (self.regions or {}).items():
            if not isinstance(kinds, list) or not all(isinstance(kind, str) for kind in kinds):
                raise InputError(f'iris.regions.{region} must be a list, such as ["v5p", "H100"].')


class Container(Spec):
    section = "slurm.container"

    runtime: Literal["apptainer", "docker", "pyxis"]
    image: str
    mounts: tuple[str, ...] = ()
    """`PATH`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`."""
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
    """For functions that ask for no accelerator. Default: `partition`."""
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


class Modal(Spec):
    section = "modal"

    volume: str = "pinfold"
    """Keeps tokens and compiled programs between containers."""
    secrets: tuple[str, ...] = ()
    """Names of secrets that are stored in Modal."""
    hours: Annotated[float, Range(above=0, at_most=24)] = 24.0
    margin: Count = 600
    """Seconds before `hours` at which a run checkpoints and goes on in a new container."""
    version: str | None = None
    """Of the client, as in `iris.version`."""

    def _check(self) -> None:
        _check_version(self.version, "modal.version")
        for name in (self.volume, *self.secrets):
            if not re.fullmatch(r"[\w.-]{1,63}", name, re.ASCII):
                raise InputError(f"A name in Modal has letters, digits and . _ -: {brief(name)}.")
        if self.margin >= self.hours * 3600:
            raise InputError("modal.margin, in seconds, must be shorter than modal.hours.")
