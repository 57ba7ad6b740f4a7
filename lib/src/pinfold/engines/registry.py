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
"""The class that scores and samples a trained model, by engine."""
SERVERS = {
    "llama.cpp": "pinfold.engines.servers.llama_cpp:LlamaCppRuntime",
    "vllm": "pinfold.engines.servers.vllm:VllmRuntime",
}
"""The class that does the same through an inference server, by the server's name."""
OWN_MODEL_RUNTIME = "pinfold.engines.levanter.own_runtime:OwnModelRuntime"
LLAMA_CPP_PROGRAM, VLLM_ENVIRONMENT = "llama-server", "vllm"
TASK_TRAINER = "pinfold.engines.torch.task:TaskEngine"


@dataclass(frozen=True)
class EngineTraits:
    """What a launcher must know of an engine, without importing it."""

    compiler: str
    """The name of the engine's compiler, which also names its cache of compiled programs."""
    has_attention_kernels: bool
    """Whether the harness picks an attention kernel. Otherwise the model brings its own."""
    needs_even_shards: bool
    has_process_per_device: bool
    trainers: dict[str, str]
    """The `MODULE:CLASS` of the trainer for each layout of an objective's examples."""
    trial: str
    """The `MODULE:NAME` of the function that tries a run's model or optimizer in a subprocess."""
    optimizer_parameters: tuple[str, ...]
    """The arguments that the engine passes to an optimizer's function, before the options."""


TRAITS = {
    "levanter": EngineTraits(
        compiler="xla",
        has_attention_kernels=True,
        needs_even_shards=True,
        has_process_per_device=False,
        trainers={
            "rows": "pinfold.engines.levanter.language:LanguageEngine",
            "chats": "pinfold.engines.levanter.chats:ChatEngine",
            "sequences": "pinfold.engines.levanter.sequences:SequenceEngine",
            "tokenwise": "pinfold.engines.levanter.tokenwise:TokenwiseEngine",
        },
        trial="pinfold.engines.levanter.trial:try_out",
        optimizer_parameters=("learning_rate",),
    ),
    "torch": EngineTraits(
        compiler="inductor",
        has_attention_kernels=False,
        needs_even_shards=False,
        has_process_per_device=True,
        trainers={
            "rows": "pinfold.engines.torch.language:LanguageEngine",
            "chats": "pinfold.engines.torch.language:LanguageEngine",
            "sequences": "pinfold.engines.torch.sequences:SequenceEngine",
            "tokenwise": "pinfold.engines.torch.tokenwise:TokenwiseEngine",
        },
        trial="pinfold.engines.torch.trial:try_out",
        optimizer_parameters=("parameters", "learning_rate"),
    ),
}


def check_runtime(engine: str | None) -> None:
    """Refuse an unknown engine. A `MODULE:CLASS` passes, since planning turns names into those."""
    names = [*RUNTIMES, *SERVERS]
    if engine is not None and engine not in names and ":" not in engine:
        raise InputError(f"engine cannot be {brief(engine)}. {list_choices(engine, names)}")


def runtime_named(engine: str) -> str:
    """Return the `MODULE:CLASS` of an engine's or a server's runtime."""
    return (RUNTIMES | SERVERS).get(engine, engine)
