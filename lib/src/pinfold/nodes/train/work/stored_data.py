"""Pointing a run at stored copies of its tokenizer and data, as the originals may have changed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import PinfoldError
from pinfold.spec.paths import has_revision
from pinfold.store.documents import digest
from pinfold.store.objects import fetch_files
from pinfold.store.runs import Store


def on_stored_copies(
    run: Run, header: Mapping[str, Any], store: Store, folder: Path, splits: Iterable[str] = ()
) -> Run:
    """Fetch stored copies of a run's tokenizer and these splits, and point the run at them."""
    closure = header["closure"]
    changes: dict[str, object] = {}
    if fetch_files(store, closure["tokenizer"], folder / "tokenizer"):
        changes["data.tokenizer"] = str(folder / "tokenizer")
        is_named_by_content = not has_revision(run.data.tokenizer)
        if is_named_by_content and digest(closure["tokenizer"]) != header["inputs"]["tokenizer"]:
            raise PinfoldError("The tokenizer changed while the run was launched. Launch again.")
    for split in filter(closure.get, splits):
        source = run.data.sources[split]
        fetch_files(store, closure[split], folder / split)
        changes[f"data.{split}"] = source.replace(
            path=str(folder / split), tokens=source.tokens, pairs=source.pairs, all_files=True
        )
    return run.override(changes)
