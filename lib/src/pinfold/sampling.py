"""For a node's function, or a notebook: having a trained model write.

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
    """`model` is a Hugging Face folder, such as a run among a function's inputs, or a hub model."""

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
        """A prompt is text, a list of turns, or a row. Its `count` samples follow one another."""
        if isinstance(prompts, str | dict):
            raise InputError("sample takes a list of prompts. Put this one in brackets.")
        read = (prompt_of(one, f"Prompt {number}") for number, one in enumerate(prompts, 1))
        return [one for _, own in self._loaded.sample(read, Sampling(**sampling)) for one in own]


def _runtimes() -> None:
    """Never called. A worker may import only what an import statement names."""
    import pinfold.engines.levanter.runtime
    import pinfold.engines.torch.runtime  # noqa: F401
