"""Whether two runs' values of a metric measure the same thing."""

import re
from collections.abc import Callable, Iterable, Mapping

from pinfold.store.documents import Document

Facts = Mapping[str, Document]
"""As `differences.facts` gives them, and as committed results hold them.

Under `scored`, they may have the measure of each metric that comes from an evaluation.
"""
_DECIDING_ROWS = ("column", "text_unit", "ignore", "max_tokens")
_ASPECTS = ("their objective", "their tokenizer", "the data that they are scored on")


def unlike(a: Facts, b: Facts, metric: str = "eval/loss") -> list[str]:
    """What keeps them from being compared, in words. Nothing if they can be."""
    ours, theirs = _measure(a, metric), _measure(b, metric)
    return [what for what in ours if ours[what] != theirs[what]]


def comparable_groups[T](
    runs: Iterable[T], facts_of: Callable[[T], Facts], metric: str = "eval/loss"
) -> list[list[T]]:
    """By what their metric measures, in the order of each group's first."""
    groups: dict[str, list[T]] = {}
    for run in runs:
        groups.setdefault(repr(_measure(facts_of(run), metric)), []).append(run)
    return list(groups.values())


def _measure(facts: Facts, metric: str) -> dict[str, object]:
    if measure := facts.get("scored", {}).get(metric):
        return dict(zip(_ASPECTS, (None, None, measure), strict=True))
    settings, data = facts.get("settings", {}), facts.get("data", {})
    named = re.fullmatch(r"eval/(texts|tasks)/(.+)/\w+", metric)
    is_dpo = settings.get("dpo.beta") is not None and not named
    is_sft = settings.get("sft.replies") is not None and not named
    held_out = not named and (settings.get("dpo.holdout") or settings.get("sft.holdout"))
    split = ".".join(named.groups()) if named else "train" if held_out else "validation"
    splits = sorted(name for name in data if split in (name, name.partition("/")[0]))
    read = [f"data.{s}.{name}" for s in splits for name in _DECIDING_ROWS]
    if is_dpo:  # These decide which pairs are kept, and how they are written.
        read += ["dpo.holdout", "dpo.one_per_prompt", "data.chat_template", "train.seq_len"]
    if is_dpo and metric.endswith(("/loss", "dpo_loss", "_reward")):  # Beta scales these.
        read += ["dpo.beta"]
    if settings.get("data.packing") == "chunks" and not metric.startswith("eval/tasks/"):
        read += ["data.packing"]  # Its documents see one another, and first tokens are targets.
    if is_sft:
        read += ["sft.holdout", "sft.replies", "data.chat_template", "train.seq_len"]
    if settings.get("train.eval_rows"):  # Some rows of one packing are not those of another.
        read += ["train.eval_rows", "train.seq_len", "data.packing"]
    tokenizer = (data.get("tokenizer"), settings.get("data.special_tokens"))
    objective = (is_dpo, is_sft, settings.get("torch.task"))
    rows = (
        [data[name] for name in splits],
        {path.rpartition(".")[2]: settings[path] for path in read if settings.get(path)},
    )
    # A choice is right or wrong, whatever its tokens.
    aspects = (objective, None if metric.endswith("/accuracy") else tokenizer, rows)
    return dict(zip(_ASPECTS, aspects, strict=True))
