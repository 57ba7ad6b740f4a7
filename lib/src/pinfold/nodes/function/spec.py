"""The settings of an artifact, and the job that builds it."""

import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pinfold.spec.components import check_component, check_options, component_of, module_of
from pinfold.spec.declarations import Declarations, check_parameters
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Index, Use
from pinfold.spec.job import FunctionStartup, Job
from pinfold.spec.node import Node, check_name
from pinfold.spec.resources import Resources
from pinfold.spec.signature import Call
from pinfold.spec.sources import Source, check_plain_source


class Artifact(Node, Declarations):
    """The folder that `function(out, **inputs, **options)` fills. It may return metrics."""

    kind: ClassVar[str] = "pinfold.nodes.function.plan:FunctionKind"
    work: ClassVar[str] = "pinfold.nodes.function.work.attempt:Building"
    """The `MODULE:NAME` of the class that does the node's work in a worker."""
    first_parameter: ClassVar[str] = "the folder to write into"
    resumes: ClassVar[bool] = False
    """Whether the function keeps its finished work, and so can go on after a time limit."""
    uses_a_model: ClassVar[bool] = False
    """Whether the node has a `model`.

    Such a node takes an accelerator if there is one, and its function gets the `job`.
    """

    function: str
    """The function's `MODULE:NAME`, in a module beside `launch.py`."""
    options: dict | None = None  # type: ignore[type-arg]
    """Values that JSON can hold, by the name of their parameter."""
    environment: Annotated[str | None, Use.NOT_IN_ID] = None
    """A second environment from the manifest, to run the function in. It counts by its lock."""
    resources: Annotated[Resources, Use.NOT_IN_ID] = Resources()

    def _check(self) -> None:
        check_name(self.name)
        check_component(self.function, f"The function of {self.name}", "prepare:split")
        check_parameters(self.name, self.inputs or {}, self.options or {})
        check_options(self.options or {}, self.name)
        self.check_declarations(self.name)
        if not self.is_guarded and (self.env or self.tools or self.network):
            raise InputError(
                f"{self.name} runs a function of pinfold's own, so env, tools and network would be "
                "ignored. Declare them beside the function that needs them."
            )
        if self.environment is not None and not self.is_guarded:
            raise InputError(
                f"{self.name} runs a function of pinfold's own, which needs the experiment's "
                "environment. Unset its environment."
            )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        # A built-in node that ecb8800 saved names its function by where that release kept it.
        if str(values.get("function")).startswith("pinfold.work."):
            values = {name: value for name, value in values.items() if name != "function"}
        return super().from_dict(values)

    @property
    def second_environment(self) -> str | None:
        return self.environment

    @property
    def arguments(self) -> dict[str, object]:
        """The settings of a subclass that its function takes by name."""
        return {}

    @property
    def call(self) -> Call:
        """How the harness will call the function."""
        supplied = (*self.arguments, *(["job"] if self.uses_a_model else []))
        arguments = (self.inputs or {}, self.options or {}, supplied)
        return Call(self.name, self.function, (self.first_parameter,), *arguments)

    @property
    def components(self) -> list[str]:
        """The `MODULE:NAME` of all code that the node's settings name."""
        return [self.function]

    @property
    def wants_accelerator(self) -> bool:
        return self.uses_a_model or bool(self.resources.accelerator)


class RowArtifact(Artifact):
    """An artifact that is made from the rows of a source."""

    reads_a_set: ClassVar[bool] = False
    """Whether the source holds prompts, which are read as an evaluation reads them."""

    source: Source

    def _check(self) -> None:
        super()._check()
        for setting, source in self.sources.items():
            check_plain_source(self.name, setting, source, self.reads_a_set or setting != "source")


class ArtifactJob(Job):
    """The job that builds an artifact."""

    action: str = "build"
    artifact: Artifact
    """The artifact as it was planned, with absolute paths and canonical options."""
    share: Index | None = None
    """The number of the task, while a function does only that task's share of the work."""

    @classmethod
    def _checked(cls, name: str, value: object) -> Any:
        # Each kind of artifact is a subclass, which any other setting would refuse.
        return value if name == "artifact" else super()._checked(name, value)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        settings = dict(values)
        artifact_class = pkgutil.resolve_name(settings.pop("artifact_class"))
        settings["artifact"] = artifact_class.from_dict(values["artifact"])
        return super().from_dict(settings)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"artifact_class": component_of(type(self.artifact))}

    @property
    def node(self) -> Artifact:
        return self.artifact

    @property
    def work(self) -> str:
        return self.artifact.work

    @property
    def cores(self) -> int:
        return 0 if self.artifact.wants_accelerator else self.artifact.resources.cpus or 1

    @property
    def array_needs(self) -> object:
        is_small = self.placement.platform == "cpu" and not self.placement.tasks
        return self.artifact.resources if is_small else None

    def with_share(self, threads: int | None) -> Self:
        placement = self.placement.replace(threads=self.artifact.resources.cpus or threads)
        return self if placement == self.placement else self.replace(placement=placement)

    @property
    def arguments(self) -> dict[str, object]:
        """What a function of the harness takes beside its inputs and options."""
        return self.artifact.arguments | ({"job": self} if self.artifact.uses_a_model else {})

    @property
    def function_startup(self) -> FunctionStartup | None:
        artifact = self.artifact
        if artifact.environment:  # A fork server has the experiment's own Python.
            return None
        is_guarded = artifact.is_guarded
        return FunctionStartup(
            is_guarded=is_guarded,
            variables=sorted(artifact.env or ()),
            network=bool(artifact.network),
            modules=[] if is_guarded else [module_of(artifact.function), *self.framework_modules],
            limits=self.limits_of(is_guarded),
        )
