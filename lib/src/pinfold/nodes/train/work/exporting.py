"""Exporting an engine's weights. An export takes its place only once it has been verified."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import Engine, check_pretrained, load_checkpoint
from pinfold.models.export.tensors import LazyWeights, Weights, shapes_of
from pinfold.models.export.verify import check_in_transformers, check_read_back, probe_tokens
from pinfold.models.export.writer import Foreign, write_export
from pinfold.nodes.train.spec.job import RunJob
from pinfold.store.attempts import RecordWriter
from pinfold.store.checksums import as_copied_to, take_checksums
from pinfold.store.location import Location
from pinfold.store.runs import export_name, folder_of
from pinfold.worker.ranks import Ranks

_log = logging.getLogger(__name__)


def export(
    engine: Engine, step: int, job: RunJob, ranks: Ranks, writer: Callable[[], RecordWriter]
) -> None:
    """Export the engine's weights. Rank 0 writes, and all ranks gather each tensor on demand."""
    tokenizer = Tokenizer.of(job.run.data)
    tokens = probe_tokens(tokenizer.size, job.run.train.seq_len)
    logits, sha256 = engine.logits(tokens), engine.weights_sha256()
    weights, foreign = engine.hugging_face_weights(), getattr(engine, "foreign", None)
    if ranks.rank:
        while name := ranks.decide(lambda: ""):
            weights[name]
        return
    together = LazyWeights(shapes_of(weights), lambda name: weights[ranks.decide(lambda: name)])
    _write(_Model(step, together, sha256, tokens, logits, foreign), tokenizer, job, writer())
    ranks.decide(lambda: "")


@dataclass(frozen=True)
class _Model:
    step: int
    weights: Weights
    sha256: str
    tokens: Any
    logits: Any
    foreign: Foreign | None


def _write(model: _Model, tokenizer: Tokenizer, job: RunJob, writer: RecordWriter) -> None:
    run, tokens, logits = job.run, model.tokens, model.logits
    check_pretrained(job.run, job.inputs)
    name = export_name(model.step, run.train.total_steps)
    target = writer.folder.location / name
    with target.building() as folder:
        write_export(folder, run, tokenizer, model.weights, str(target), model.foreign)
        checks = {"read_back": check_read_back(folder, tokenizer, tokens, logits, model.foreign)}
        if job.transformers_check:
            checks |= check_in_transformers(folder, tokenizer, tokens, logits, run.model.is_native)
        files = take_checksums(Location.parse(folder))
        # While the old export is being replaced, the record must not vouch for it.
        writer.record["exports"].pop(name, None)
        writer.update()
    _log.info("Exported step %d to %s: %s", model.step, name, checks)
    writer.record["exports"][name] = {
        "step": model.step,
        "weights_sha256": model.sha256,
        "verified_tokens": len(tokens),
        "logit_error": checks,
        "files": as_copied_to(target, files),
    }
    writer.update()


def export_checkpoint(
    engine: Engine, job: RunJob, ranks: Ranks, writer: Callable[[], RecordWriter]
) -> None:
    shelf = folder_of(job).checkpoints
    step = ranks.decide(lambda: shelf.choose(job.step))
    load_checkpoint(engine, shelf, step, "export", ranks)
    export(engine, step, job, ranks, writer)
