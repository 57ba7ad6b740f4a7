"""A run's checkpoint as a Hugging Face model, for as long as it is being scored."""

from pathlib import Path

from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import RankInfo, check_pretrained, load_checkpoint, open_engine
from pinfold.inference.model import checkpoint_at
from pinfold.models.export.verify import check_read_back, probe_tokens
from pinfold.models.export.writer import write_export
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.work.stored_data import on_stored_copies
from pinfold.spec.errors import PinfoldError
from pinfold.store.damage import export_faults
from pinfold.store.runs import export_name
from pinfold.worker.ranks import Ranks


def export_for_scoring(path: str, job: ArtifactJob, scratch: Path) -> str:
    """Export a checkpoint and return the folder, or the run's own export of that step if any."""
    folder, step = checkpoint_at(path) or (None, 0)
    if not folder or folder.checkpoints.weights_sha256(step) != job.header["checkpoint_sha256"]:
        raise PinfoldError(f"The checkpoint at {path} is not the one in the id. Launch again.")
    record = folder.record()
    name = export_name(step, record["steps"])
    if name in record["exports"] and not export_faults(folder, record, name):
        return str(folder.location / name)
    run = on_stored_copies(Run.from_dict(job.header["run"]), dict(record), folder.store, scratch)
    check_pretrained(run, record["inputs"])
    tokenizer = Tokenizer.of(run.data)
    tokens = probe_tokens(tokenizer.size, run.train.seq_len)
    with open_engine(run, RankInfo(job.placement), job.header["engine"]) as engine:
        load_checkpoint(engine, folder.checkpoints, step, "export", Ranks())
        logits, foreign = engine.logits(tokens), getattr(engine, "foreign", None)
        (export := scratch / "model").mkdir()
        write_export(export, run, tokenizer, engine.hugging_face_weights(), foreign=foreign)
    check_read_back(export, tokenizer, tokens, logits, foreign)
    return str(export)
