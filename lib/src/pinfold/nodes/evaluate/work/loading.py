"""Opening the model of a node, in its worker."""

import contextlib
import pkgutil
import tempfile
from pathlib import Path

from pinfold.inference.model import Model, checkpoint_at
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.spec import CHECKPOINT_EXPORTER, ModelNode
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.store.supplies import supplies_of


def open_model(node: ModelNode, job: ArtifactJob, stack: contextlib.ExitStack) -> Loaded:
    """Return the node's model, after checking it against the id. `stack` closes it."""
    path = node.model
    if checkpoint_at(path) and not Model(path).own:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pinfold-")))
        path = pkgutil.resolve_name(CHECKPOINT_EXPORTER)(path, job, scratch)
    else:
        Model(path).require_digest(job.inputs["model"])
    model = Model(path, node.seq_len, node.chat_template, node.dtype, supplies_of(job))
    return stack.enter_context(contextlib.closing(Loaded(model, node.engine or "")))
