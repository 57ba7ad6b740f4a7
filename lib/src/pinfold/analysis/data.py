"""What became of a run's data, a line for each split."""

from collections.abc import Iterator

from pinfold.analysis.tables import printable
from pinfold.data.prepare import Prepared
from pinfold.spec.data import is_trained_on
from pinfold.spec.run import Run
from pinfold.store.documents import Document


def describe_data(run: Run, data: Prepared) -> Iterator[str]:
    weights = {
        split: s.weight or 1 for split, s in run.data.sources.items() if is_trained_on(split)
    }
    described = data.describe(run.train.eval_rows)
    for name, split in data.splits.items():
        counts = described[name]
        if name in data.raw:
            line = f"{split.rows:,} examples"
        else:
            line = _text(counts) if name in data.texts else _questions(counts, name)
        if name in weights:
            rows = (
                run.train.total_steps * run.train.batch_size * weights[name] / sum(weights.values())
            )
            line += f"; the run makes {rows / split.rows:.3g} passes over them"
        if counts.get("scored", split.rows) < split.rows:
            unit = " rows" if name in data.texts else ""
            line += (
                f"; only {counts['scored']:,} of {split.rows:,}{unit} scored, by train.eval_rows"
            )
        yield f"data.{name}: {line}"


def _text(counts: dict[str, int]) -> str:
    notes = {
        "blank rows left out": counts["blank_rows"],
        "documents longer than a row, split": counts["split_documents"],
        "unknown tokens": counts["unknown_tokens"],
    }
    return (
        f"{counts['documents']:,} documents, {counts['tokens']:,} tokens in {counts['rows']:,} "
        f"rows, {counts['padding']:.1%} padding"
    ) + "".join(f"; {count:,} {what}" for what, count in notes.items() if count)


def _questions(counts: Document, split: str) -> str:
    kind = "questions" if split.startswith("tasks.") else "pairs"
    totals = ("read", "kept", "tokens", "scored", "losses")
    dropped = [f", {n:,} {k.replace('_', ' ')}" for k, n in counts.items() if n and k not in totals]
    losses = [f"; in {count:,}, {printable(what)}" for what, count in counts["losses"].items()]
    return "".join([f"{counts['kept']:,} of {counts['read']:,} {kind} kept", *dropped, *losses])
