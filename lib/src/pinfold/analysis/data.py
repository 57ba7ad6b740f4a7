"""What became of a run's data, a line for each split."""

from collections.abc import Iterator, Mapping

from pinfold.analysis.tables import printable
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.store.records import SplitCounts


def describe_data(run: Run, described: Mapping[str, SplitCounts]) -> Iterator[str]:
    """Yield a line for each split in the result of `Prepared.describe`."""
    weights = {
        split: s.weight or 1 for split, s in run.data.sources.items() if is_trained_on(split)
    }
    for name, counts in described.items():
        if "examples" in counts:
            line, rows = f"{counts['examples']:,} examples", counts["examples"]
        elif "rows" in counts and "kept" in counts:
            packed = f"; {counts['tokens']:,} tokens in {counts['rows']:,} rows"
            line = f"{_questions(counts, 'chats')}{packed}, {counts['padding']:.1%} padding"
            rows = counts["rows"]
        elif "rows" in counts:
            line, rows = _text(counts), counts["rows"]
        else:
            kind = "questions" if name.startswith("tasks.") else run.objective_settings.row_noun
            line, rows = _questions(counts, kind), counts["kept"]
        if name in weights:
            share = weights[name] / sum(weights.values())
            batches = run.train.total_steps / run.objective_settings.steps_per_batch
            passes = batches * run.train.batch_size * share / rows
            line += f"; the run makes {passes:.3g} passes over them"
        elif (scored := run.train.eval_rows or rows) < rows:
            unit = " rows" if "rows" in counts else ""
            line += f"; only {scored:,} of {rows:,}{unit} scored, by train.eval_rows"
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


def _questions(counts: SplitCounts, kind: str) -> str:
    totals = ("read", "kept", "tokens", "scored", "losses", "rows", "padding")
    dropped = [f", {n:,} {k.replace('_', ' ')}" for k, n in counts.items() if n and k not in totals]
    losses = [f"; in {count:,}, {printable(what)}" for what, count in counts["losses"].items()]
    return "".join([f"{counts['kept']:,} of {counts['read']:,} {kind} kept", *dropped, *losses])
