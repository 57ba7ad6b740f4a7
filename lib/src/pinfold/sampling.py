"""Sampling and scoring a trained model, in a node's function or in a notebook.

Import it by this name, so that the engines are in the id of only the functions that use them.
"""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from pinfold.data.sets.prompts import prompt_of
from pinfold.data.tokens.questions import Option
from pinfold.engines.registry import runtime_named
from pinfold.inference.adapters import merge_adapter
from pinfold.inference.generation import Completion, Process
from pinfold.inference.model import Model, checkpoint_at
from pinfold.inference.runtime import Loaded
from pinfold.machine import installed_versions
from pinfold.nodes.evaluate.spec import Inference
from pinfold.spec.errors import InputError, brief
from pinfold.spec.sampling import Sampling

__all__ = ["Completion", "Sampler", "Scored"]


@dataclass(frozen=True)
class Scored:
    tokens: list[int]
    log_probs: list[float]
    """The log-probability of each token but the first, given those before it."""
    hidden_states: dict[int, Any]
    """A float32 array of tokens by width for each layer that was asked for, by that number."""


class Sampler:
    """A loaded model that completes prompts and scores texts.

    `model` is a Hugging Face folder, such as a run among a function's inputs, or a hub model.
    `adapter` is a folder with a LoRA adapter for it. If `engine` is a server, use the sampler in a
    `with` block, which ends the server.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        engine: str | None = None,
        chat_template: str | None = None,
        dtype: Literal["float32", "bfloat16"] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        seq_len: int | None = None,
    ) -> None:
        # This raises what is wrong with the settings.
        Inference(engine=engine, dtype=dtype, seq_len=seq_len, chat_template=chat_template)
        files = Model(os.fspath(model), seq_len, chat_template, dtype)
        if (checkpoint := checkpoint_at(files.path)) and not files.own:
            raise InputError(
                f"{files.path} is a checkpoint, and a Sampler reads exports. Give the run's "
                f"hf-step-{checkpoint[1]} folder, which checkpoints.export_every or `launch.py "
                "export --step` writes. A pf.Sample or pf.Evaluate with `step` needs no export."
            )
        if adapter is not None:
            self._merged = tempfile.TemporaryDirectory(prefix="pinfold-")
            merge_adapter(files.weights, os.fspath(adapter), Path(self._merged.name))
            files = Model(self._merged.name, seq_len, chat_template, dtype, tokenizer=files.path)
        if files.own and engine not in (None, "levanter"):
            raise InputError(f"A JAX model of your own cannot run on {engine}. Unset engine.")
        is_named = engine and not files.own
        runtime = runtime_named(str(engine)) if is_named else files.runtime(installed_versions())
        self._loaded = Loaded(files, runtime)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loaded.close()

    @property
    def tokenizer(self) -> Any:
        """The model's `tokenizers.Tokenizer`, with `token_to_id`, `encode` and `decode`."""
        return self._loaded.model.tokenizer.backend

    def sample(
        self, prompts: Iterable[Any], *, process: Process | None = None, **sampling: Any
    ) -> list[Completion]:
        """Return `count` consecutive samples for each prompt: text, turns, token ids or a row.

        `process(tokens, logits)` returns the logits that each token is chosen from. It gets the
        prompt's and the sample's tokens so far, and a NumPy array that it may change.
        """
        if process is not None and not callable(process):
            raise InputError(f"process must be a function of tokens and logits: {brief(process)}.")
        listed = enumerate(_listed(prompts, "sample takes a list of prompts"), 1)
        parsed = (prompt_of(prompt, f"Prompt {number}") for number, prompt in listed)
        sampling.setdefault("log_probs", True)
        written = self._loaded.sample(parsed, Sampling(**sampling), process)
        return [sample for _, samples in written for sample in samples]

    def score(self, texts: Iterable[Any], *, layers: Iterable[int] | int = ()) -> list[Scored]:
        """Return each token's log-probability, for texts that are strings, turns or token ids.

        `layers` asks for hidden states: 0 is the embeddings, and -1 what the head reads.
        """
        model, layers = (
            self._loaded.model,
            list(layers) if isinstance(layers, Iterable) else [layers],
        )
        depths = [_depth(layer, model.shape.layers) for layer in layers]
        listed = enumerate(_listed(texts, "score takes a list of texts"), 1)
        encoded = [model.encode_whole(text, f"Text {number}") for number, text in listed]
        options = [
            Option(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in encoded if ids[1:]
        ]
        scores = iter(self._loaded.score(options) if options else ())
        scored = []
        for ids in encoded:
            states = self._loaded.runtime.hidden_states(ids, depths) if layers else []
            log_probs = next(scores).log_probs if ids[1:] else []
            scored.append(Scored(ids, log_probs, dict(zip(layers, states, strict=True))))
        return scored


def _listed(given: Iterable[Any], takes: str) -> list[Any]:
    """Return a list of prompts or texts, and refuse a single one."""
    is_a_list = isinstance(given, Iterable) and not isinstance(given, str | dict)
    if not is_a_list or any(map(_is_an_id, listed := list(given))):
        raise InputError(f"{takes}. Put this one in brackets.")
    return listed


def _is_an_id(entry: object) -> bool:
    return isinstance(entry, int | np.integer)


def _depth(layer: int, layers: int) -> int:
    if not (_is_an_id(layer) and -layers - 1 <= layer <= layers):
        raise InputError(
            f"There is no layer {brief(layer)}. Choose from 0, the embeddings, to {layers}, or "
            "count back from -1."
        )
    return int(layer) % (layers + 1)


def _runtimes() -> None:
    """Name the engines in import statements, so that a worker may import them. Never called."""
    import pinfold.engines.levanter.own_runtime
    import pinfold.engines.levanter.runtime
    import pinfold.engines.servers.llama_cpp
    import pinfold.engines.servers.vllm
    import pinfold.engines.torch.runtime  # noqa: F401
