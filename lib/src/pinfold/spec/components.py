"""Code that settings name as `MODULE:NAME`. It is imported by name, so an id holds only its own."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.field_types import NODE_SCHEME

WORK = {
    "train": "pinfold.nodes.train.work.attempt:Training",
    "export": "pinfold.nodes.train.work.attempt:Training",
    "build": "pinfold.nodes.function.work.attempt:Building",
    "map": "pinfold.nodes.map.work.mapping:Applying",
    "deduplicate": "pinfold.nodes.map.work.deduplicating:Deduplicating",
    "tokenize": "pinfold.nodes.train.work.tokenizing:Tokenizing",
}
"""Maps a job's action to the class that does its work."""
OBJECTIVES = {
    "lm": "pinfold.objectives.lm.objective:LanguageModelling",
    "sft": "pinfold.objectives.sft.objective:FineTuning",
    "dpo": "pinfold.objectives.preference.objective:Preferences",
}
ENGINES = {
    "levanter": "pinfold.engines.levanter.engine:open_levanter",
    "torch": "pinfold.engines.torch.engine:open_torch",
}
RUNTIMES = {
    "levanter": "pinfold.engines.levanter.runtime:LevanterRuntime",
    "torch": "pinfold.engines.torch.runtime:TorchRuntime",
}
"""What scores and samples a model that is already trained, by engine."""
TASK_TRAINER = "pinfold.engines.torch.task:TaskEngine"


@dataclass(frozen=True)
class EngineTraits:
    """What a launcher must know of an engine, without importing it."""

    compiler: str
    """It names the cache of compiled programs."""
    has_attention_kernels: bool
    """The harness picks one. Otherwise the model brings its own."""
    splits_tensors: bool
    needs_even_shards: bool
    has_process_per_device: bool
    trial: str
    """`MODULE:NAME` of what tries a run's model or optimizer, in a process of its own."""
    optimizer_parameters: tuple[str, ...]
    """What it passes to an optimizer's function, before the options."""


TRAITS = {
    "levanter": EngineTraits(
        compiler="xla",
        has_attention_kernels=True,
        splits_tensors=True,
        needs_even_shards=True,
        has_process_per_device=False,
        trial="pinfold.engines.levanter.trial:try_out",
        optimizer_parameters=("learning_rate",),
    ),
    "torch": EngineTraits(
        compiler="inductor",
        has_attention_kernels=False,
        splits_tensors=False,
        needs_even_shards=False,
        has_process_per_device=True,
        trial="pinfold.engines.torch.trial:try_out",
        optimizer_parameters=("parameters", "learning_rate"),
    ),
}


def check_component(text: str, setting: str, example: str) -> None:
    """Its module lies beside `launch.py`, or is one of the harness's."""
    if not re.fullmatch(r"(pinfold(\.\w+)+|(?!\d)\w+):(?!\d)\w+", text):
        raise InputError(f"{setting} must be MODULE:NAME, as in {example}, not {brief(text)}.")


def check_runtime(engine: str | None) -> None:
    """Planning turns an engine's name into its component."""
    if engine is not None and engine not in RUNTIMES and ":" not in engine:
        raise InputError(f"engine cannot be {brief(engine)}. {list_choices(engine, RUNTIMES)}")


def check_options(options: Mapping[str, object], owner: str) -> None:
    for name, value in options.items():
        if not _is_plain(value):
            raise InputError(
                f"The option {name} of {owner} is {brief(value)}. An option holds finite numbers, "
                "text, booleans, None, and lists and dicts of those. A file or a node belongs in "
                "inputs, where its content counts."
            )


def module_of(component: str) -> str:
    return component.partition(":")[0]


def is_built_in(component: str) -> bool:
    return component.startswith("pinfold.")


def _is_plain(value: object) -> bool:
    """Whether it comes back from JSON as it went in, but for tuples."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(one) for key, one in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return not (isinstance(value, str) and value.startswith(NODE_SCHEME))
