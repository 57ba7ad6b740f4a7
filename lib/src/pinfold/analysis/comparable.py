"""Whether two runs' values of a metric measure the same thing."""

import re
from collections.abc import Callable, Iterable

from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.spec import ObjectiveSettings
from pinfold.project.ids.differences import Facts
from pinfold.store.records import SettingsJson

_DECIDING_ROWS = ("column", "text_unit", "ignore", "max_tokens")
_ASPECTS = ("their objective", "their tokenizer", "the data that they are scored on")


def unlike(a: Facts, b: Facts, metric: str = "eval/loss") -> list[str]:
    """Return, in words, each difference that keeps two runs' metric from being compared."""
    measure_a, measure_b = _measure(a, metric), _measure(b, metric)
    return [aspect for aspect in measure_a if measure_a[aspect] != measure_b[aspect]]


def comparable_groups[T](
    runs: Iterable[T], facts_of: Callable[[T], Facts], metric: str = "eval/loss"
) -> list[list[T]]:
    """Group runs by what their metric measures, in the order of each group's first run."""
    groups: dict[str, list[T]] = {}
    for run in runs:
        groups.setdefault(repr(_measure(facts_of(run), metric)), []).append(run)
    return list(groups.values())


def objective_in(settings: SettingsJson) -> type[ObjectiveSettings] | None:
    """Return the class of the objective's section that a run's flat settings hold, if any."""
    sections = {path.partition(".")[0] for path, value in settings.items() if value is not None}
    return next((cls for cls in Run.objective_classes() if cls.section in sections), None)


def usual_metrics(facts: Facts) -> dict[str, bool]:
    """Return the metrics to rank a run by, each with whether its highest value is the best."""
    return (objective_in(facts["settings"]) or ObjectiveSettings).ranked_by(facts["settings"])


def headline_metrics() -> list[str]:
    """Return the metrics by which some objectives rank their runs ahead of the loss."""
    return [cls.headline_metric for cls in Run.objective_classes() if cls.headline_metric]


def whatever_the_loss(facts: Facts) -> Facts:
    """Return a run's facts without the settings that matter only to its loss and its rewards."""
    settings = facts["settings"]
    if not (objective := objective_in(settings)):
        return facts
    kept = {p: value for p, value in settings.items() if not p.startswith(objective.loss_settings)}
    return {**facts, "settings": kept}


def _measure(facts: Facts, metric: str) -> dict[str, object]:
    if measure := facts.get("scored", {}).get(metric):
        return dict(zip(_ASPECTS, (None, None, measure), strict=True))
    settings, data = facts.get("settings", {}), facts.get("data", {})
    named = re.fullmatch(r"eval/(texts|tasks)/(.+)/\w+", metric)
    objective = None if named else objective_in(settings)
    held_out = objective and settings.get(f"{objective.section}.holdout")
    split = ".".join(named.groups()) if named else "train" if held_out else "validation"
    splits = sorted(name for name in data if split in (name, name.partition("/")[0]))
    read = [f"data.{s}.{name}" for s in splits for name in _DECIDING_ROWS]
    if objective:
        read += objective.scoring_settings
    judges = ["teacher"] if metric.endswith(("teacher_kl", "train/loss")) else []
    if objective and objective.has_rewards and metric.endswith("reward"):
        read += [path for path in settings if objective.decides_reward(path, metric)]
        judges += sorted(name for name in data if objective.decides_reward(name, metric))
    elif objective and metric.endswith(("loss", "_reward")):
        read += [path for path in settings if path.startswith(objective.loss_settings)]
    if metric.startswith("train/") and metric.endswith("loss") and metric != "train/text_loss":
        read += [path for path in settings if path.startswith(("objective.", "distill."))]
    if settings.get("data.packing") == "chunks" and not metric.startswith("eval/tasks/"):
        read += ["data.packing"]  # Its documents see one another, and first tokens are targets.
    if settings.get("train.eval_rows"):  # Some rows of one packing are not those of another.
        read += ["train.eval_rows", "train.seq_len", "data.packing"]
    tokenizer = (data.get("tokenizer"), settings.get("data.special_tokens"))
    purpose = (objective, settings.get("torch.task"))
    rows = (
        [data[name] for name in (*splits, *judges) if name in data],
        # A source's settings count whatever its split is called.
        {
            re.sub(r"^data\..+\.", "", path): settings[path]
            for path in sorted(read)
            if settings.get(path)
        },
    )
    # A choice is right or wrong, whatever its tokens.
    aspects = (purpose, None if metric.endswith("/accuracy") else tokenizer, rows)
    return dict(zip(_ASPECTS, aspects, strict=True))
