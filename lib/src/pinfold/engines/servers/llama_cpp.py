"""Scoring and sampling through llama.cpp's server."""

import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.data.tokens.questions import Option
from pinfold.engines.registry import LLAMA_CPP_PROGRAM
from pinfold.engines.servers.gguf_file import write_gguf
from pinfold.engines.servers.runtime import ServerRuntime
from pinfold.engines.servers.server import Server
from pinfold.inference.generation import Chosen, Generation
from pinfold.inference.model import Model
from pinfold.inference.runtime import OptionScore
from pinfold.inference.sizing import Sizing
from pinfold.machine import usable_cores
from pinfold.spec.declarations import find_tool

_PLAIN = {
    "samplers": ["temperature", "top_p"],
    "top_k": 0,
    "min_p": 0,
    "typical_p": 1,
    "top_n_sigma": -1,
    "dynatemp_range": 0,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "mirostat": 0,
    "ignore_eos": False,
    "post_sampling_probs": False,
    "return_tokens": True,
    "cache_prompt": True,
}
"""The settings of every request. The server's own defaults would truncate the distribution."""
_FORCING_BIAS = 1e6
_SEEDS = 2**32 - 1
"""The number of seeds, short of the last, which stands for a random one."""


class LlamaCppRuntime(ServerRuntime):
    name = "llama.cpp"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        locked = model.supplies and model.supplies["tools"].get(LLAMA_CPP_PROGRAM)
        self._program = (
            f"{locked['prefix']}/bin/{LLAMA_CPP_PROGRAM}"
            if locked
            else find_tool(LLAMA_CPP_PROGRAM)
        )
        self._folder = tempfile.TemporaryDirectory(prefix="pinfold-")
        self._file = Path(self._folder.name, "model.gguf")
        write_gguf(model, self._file)

    def _start(self, length: int) -> tuple[Server, int]:
        slots = Sizing(self._model.shape, self._model.dtype, "cpu").batch(length, None)
        cache_type = "f32" if self._model.dtype == "float32" else "bf16"
        options = {
            "--model": self._file,
            "--parallel": slots,
            "--ctx-size": slots * (length + 1),
            "--threads": usable_cores(),
            "--threads-http": slots + 2,
            "--cache-type-k": cache_type,
            "--cache-type-v": cache_type,
            "--flash-attn": "off",  # It computes in float16.
            "--cache-ram": 0,
            "--fit": "off",
        }
        flags = [str(word) for option in options.items() for word in option]
        command = [self._program, *flags, "--offline", "--no-webui", "--no-slots"]
        # Each of the server's settings has a variable, which no id would hold.
        variables = {n: v for n, v in os.environ.items() if not n.startswith(("LLAMA_", "GGML_"))}
        return Server(self.name, command, variables, "LLAMA_API_KEY"), slots

    def _tokens(self, server: Server, draft: Generation) -> Generator[Chosen]:
        sampling, alternatives = draft.sampling, draft.sampling.top_log_probs
        request = _PLAIN | {
            "prompt": draft.prompt,
            "n_predict": draft.limit,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": draft.seed % _SEEDS,
            "n_probs": alternatives or int(sampling.keeps_log_probs),
        }
        for event in server.stream("/completion", request):
            if not sampling.keeps_log_probs:
                yield from map(Chosen, event.get("tokens", ()))
            for entry in event.get("completion_probabilities", ()):
                top = [(other["id"], other["logprob"]) for other in entry["top_logprobs"]]
                yield Chosen(entry["id"], entry["logprob"], top if alternatives else None)

    def _score(self, server: Server, option: Option) -> OptionScore:
        """Have the server write each scored token in turn, since it does not score a prompt."""
        tokens, entries = option.tokens.tolist(), []
        for place in np.flatnonzero(option.scored):
            request: dict[str, Any] = _PLAIN | {
                "prompt": tokens[:place],
                "n_predict": 1,
                "temperature": 0,
                "n_probs": 1,
                "logit_bias": [[tokens[place], _FORCING_BIAS]],
            }
            (entry,) = server.post("/completion", request)["completion_probabilities"]
            if entry["id"] != tokens[place]:
                raise server.failure(f"wrote token {entry['id']} where {tokens[place]} was forced")
            entries.append(entry)
        is_greedy = all(
            entry["logprob"] >= entry["top_logprobs"][0]["logprob"] for entry in entries
        )
        return OptionScore([entry["logprob"] for entry in entries], is_greedy)
