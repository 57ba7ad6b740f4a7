"""The engines by name, and what a launcher must know of each without importing it."""

from dataclasses import dataclass

from pinfold.spec.errors import InputError, brief, list_choices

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
    trainers: dict[str, str]
    """The `MODULE:CLASS` of what takes the steps, for each layout of an objective's examples."""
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
        trainers={
            "rows": "pinfold.engines.levanter.language:LanguageEngine",
            "chats": "pinfold.engines.levanter.chats:ChatEngine",
            "sequences": "pinfold.engines.levanter.sequences:SequenceEngine",
        },
        trial="pinfold.engines.levanter.trial:try_out",
        optimizer_parameters=("learning_rate",),
    ),
    "torch": EngineTraits(
        compiler="inductor",
        has_attention_kernels=False,
        splits_tensors=False,
        needs_even_shards=False,
        has_process_per_device=True,
        trainers={
            "rows": "pinfold.engines.torch.language:LanguageEngine",
            "chats": "pinfold.engines.torch.language:LanguageEngine",
            "sequences": "pinfold.engines.torch.sequences:SequenceEngine",
        },
        trial="pinfold.engines.torch.trial:try_out",
        optimizer_parameters=("parameters", "learning_rate"),
    ),
}


def check_runtime(engine: str | None) -> None:
    """Planning turns an engine's name into its component."""
    if engine is not None and engine not in RUNTIMES and ":" not in engine:
        raise InputError(f"engine cannot be {brief(engine)}. {list_choices(engine, RUNTIMES)}")
