"""What decides the scores of each set of an evaluation."""

from collections.abc import Callable

from pinfold.graph.context import LaunchContext
from pinfold.nodes.evaluate.plan.models import Located
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.project.ids.identity import deciding_settings
from pinfold.project.ids.imports import Code
from pinfold.spec.components import is_built_in
from pinfold.store.documents import digest
from pinfold.store.records import ScoredSet, SettingsJson


def plan_sets(
    context: LaunchContext,
    node: Evaluate,
    model: Located,
    inputs: dict[str, str],
    code_of: Callable[[list[str], str | None], Code],
) -> dict[str, ScoredSet]:
    """Return each set's key in the cache of scores, and the digest of what the set measures.

    A set's key holds only its own code, so a benchmark's packages rescore no other set. `code_of`
    takes components, and the set whose benchmark's modules are to be added.
    """
    settings, planned = deciding_settings(node), {}
    runs_model = node.what_decides_logits(inputs)
    models_code = context.imports.find(
        code_of([node.function, model.runtime, *model.components], None)
    ).inputs
    for split in node.sets:
        digests = {name.removeprefix(split): inputs[name] for name in inputs if is_of(split, name)}
        components = node.components_of(split)
        judges = [name for name in components if not is_built_in(name) and name != node.engine]
        code = context.imports.find(code_of(judges, None)).inputs.get("code")
        contents = [_settings_of(split, settings), digests]
        measure = [
            split.partition(".")[0],
            contents,
            code,
            node.rows,
            node.seq_len,
            node.chat_template,
        ]
        imports = context.imports.find(code_of([*components, *model.components], split)).inputs
        planned[split] = ScoredSet(
            key=digest([measure, runs_model, imports])[:32],
            measure=digest(measure)[:16],
            # Without the set and its judge, so that a change to either keeps the model's work.
            journal=digest([split.partition(".")[0], runs_model, models_code])[:32],
        )
    return planned


def _settings_of(split: str, settings: SettingsJson) -> SettingsJson:
    """Return a set's settings in a fixed form, so that every pin gives it the same measure."""
    kind, _, name = split.partition(".")
    if kind not in settings:  # A benchmark is only a path.
        return {}
    set_settings = dict(settings[kind][name])
    sources = {f".{field}": set_settings.pop(field, None) for field in ("source", "examples")}
    return {"": set_settings} | {field: source for field, source in sources.items() if source}


def is_of(split: str, setting: str) -> bool:
    return f"{setting}.".startswith(f"{split}.")
