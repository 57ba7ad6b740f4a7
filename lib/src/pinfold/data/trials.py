"""What only a framework can say of a run. Another process asks it, once, and the answer is kept."""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from pinfold.machine import installed_versions
from pinfold.spec.components import TRAITS, module_of
from pinfold.spec.errors import InputError
from pinfold.spec.model import Transformer
from pinfold.spec.run import Run
from pinfold.store.cache import remembered_document
from pinfold.store.documents import Document

_HARNESS = Path(__file__).parents[1]
_DECIDING_CODE = ("engines/**/*.py", "spec/*.py")
_ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def has_transformers() -> bool:
    return {"torch", "transformers", "peft"} <= installed_versions().keys()


def of_config(config: Document, path: str) -> Document:
    """The settings of the `Transformer` that a `config.json` describes."""
    return _ask(TRAITS["torch"].trial, {"question": "config", "config": config}, path)


def of_family(model: Transformer, lora: Document | None = None) -> Document:
    """The inventory of a model that transformers builds."""
    if not has_transformers():
        raise InputError(
            f"A {model.architecture} needs torch, transformers and PEFT. Add pinfold[torch] to the "
            "dependencies, and run `uv run pinfold lock`."
        )
    shape = model.replace(weights=None).to_dict()
    asked = {"question": "family", "model": shape, "lora": lora}
    return _ask(TRAITS["torch"].trial, asked, f"The model {model.architecture}")


def of_model(run: Run) -> Document:
    """The inventory of a run's model, with its adapter."""
    if run.model.is_foreign:
        return of_family(run.model, run.adapter.resolved().to_dict() if run.adapter else None)
    own = run.get("torch.task") or run.get("jax.function")
    return _of_run(run, "model", own, "torch jax model train.seq_len")


def of_optimizer(run: Run) -> Document:
    """`slots`: the bytes of its state for each byte that it trains."""
    deciding = "optimizer.function optimizer.options optimizer.groups torch jax model lora"
    return _of_run(run, "optimizer", run.get("optimizer.function"), f"{deciding} sft.lora dpo.lora")


def check_schedule(run: Run) -> None:
    asked = {"schedule": run.schedule.to_dict(), "steps": run.train.total_steps}
    _ask("pinfold.engines.trial:try_schedule", asked, "The schedule", run.schedule.function)


def _of_run(run: Run, question: str, component: str, deciding: str) -> Document:
    settings = [repr(run.get(path)) for path in deciding.split()]
    asked = {"question": question, "run": run.to_dict()}
    return _ask(run.traits.trial, asked, f"The {question} {component}", component, settings)


def _ask(
    trial: str, asked: Document, subject: str, component: str | None = None, key: object = None
) -> Document:
    """`key` stands for what is asked, if not all of that decides the answer."""
    found = importlib.util.find_spec(module_of(component)) if component else None
    folder = Path(found.origin).parent if found and found.origin else None
    own = [file for file in folder.glob("*.py") if file.name != "launch.py"] if folder else []
    ours = [file for pattern in _DECIDING_CODE for file in _HARNESS.glob(pattern)]

    def ask() -> Document:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pinfold.engines.trial", trial, *filter(None, [folder])],
            input=json.dumps(asked),
            env=os.environ | _ON_THE_CPU,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2] or "Its process was killed."
            raise InputError(f"{subject} cannot be used. {why}")
        return dict(json.loads(done.stdout))

    code = _content_of([*ours, *own])
    return remembered_document(
        [trial, asked.get("question"), key or asked, code, installed_versions()], ask
    )


def _content_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()
