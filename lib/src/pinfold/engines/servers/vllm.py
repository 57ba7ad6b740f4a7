"""Scoring and sampling through vLLM's server, on GPUs.

This is written against the source of vLLM 0.36.0, and has never run with it.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import numpy as np

from pinfold.data.tokens.questions import Option
from pinfold.engines.servers.runtime import ServerRuntime
from pinfold.engines.servers.server import HOST, Server
from pinfold.inference.generation import Chosen, Generation
from pinfold.inference.model import Model
from pinfold.inference.runtime import OptionScore
from pinfold.models.export.writer import write_tokenizer
from pinfold.preflight.devices import local_gpus
from pinfold.spec.model import Transformer
from pinfold.spec.sampling import MOST_ALTERNATIVES

_PLAIN = {
    "model": "model",
    "n": 1,
    "top_k": 0,
    "min_p": 0,
    "min_tokens": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "watermarking": False,
    "add_special_tokens": False,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}
"""The settings of every request, in place of any defaults of the server."""
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "HF_HUB_OFFLINE": "1",
    # vLLM counts the token after a full context, which is scored and never read.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
}
_SLOTS, _SEEDS = 256, 2**63


def ranks_for(shape: Transformer, gpus: int) -> int:
    """Return the most GPUs over which vLLM can split a model's heads."""
    kv_heads = shape.effective_kv_heads
    return max(
        ranks
        for ranks in range(1, gpus + 1)
        if shape.heads % ranks == 0 and max(kv_heads, ranks) % min(kv_heads, ranks) == 0
    )


class VllmRuntime(ServerRuntime):
    name = "vLLM"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._python = (model.supplies and model.supplies["python"]) or sys.executable
        self._folder = tempfile.TemporaryDirectory(prefix="pinfold-")
        self._gather_files(Path(self._folder.name))

    def _gather_files(self, folder: Path) -> None:
        """Put the model where the server reads it, wherever it is stored, with no other file."""
        weights = self._model.weights
        weights.check_tensors()
        (folder / "config.json").write_text(json.dumps(weights.config))
        write_tokenizer(folder, self._model.tokenizer, None, self._model.seq_len)
        self._files = contextlib.ExitStack()
        for file in self._files.enter_context(weights.weight_files()):
            (folder / file.name).symlink_to(file.absolute())

    def _start(self, length: int) -> tuple[Server, int]:
        options = {
            "--served-model-name": _PLAIN["model"],
            "--dtype": self._model.dtype,
            "--max-model-len": min(length, self._model.seq_len + 1),
            "--max-num-seqs": _SLOTS,
            "--tensor-parallel-size": ranks_for(self._model.shape, local_gpus().devices or 1),
            "--generation-config": "vllm",  # And not the model's, with its penalties.
            "--logprobs-mode": "raw_logprobs",
            "--max-logprobs": MOST_ALTERNATIVES,
            "--seed": 0,
        }
        flags = [str(word) for option in options.items() for word in option]
        command = [self._python, "-m", "vllm.entrypoints.cli.main", "serve", self._folder.name]
        # Many of the server's settings are variables, which no id would hold.
        variables = {n: v for n, v in os.environ.items() if not n.startswith(("VLLM_", "PYTHON"))}
        # It compiles kernels with the programs of its own environment.
        variables["PATH"] = f"{Path(self._python).parent}{os.pathsep}{variables.get('PATH', '')}"
        return Server(self.name, [*command, *flags], variables | _VARIABLES, "VLLM_API_KEY"), _SLOTS

    def _tokens(self, server: Server, draft: Generation) -> Generator[Chosen]:
        sampling, count = draft.sampling, draft.sampling.top_log_probs or 0
        constraint = {"regex": sampling.regex, "json": sampling.json_schema}
        request = _PLAIN | {
            "prompt": draft.prompt,
            "max_tokens": draft.limit,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": draft.seed % _SEEDS,
            "stop_token_ids": sorted(draft.stop_ids),
            "logprobs": count if sampling.keeps_log_probs else None,
            "structured_outputs": constraint if sampling.is_constrained else None,
        }
        for event in server.stream("/v1/completions", request):
            (choice,) = event["choices"]
            for step, token in enumerate(choice.get("token_ids") or ()):
                if not sampling.keeps_log_probs:
                    yield Chosen(token)
                    continue
                # The chosen token is listed even if it is not among the likeliest.
                listed = choice["logprobs"]["top_logprobs"][step].items()
                top = [(int(name.removeprefix("token_id:")), value) for name, value in listed]
                top = sorted(top, key=lambda pair: -pair[1])[:count]
                yield Chosen(token, choice["logprobs"]["token_logprobs"][step], top or None)

    def _score(self, server: Server, option: Option) -> OptionScore:
        tokens = option.tokens.tolist()
        # The server refuses a prompt that leaves no room for a token. So the last token is not in
        # the prompt, and its log-probability is asked for by its id.
        request = _PLAIN | {
            "prompt": tokens[:-1],
            "max_tokens": 1,
            "temperature": 0,
            "top_p": 1,
            "prompt_logprobs": 0,
            "logprobs": 1,
            "logprob_token_ids": tokens[-1:],
        }
        (choice,) = server.post("/v1/completions", request)["choices"]
        last = {
            "logprob": choice["logprobs"]["top_logprobs"][0][f"token_id:{tokens[-1]}"],
            "rank": 1 if choice["token_ids"] == tokens[-1:] else None,
        }
        by_place = [*choice["prompt_logprobs"], {str(tokens[-1]): last}]
        entries = [by_place[place][str(tokens[place])] for place in np.flatnonzero(option.scored)]
        is_greedy = all(entry["rank"] == 1 for entry in entries)
        return OptionScore([entry["logprob"] for entry in entries], is_greedy)
