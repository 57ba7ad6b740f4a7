"""The export's check on SmolLM2-135M at 8,192 tokens: right exports, and wrong ones.

It takes about ten minutes on two cores. Run: uv run -m benchmarks.export_check
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import pinfold as pf
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import open_engine
from pinfold.models.export import reference, verify
from pinfold.models.export.tensors import write_tensors
from pinfold.models.export.writer import write_export
from pinfold.worker.environment import keep_libraries_at_home

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
LENGTH = 8192
FAULTS: dict[str, dict[str, Any]] = {
    "RoPE's theta at transformers' default, 10,000": {"rope_theta": 10_000.0},
    "a window of 4,096 tokens": {"model_type": "mistral", "sliding_window": 4096},
}
SLIGHT_FAULTS = {"RoPE's theta 0.1% too high": {"rope_theta": 100_100.0}}
"""These take the whole model's depth to show."""


class Outcome(NamedTuple):
    error: float
    passes: bool


def outcomes(scratch: Path, layers: int | None = None) -> Iterator[tuple[str, Outcome]]:
    run = pf.Run(
        name="check",
        model=pf.pretrained(MODEL),
        optimizer=pf.AdamW(lr=1e-3),
        data=pf.Data(train=pf.Source(path="unread"), tokenizer=MODEL),
        train=pf.Training(steps=1, batch_size=1, seq_len=LENGTH),
    )
    tokenizer, folder = Tokenizer.of(run.data), scratch / "whole"
    tokens, places = verify.probe_tokens(tokenizer.size, LENGTH), verify.checked_places(LENGTH)
    folder.mkdir()
    with open_engine(run) as engine:
        engine.initialize()
        write_export(folder, run, tokenizer, engine.hugging_face_weights())
    if layers:
        _cut(folder, layers)
    with open_engine(run.replace(model=pf.pretrained(str(folder)))) as engine:
        engine.initialize()
        expected = engine.logits(tokens)

    def outcome() -> Outcome:
        found = reference.reference_logits(folder, tokens, places)
        error = float(np.abs(found - expected).max() / np.abs(expected).max())
        try:
            verify.logit_error("read back", found, expected, places)
        except pf.PinfoldError:
            return Outcome(error, False)
        return Outcome(error, True)

    yield "as it was written", outcome()
    config = json.loads((folder / "config.json").read_bytes())
    # Another device's `pow` may differ by this much.
    moved = reference._rope_frequencies(config)
    moved[1:] += 2 * np.spacing(moved[1:])
    with mock.patch.object(reference, "_rope_frequencies", lambda _: moved):
        yield "RoPE's frequencies two units off in their last place", outcome()
    for name, changes in (FAULTS if layers else FAULTS | SLIGHT_FAULTS).items():
        wrong = config | changes
        wrong["rope_parameters"] = config["rope_parameters"] | {"rope_theta": wrong["rope_theta"]}
        (folder / "config.json").write_text(json.dumps(wrong))
        yield name, outcome()


def _cut(folder: Path, layers: int) -> None:
    weights = load_file(folder / "model.safetensors")
    kept = {n: w for n, w in weights.items() if "layers" not in n or int(n.split(".")[2]) < layers}
    write_tensors(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> int:
    keep_libraries_at_home()
    print("| Export | Largest error | Check |\n|---|--:|---|")
    mistakes = 0
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        for name, (error, passes) in outcomes(Path(scratch)):
            print(f"| {name} | {error:.1e} | {'passes' if passes else 'fails'} |", flush=True)
            mistakes += passes == (name in FAULTS | SLIGHT_FAULTS)
    return int(bool(mistakes))


if __name__ == "__main__":
    sys.exit(main())
