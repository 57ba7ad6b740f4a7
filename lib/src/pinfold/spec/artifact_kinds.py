"""Every kind of node that is built by a function."""

from collections.abc import Mapping
from typing import Any, get_args

from pinfold.nodes.evaluate.spec import Benchmark, Evaluate
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.map.spec import Decontaminate, Deduplicate, Map, TrainTokenizer
from pinfold.spec.sampling import Sample

AnyArtifact = (
    Artifact | Map | Decontaminate | Deduplicate | TrainTokenizer | Sample | Benchmark | Evaluate
)
ARTIFACT_CLASSES: tuple[type[Artifact], ...] = get_args(AnyArtifact)


def artifact_class(spec: Mapping[str, Any]) -> type[Artifact]:
    """The first that has all these settings."""
    return next(
        (one for one in ARTIFACT_CLASSES if spec.keys() <= one.field_types().keys()), Artifact
    )
