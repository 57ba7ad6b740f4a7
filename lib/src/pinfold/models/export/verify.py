"""Checking an export against the trainer's logits, at full length."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.models.export.writer import ADAPTER, BASE, Foreign
from pinfold.spec.errors import PinfoldError
from pinfold.spec.paths import is_url
from pinfold.tools import uv

TOLERANCE = 1e-3
"""The largest allowed difference in a logit, as a share of the largest logit."""
_STRICT_TOKENS = 1024
"""The position past which the tolerance grows, as the rounding of RoPE's angles does."""
_CHECKED_POSITIONS = 256
_TORCH = "2.16.0"
TRANSFORMERS = ("4.57.6", "5.12.1")
_PEFT = "0.22.0"
_PACKAGES_AS_OF = "2026-12-25T00:00:00Z"
_SAMPLE_TOKENS = 64


def probe_tokens(vocabulary: int, length: int) -> Any:
    """Return a whole row of random tokens, since a wrong RoPE setting hardly shows early on."""
    return np.random.default_rng(0).integers(vocabulary, size=length, dtype=np.int32)


def checked_places(length: int) -> Any:
    """Return evenly spaced positions to check, since all a long row's logits outweigh a model."""
    return np.linspace(0, length - 1, min(length, _CHECKED_POSITIONS)).round().astype(np.int32)


def check_read_back(
    folder: Path, tokenizer: Tokenizer, tokens: Any, expected: Any, foreign: Foreign | None = None
) -> float:
    """Read an export's files back and return the error of its logits. Raise if it is too large."""
    from pinfold.models.export.reference import reference_logits

    exported = Tokenizer.load(str(folder))
    text = _sample_text(tokenizer, tokens)
    if exported.encode([text]) != tokenizer.encode([text]):
        raise PinfoldError("The exported tokenizer does not give the ids that training used.")
    places = checked_places(len(tokens))
    logits = (foreign.logits_from if foreign else reference_logits)(folder, tokens, places)
    return logit_error("read back from disk", logits, expected, places)


def check_in_transformers(
    folder: Path, tokenizer: Tokenizer, tokens: Any, expected: Any, is_native: bool = True
) -> dict[str, float]:
    """Load an export in transformers, and return the error of its logits for each version.

    Each version runs in an environment of its own, so that no experiment has to lock torch.
    """
    text = _sample_text(tokenizer, tokens)
    wanted = {
        "ids": tokenizer.backend.encode(text).ids,
        "eos_token_id": tokenizer.eos_id,
        "stop_ids": json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"],
        "loading_problems": [],
    }
    errors, places = {}, checked_places(len(tokens))
    for version in TRANSFORMERS if is_native else TRANSFORMERS[-1:]:
        label = f"transformers {version}"
        report, logits = _run_in_transformers(version, folder, text, tokens)
        for key in wanted:
            if report[key] != wanted[key]:
                raise PinfoldError(
                    f"In {label}, the export has {key} {report[key]}, not {wanted[key]}."
                )
        errors[label] = logit_error(f"in {label}", logits["merged"], expected, places)
        if "adapter" in logits:
            errors[f"PEFT {_PEFT}"] = logit_error(
                "as an adapter", logits["adapter"], expected, places
            )
    return errors


def run_with_torch(
    folder: Path, version: str, *arguments: str, more: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    """Run Python in an isolated environment with torch, this version of transformers, and PEFT."""
    packages = [f"torch=={_TORCH}", f"transformers=={version}", f"peft=={_PEFT}", *more]
    isolation = ["--isolated", "--no-project", "--exclude-newer", _PACKAGES_AS_OF]
    python = ["--python", sys.executable, "python", "-I"]
    return uv(folder, "run", *isolation, *(f"--with={p}" for p in packages), *python, *arguments)


def _base_of_adapter(folder: Path) -> dict[str, str] | None:
    """Return the arguments with which `from_pretrained` loads the base of an export's adapter.

    Return None if there is no adapter, or if its base is in a bucket.
    """
    if not (folder / ADAPTER).exists():
        return None
    config = json.loads((folder / ADAPTER / "adapter_config.json").read_bytes())
    name = str(folder / BASE) if (folder / BASE).exists() else config["base_model_name_or_path"]
    arguments = {"pretrained_model_name_or_path": name, "revision": config["revision"] or "main"}
    return None if is_url(name) else arguments


def _run_in_transformers(
    version: str, folder: Path, text: str, tokens: Any
) -> tuple[dict[str, Any], Any]:
    script = Path(__file__).with_name("transformers_probe.py")
    base = _base_of_adapter(folder) if version == TRANSFORMERS[-1] else None
    places = checked_places(len(tokens)).tolist()
    probe = {"text": text, "tokens": tokens.tolist(), "places": places, "base": base}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as name:
        scratch = Path(name)
        (scratch / "probe.json").write_text(json.dumps(probe))
        result = run_with_torch(scratch, version, str(script), str(folder))
        sys.stderr.write(result.stderr)
        if result.returncode:
            why = result.stderr.strip().rsplit("\n", 1)[-1]
            raise PinfoldError(f"Could not load the export in transformers {version}: {why}")
        with np.load(scratch / "logits.npz") as logits:
            return json.loads((scratch / "found.json").read_bytes()), dict(logits)


def _sample_text(tokenizer: Tokenizer, tokens: Any) -> str:
    return str(tokenizer.backend.decode(tokens[:_SAMPLE_TOKENS].tolist()))


def logit_error(how: str, found: Any, expected: Any, places: Any) -> float:
    errors = np.abs(found - expected).max(axis=-1) / np.abs(expected).max()
    allowed = TOLERANCE * np.maximum(1, places / _STRICT_TOKENS)
    if not (errors <= allowed).all():
        first = np.argmin(errors <= allowed)
        raise PinfoldError(
            f"The export, {how}, does not give the trainer's logits: they differ by up to "
            f"{errors.max():.2g} of the largest, and first by more than {allowed[first]:.2g} at "
            f"position {places[first]}. It was not kept; the checkpoint is unharmed."
        )
    return float(f"{errors.max():.2g}")
