"""Sampling text from a trained model, in a node's function or in a notebook.

Import it by this name, so that the engines are in the id of only the functions that use them.
"""

import os
from collections.abc import Iterable
from typing import Any

from pinfold.data.sets.prompts import prompt_of
from pinfold.engines.registry import RUNTIMES, check_runtime
from pinfold.inference.model import Model
from pinfold.inference.runtime import Completion, Loaded
from pinfold.machine import installed_versions
from pinfold.spec.errors import InputError
from pinfold.spec.sampling import Sampling

__all__ = ["Completion", "Sampler"]


class Sampler:
    """A loaded model that completes prompts.

    `model` is a Hugging Face folder, such as a run among a function's inputs, or a hub model.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        engine: str | None = None,
        chat_template: str | None = None,
    ) -> None:
        check_runtime(engine)
        files = Model(os.fspath(model), template=chat_template)
        runtime = RUNTIMES.get(engine, engine) if engine else files.runtime(installed_versions())
        self._loaded = Loaded(files, runtime)

    def sample(self, prompts: Iterable[Any], **sampling: Any) -> list[Completion]:
        """Return `count` consecutive samples for each prompt: text, a list of turns, or a row."""
        if isinstance(prompts, str | dict):
            raise InputError("sample takes a list of prompts. Put this one in brackets.")
        parsed = (prompt_of(prompt, f"Prompt {number}") for number, prompt in enumerate(prompts, 1))
        return [
            sample
            for _, samples in self._loaded.sample(parsed, Sampling(**sampling))
            for sample in samples
        ]


def _runtimes() -> None:
    """Name the engines in import statements, so that a worker may import them. Never called."""
    import pinfold.engines.levanter.runtime
    import pinfold.engines.torch.runtime  # noqa: F401
