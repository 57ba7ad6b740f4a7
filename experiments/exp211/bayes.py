"""The baseline: naive Bayes on the previous residues. It runs in the environment `legacy`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from contactkit.residues import LETTERS, UNKNOWN
from sklearn.naive_bayes import CategoricalNB

_END = "."
"""The symbol after a chain's last residue, which also pads the context before its first."""
_SYMBOLS = [_END, UNKNOWN, *sorted(LETTERS.values())]


def fit_and_score(out: Path, train: Path, validation: Path, context: int = 4) -> dict[str, float]:
    """Score the transformer's targets: each residue but a chain's first, and the chain's end."""
    examples = np.concatenate(_windows(train, context))
    model = CategoricalNB(min_categories=len(_SYMBOLS))
    model.partial_fit(examples[:, :-1], examples[:, -1], classes=np.arange(len(_SYMBOLS)))
    rows = []
    for windows in _windows(validation, context):
        log_probs = model.predict_log_proba(windows[:, :-1])[range(len(windows)), windows[:, -1]]
        rows.append({"nats": -float(log_probs.sum()), "tokens": len(windows)})
    (out / "chains.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {"eval/loss": sum(row["nats"] for row in rows) / sum(row["tokens"] for row in rows)}


def _windows(table: Path, context: int) -> list[Any]:
    """Return an array for each chain, with a row of the context and the target for each target."""
    texts = pq.read_table(table, columns=["text"])["text"].to_pylist()
    padded = ([_END] * (context - 1) + text.split() + [_END] for text in texts)
    return [
        np.lib.stride_tricks.sliding_window_view(list(map(_SYMBOLS.index, symbols)), context + 1)
        for symbols in padded
    ]
