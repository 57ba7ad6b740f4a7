"""Exporting an engine's weights. An export takes its place only once it has been verified."""

import logging

from pinfold.data.tokenizer import Tokenizer
from pinfold.engines.engine import Engine, check_pretrained, load_checkpoint
from pinfold.export.verify import check_in_transformers, check_read_back, probe_tokens
from pinfold.export.writer import write_export
from pinfold.spec.job import RunJob
from pinfold.store.attempts import RecordWriter
from pinfold.store.checksums import as_copied_to, take_checksums
from pinfold.store.location import Location
from pinfold.store.runs import export_name

_log = logging.getLogger(__name__)


def export(engine: Engine, job: RunJob, writer: RecordWriter) -> None:
    run, tokenizer = job.run, Tokenizer.load(job.run.data.tokenizer)
    check_pretrained(job)
    name = export_name(engine.step, run.train.total_steps)
    tokens = probe_tokens(tokenizer.size, run.train.seq_len)
    logits = engine.logits(tokens)
    home = writer.folder.location / name
    with home.building() as folder:
        write_export(folder, run, tokenizer, engine.hugging_face_weights(), str(home))
        checks = {"read_back": check_read_back(folder, tokenizer, tokens, logits)}
        if job.transformers_check:
            checks |= check_in_transformers(folder, tokenizer, tokens, logits)
        files = take_checksums(Location.parse(folder))
        # While the old export is being replaced, the record must not vouch for it.
        writer.record["exports"].pop(name, None)
        writer.update()
    _log.info("Exported step %d to %s: %s", engine.step, name, checks)
    writer.record["exports"][name] = {
        "step": engine.step,
        "weights_sha256": engine.weights_sha256(),
        "verified_tokens": len(tokens),
        "logit_error": checks,
        "files": as_copied_to(home, files),
    }
    writer.update()


def export_checkpoint(engine: Engine, job: RunJob, writer: RecordWriter) -> None:
    shelf = writer.folder.checkpoints
    load_checkpoint(engine, shelf, shelf.choose(job.step))
    export(engine, job, writer)
