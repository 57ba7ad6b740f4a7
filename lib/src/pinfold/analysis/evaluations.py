"""Every evaluation of some runs, as rows: what `metrics` prints, and what laws are fitted to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pinfold.analysis.comparable import unlike
from pinfold.analysis.tables import TableRow
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.identity import recipe_id
from pinfold.spec.errors import InputError
from pinfold.store.damage import require_whole_curve
from pinfold.store.documents import damaged
from pinfold.store.metrics import read_metrics
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES, NodeFolder


def evaluations(folders: Iterable[NodeFolder]) -> Iterator[TableRow]:
    """Yield a row for each evaluation during these runs.

    `decayed` says that a period of the schedule ended at that step, as one does at a run's end.
    """
    for folder in folders:
        if (record := folder.read_record()) is None:
            continue
        try:
            run = Run.from_dict(record["spec"])
        except InputError as error:
            raise damaged(folder.location / "record.json", str(error)) from None
        if record["state"] in FINAL_STATES:
            require_whole_curve(folder, record)
        ends = run.schedule.period_ends(run.train.total_steps, run.train.tokens_per_step)
        recipe = _recipe(run, record["inputs"])
        kept = _kept_checkpoints(folder, record)
        ladder = run.rung and "-".join(filter(None, [run.rung.ladder, run.suffix]))
        for row in read_metrics(folder.metrics):
            if metrics := {name: value for name, value in row.items() if name.startswith("eval/")}:
                yield {
                    "name": record["name"],
                    "id": record["id"],
                    "experiment": record.get("experiment"),
                    "scale": record.get("scale"),
                    "ladder": ladder,
                    "recipe": recipe,
                    "size": run.get("rung.size"),
                    "params": record.get("non_embedding_parameters")
                    or run.non_embedding_parameters,
                    "step": row["step"],
                    "tokens": row.get("tokens"),
                    "decayed": row["step"] in ends,
                    "checkpoint": kept.get(int(row["step"] or 0)),
                    "loss": metrics.pop("eval/loss", None),
                    **metrics,
                }


def finished_periods(folders: Iterable[NodeFolder]) -> list[TableRow]:
    """Return the evaluation at each period's end, once even if a continued run repeats it."""
    rows = (row for row in evaluations(folders) if row["decayed"])
    keys = ("experiment", "scale", "ladder", "recipe", "params", "tokens", "loss")
    once = {(*map(row.get, keys), *(v for k, v in row.items() if "/" in k)): row for row in rows}
    return list(once.values())


def require_one_ladder(rows: Sequence[TableRow], hint: str) -> None:
    for column in ("experiment", "scale", "ladder"):
        if len(values := sorted({row[column] or "" for row in rows})) > 1:
            choices = " or ".join(hint.format(column=column, value=value) for value in values)
            raise InputError(f"These runs are of more than one {column}. Choose with {choices}.")
    recipes = {row["params"]: row for row in rows if row["ladder"]}
    for row in rows:
        if (other := recipes.get(row["params"], row))["recipe"] != row["recipe"]:
            raise InputError(
                f"{row['name']} was trained in more than one way; `pinfold diff {row['id']} "
                f"{other['id']}` says how. Leave one out with --where recipe!={row['recipe']} or "
                f"--where recipe!={other['recipe']}. --suffix keeps an idea's runs apart."
            )


def require_comparable(rows: Sequence[TableRow], metric: str) -> None:
    """Raise an error unless the rows' `facts` show that their scores can be compared."""
    scored = "eval/loss" if metric == "loss" else metric
    for row in rows:
        if scored != "eval/loss" and scored not in row and any(scored in other for other in rows):
            raise InputError(
                f"{row['name']} has no {scored} at step {row['step']}. Score that too, as "
                "`launch.py evaluate --all-steps` does, or leave it out with --where."
            )
    for row in rows:
        if apart := unlike(rows[0]["facts"], row["facts"], scored):
            raise InputError(
                f"{rows[0]['name']} and {row['name']} differ in {' and '.join(apart)}, so their "
                f"{scored} cannot be compared. Choose among the runs with --where."
            )


def _recipe(run: Run, inputs: Mapping[str, str]) -> str:
    """Return a key shared by runs of one size that differ only in seeds, length or pin."""
    any_length = {"train.steps": 1, "schedule.restarts": None, "train.eval_every": None}
    data = {
        name: value for name, value in inputs.items() if name not in ("lock", "harness", "drift")
    }
    return recipe_id(run.override(any_length), data)[:8]


def _kept_checkpoints(folder: NodeFolder, record: Record | None) -> dict[int, str]:
    """Return a run's checkpoints by step, with those of the shorter run that it continues."""
    kept = {step: str(folder.checkpoints.at(step)) for step in folder.checkpoints.steps()}
    if record and (shorter := record.get("continues")):
        earlier = folder.store.run(shorter["id"])
        return _kept_checkpoints(earlier, earlier.read_record()) | kept
    return kept
