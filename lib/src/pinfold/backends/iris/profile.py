"""An Iris cluster's profile."""

import re
from collections.abc import Iterator
from typing import ClassVar

from pinfold.spec.base import Spec
from pinfold.spec.cluster import Cluster, check_client_version
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Positive
from pinfold.spec.paths import check_path


class Iris(Spec):
    section = "iris"

    cluster: str | None = None
    """A name from `iris cluster list`."""
    config: str | None = None
    controller: str | None = None
    local: bool = False
    """Whether to start a cluster on this machine."""
    region: str | None = None
    regions: dict | None = None  # type: ignore[type-arg]
    """The accelerators that each region has, for `plan` to check."""
    disk_gib: Positive | None = None
    image: str | None = None
    tools: tuple[str, ...] = ()
    """Programs that the client needs to reach the controller."""
    version: str | None = None
    """The version of the client, `marin-iris`, or `latest`. Default: the one that was tested."""

    def _check(self) -> None:
        check_client_version(self.version, "iris.version")
        if sum(map(bool, (self.cluster, self.config, self.controller, self.local))) != 1:
            raise InputError("[iris] needs exactly one of cluster, config, controller and local.")
        if self.controller:
            check_path(self.controller, "iris.controller")
            if not re.fullmatch(r"https?://\S+", self.controller):
                raise InputError("iris.controller must be a URL, such as http://localhost:10000.")
        for region, kinds in (self.regions or {}).items():
            if not isinstance(kinds, list) or not all(isinstance(kind, str) for kind in kinds):
                raise InputError(f'iris.regions.{region} must be a list, such as ["v5p", "H100"].')


class IrisCluster(Cluster):
    ignored: ClassVar[tuple[str, ...]] = ()
    has_tpus: ClassVar[bool] = True

    backend: str = "iris"
    iris: Iris | None = None

    def _check(self) -> None:
        if self.iris is None:
            raise InputError("The iris back end needs [iris], with cluster, config or controller.")
        if self.device and self.is_this_machine:
            raise InputError("iris.local runs on this machine as it is. Remove accelerator.")
        super()._check()

    @property
    def is_this_machine(self) -> bool:
        return bool(self.iris and self.iris.local)

    @property
    def node_memory_gib(self) -> float:
        return self.memory_gib or 4

    @property
    def node_disk_gib(self) -> float:
        return (self.iris and self.iris.disk_gib) or 10

    @property
    def local_paths(self) -> list[str]:
        return [*super().local_paths, "iris.config"]

    def capacity_problems(self) -> Iterator[str]:
        yield from super().capacity_problems()
        device, iris = self.device, self.iris
        if not (device and iris and iris.regions):
            return
        names = {device.kind.lower(), device.kind.lower().rpartition("-")[0]}
        having = [r for r, kinds in iris.regions.items() if names & {k.lower() for k in kinds}]
        if not having:
            kinds = sorted({kind for kinds in iris.regions.values() for kind in kinds})
            yield f"No region of {self.name} has {device.kind}. There is: {', '.join(kinds)}."
        elif iris.region not in (None, *having):
            yield (
                f"The region {iris.region} has no {device.kind}. "
                f"Choose --region from: {', '.join(having)}."
            )
