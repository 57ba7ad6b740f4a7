"""A stand-in for `vllm serve`, with the reply formats of vLLM 0.36.0 and a model in NumPy.

It insists on each setting whose default could change the distribution.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from support.sampling import reference_log_probs

_, _, MODEL, *FLAGS = sys.argv
OPTIONS = dict(zip(FLAGS[::2], FLAGS[1::2], strict=True))
NEEDED = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"}


def named(row, tokens):
    return {f"token_id:{token}": float(row[token]) for token in tokens}


def steps(request):
    tokens, draws = list(request["prompt"]), np.random.default_rng(request.get("seed"))
    assert len(tokens) + request["max_tokens"] <= int(OPTIONS["--max-model-len"])
    for _ in range(request["max_tokens"]):
        row = reference_log_probs(Path(MODEL), tokens)[-1]
        tokens.append(
            token := int((row + request["temperature"] * draws.gumbel(size=len(row))).argmax())
        )
        top = request.get("logprob_token_ids") or np.argsort(-row)[: request["logprobs"] or 0]
        found = {"token_logprobs": [float(row[token])], "top_logprobs": [named(row, [token, *top])]}
        yield {"token_ids": [token], "logprobs": None if request["logprobs"] is None else found}


def prompt_log_probs(tokens):
    yield None
    for token, row in zip(tokens[1:], reference_log_probs(Path(MODEL), tokens), strict=False):
        yield {token: {"logprob": float(row[token]), "rank": int((row >= row[token]).sum())}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        assert request.keys() >= NEEDED and request["model"] == OPTIONS["--served-model-name"]
        self.do_GET()
        for choice in steps(request):
            if request.get("stream"):
                self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            else:
                choice["prompt_logprobs"] = list(prompt_log_probs(request["prompt"]))
                self.wfile.write(json.dumps({"choices": [choice]}).encode())


assert OPTIONS["--generation-config"] == "vllm" and os.environ["VLLM_NO_USAGE_STATS"] == "1"
ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer((OPTIONS["--host"], int(OPTIONS["--port"])), Handler).serve_forever()
