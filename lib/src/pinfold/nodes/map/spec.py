"""The nodes that work on a source's rows."""

import dataclasses
import re
from typing import Annotated, ClassVar, Self

from pinfold.nodes.evaluate.spec import ModelNode
from pinfold.nodes.function.spec import ArtifactJob, RowArtifact
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Range, Use
from pinfold.spec.sampling import Sampling
from pinfold.spec.signature import Call
from pinfold.spec.sources import Source

_MOST_OUTPUTS = 32
"""The most outputs of one map. Each has a file open, and a row group in memory."""


class Map(RowArtifact):
    """The rows that `function(rows, **inputs, **options)` yields for each file of a source."""

    kind: ClassVar[str] = "pinfold.nodes.map.plan:MapKind"
    work: ClassVar[str] = "pinfold.nodes.map.work.mapping:Applying"
    action: ClassVar[str] = "map"
    first_parameter: ClassVar[str] = "the rows"

    split: bool = False
    """Whether the function treats each row by itself, so that a large file may go in parts."""
    part_bytes: Count | None = None
    """The rough size of a part, with `split`. Default: 32 MiB. Lower it for a slow function."""
    batches: Annotated[bool, Use.IN_ID_IF_SET] = False
    """Whether the function gets and yields Arrow batches. The output is then Parquet."""
    outputs: Annotated[tuple[str, ...] | None, Use.IN_ID_IF_SET] = None
    """The names of several outputs. The function then yields pairs of a name and a row or batch."""

    @property
    def has_frames(self) -> bool:
        """Whether its shards hold frames, and not plain lines of JSON."""
        return bool(self.batches or self.outputs)

    def _check(self) -> None:
        super()._check()
        if self.has_frames and not self.is_guarded:
            raise InputError(f"{self.name}: batches and outputs are for a function of your own.")
        names = self.outputs or ()
        for name in names:
            if not re.fullmatch(r"[^\W_][\w.-]{0,99}", name):
                raise InputError(
                    f"{self.name} has the output {brief(name)}. Name it as a folder, with a letter "
                    "or digit and then letters, digits or . _ -."
                )
        if len({name.lower() for name in names}) < len(names) or len(names) > _MOST_OUTPUTS:
            raise InputError(f"{self.name} takes up to {_MOST_OUTPUTS} outputs, each named once.")
        if self.part_bytes and not self.split:
            raise InputError(f"{self.name}: part_bytes goes with split=True.")


class Decontaminate(Map):
    """A source without the documents that share a run of words with an evaluation set."""

    function: str = "pinfold.nodes.map.work.decontaminate:decontaminate"
    split: bool = True
    against: dict[str, Source]
    """The evaluation sets, by name. All text in their rows counts."""
    words: Count = 12

    def _check(self) -> None:
        if not self.against:
            raise InputError(f"{self.name} needs at least one evaluation set in against.")
        super()._check()

    @property
    def arguments(self) -> dict[str, object]:
        return {"column": self.source.column, "against": self.against, "words": self.words}


class Deduplicate(Map):
    """A source with only the first of the documents that are nearly the same."""

    work: ClassVar[str] = "pinfold.nodes.map.work.deduplicating:Deduplicating"
    action: ClassVar[str] = "deduplicate"
    first_parameter: ClassVar[str] = "the texts"

    function: str = "pinfold.nodes.map.work.minhash:band_hashes"
    split: bool = True
    shingle_words: Count = 5
    bands: Annotated[int, Range(at_least=1, at_most=256)] = 14
    hashes_per_band: Annotated[int, Range(at_least=1, at_most=64)] = 8

    @property
    def arguments(self) -> dict[str, object]:
        return {"settings": self}


class Sample(ModelNode, Map, Sampling):
    """Each row of a source of prompts, with what a model writes after it."""

    kind: ClassVar[str] = "pinfold.nodes.map.plan:SampleKind"
    work: ClassVar[str] = "pinfold.nodes.map.work.sampling:Writing"
    reads_a_set: ClassVar[bool] = True

    function: str = "pinfold.nodes.map.work.sampling:sample"
    split: bool = True
    part_bytes: Count | None = 2**15
    into: str = "completion"
    """The field of each row that gets the generated text."""

    def _check(self) -> None:
        Map._check(self)
        Sampling._check(self)
        ModelNode._check(self)
        if self.inputs or self.options:
            raise InputError(f"{self.name} takes no inputs or options. Use a Map for those.")

    @property
    def call(self) -> Call:
        return dataclasses.replace(super().call, supplied=("settings", "loaded", "repeats"))

    @property
    def samplings(self) -> list[Sampling]:
        return [self]

    @property
    def components(self) -> list[str]:
        return [self.function, *filter(None, [self.engine])]


class ShardJob(ArtifactJob):
    """A job in which a pool of processes makes shards. Its closure lists the shards."""

    workers: Count = 1
    """The number of processes in each task."""

    @property
    def cores(self) -> int:
        return 0 if self.artifact.wants_accelerator else self.workers

    @property
    def array_needs(self) -> object:
        return None

    def with_share(self, threads: int | None) -> Self:
        return self

    @property
    def function_startup(self) -> None:
        return None
