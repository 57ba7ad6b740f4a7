"""Holding an export against the trainer's logits, at full length."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.data.tokenizer import Tokenizer
from pinfold.pins.tools import uv
from pinfold.spec.errors import PinfoldError

TOLERANCE = 1e-3
"""Of the largest difference in a logit, as a share of the largest logit."""
_TORCH = "2.16.0"
_TRANSFORMERS = ("4.57.6", "5.12.1")
_PACKAGES_AS_OF = "2026-12-25T00:00:00Z"
_SAMPLE_TOKENS = 64


def probe_tokens(vocabulary: int, length: int) -> Any:
    """A whole row: a wrong RoPE setting hardly shows in the first few positions."""
    return np.random.default_rng(0).integers(vocabulary, size=length, dtype=np.int32)


def check_read_back(folder: Path, tokenizer: Tokenizer, tokens: Any, expected: Any) -> float:
    """The logits' error when the files are read back without torch. Raises if it is too large."""
    from pinfold.export.reference import reference_logits

    exported = Tokenizer.load(str(folder))
    text = _sample_text(tokenizer, tokens)
    if exported.encode([text]) != tokenizer.encode([text]):
        raise PinfoldError("The exported tokenizer does not give the ids that training used.")
    return _logit_error("read back from disk", reference_logits(folder, tokens), expected)


def check_in_transformers(
    folder: Path, tokenizer: Tokenizer, tokens: Any, expected: Any
) -> dict[str, float]:
    """The same under torch, in environments of its own so that no experiment has to lock torch."""
    text = _sample_text(tokenizer, tokens)
    wanted = {
        "ids": tokenizer.backend.encode(text).ids,
        "eos_token_id": tokenizer.eos_id,
        "stop_ids": tokenizer.eos_id,
        "loading_problems": [],
    }
    errors = {}
    for version in _TRANSFORMERS:
        label = f"transformers {version}"
        found, logits = _run_in_transformers(version, folder, text, tokens)
        for key in (key for key in wanted if found[key] != wanted[key]):
            raise PinfoldError(f"In {label}, the export has {key} {found[key]}, not {wanted[key]}.")
        errors[label] = _logit_error(f"in {label}", logits, expected)
    return errors


def _run_in_transformers(
    version: str, folder: Path, text: str, tokens: Any
) -> tuple[dict[str, Any], Any]:
    script = Path(__file__).with_name("transformers_probe.py")
    packages = ["--with", f"torch=={_TORCH}", "--with", f"transformers=={version}"]
    isolation = ["--isolated", "--no-project", "--exclude-newer", _PACKAGES_AS_OF]
    with tempfile.TemporaryDirectory(prefix="pinfold-") as name:
        scratch = Path(name)
        (scratch / "probe.json").write_text(json.dumps({"text": text, "tokens": tokens.tolist()}))
        command = ["--python", sys.executable, "python", "-I", str(script), str(folder)]
        result = uv(scratch, "run", *isolation, *packages, *command)
        sys.stderr.write(result.stderr)
        if result.returncode:
            why = result.stderr.strip().rsplit("\n", 1)[-1]
            raise PinfoldError(f"Could not load the export in transformers {version}: {why}")
        return json.loads((scratch / "found.json").read_bytes()), np.load(scratch / "logits.npy")


def _sample_text(tokenizer: Tokenizer, tokens: Any) -> str:
    return str(tokenizer.backend.decode(tokens[:_SAMPLE_TOKENS].tolist()))


def _logit_error(how: str, found: Any, expected: Any) -> float:
    errors = np.abs(found - expected).max(axis=-1) / np.abs(expected).max()
    if not (errors <= TOLERANCE).all():
        raise PinfoldError(
            f"The export, {how}, does not give the trainer's logits: they differ by up to "
            f"{errors.max():.2g} of the largest (allowed: {TOLERANCE:g}), first at position "
            f"{np.argmin(errors <= TOLERANCE)}. It was not kept; the checkpoint is unharmed."
        )
    return float(f"{errors.max():.2g}")
