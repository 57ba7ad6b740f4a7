"""Starting a run from the model that another node makes."""

from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.model import Transformer
from pinfold.spec.node import Node, Reference, nodes_behind

UNKNOWN_SHAPE = Transformer(layers=1, width=2, mlp_width=1, heads=1, vocab_size=1)
"""The placeholder for a model that only a node's output can describe."""


def pretrained_from(given: Node | Reference) -> Transformer:
    """Return a model with a node's weights.

    Its shape is that of the run behind the node, or else is read once the node has been made.
    """
    weights = (given if isinstance(given, Reference) else given.as_path()) / ""
    models = [node.model for node in nodes_behind(weights.node) if isinstance(node, Run)]
    if any(model.is_custom for model in models):
        raise InputError(
            f"{weights.node.label} is a custom model, which has no Hugging Face format. Start from "
            "it with train.init."
        )
    shapes = [model.replace(weights=None).resolved() for model in models]
    are_alike = shapes and all(shape == shapes[0] for shape in shapes)
    weights.assumed_shape = shapes[0] if are_alike else UNKNOWN_SHAPE.resolved()
    return Transformer.from_dict(weights.assumed_shape.to_dict() | {"weights": weights})


def with_real_shape(run: Run, assumed: Transformer) -> Run:
    """Return a run with the shape of its weights, except for what the experiment has changed."""
    if not run.model.weights:
        return run
    settings, assumed_settings = run.model.to_dict(), assumed.to_dict()
    changed = {key: value for key, value in settings.items() if value != assumed_settings[key]}
    real = Pretrained(run.model.weights).model
    if "config" in changed:
        before, entries = assumed.config or {}, (run.model.config or {}).items()
        overrides = {key: value for key, value in entries if before.get(key, ...) != value}
        changed["config"] = (real.config or {}) | overrides
    return run.replace(model=real.from_dict(real.to_dict() | changed))
