"""What several models wrote for the same prompts, for a report to show side by side."""

from collections.abc import Sequence
from typing import TypedDict

from pinfold.analysis.scores import ScoredModel


class SampledPrompt(TypedDict):
    prompt: str
    texts: dict[str, list[str]]
    """What each model wrote, by its name."""


class SampleSet(TypedDict):
    set: str
    models: list[str]
    rows: list[SampledPrompt]


def samples_side_by_side(models: Sequence[ScoredModel], most: int) -> list[SampleSet]:
    """Return the first prompts of each set with texts, and what every model wrote for them."""
    sets: dict[str, dict[str, dict[str, list[str]]]] = {}
    for model in models:
        for evaluation, split in model.sets:
            for row in (
                evaluation.rows(split)[:most] if split.startswith(("samples.", "answers.")) else ()
            ):
                texts = sets.setdefault(split, {}).setdefault(row["prompt"], {})
                known = texts.setdefault(model.name, [])
                known += [text for text in row["texts"] if text not in known]
    return [
        {
            "set": split,
            "models": [m.name for m in models if any(m.name in t for t in prompts.values())],
            "rows": [
                SampledPrompt(prompt=prompt, texts=texts)
                for prompt, texts in list(prompts.items())[-most:]
            ],
        }
        for split, prompts in sets.items()
    ]
