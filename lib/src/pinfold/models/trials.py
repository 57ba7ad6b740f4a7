"""Questions about a run that only a framework can answer, asked in a subprocess and cached."""

import functools
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from pinfold.data.sources.inputs import Input, readable_with, with_local_inputs
from pinfold.engines.registry import TRAITS
from pinfold.guard import guarding
from pinfold.guard.policy import POLICY_VARIABLE, Policy
from pinfold.machine import installed_versions, source_folder_of
from pinfold.nodes.evaluate.spec import BENCHMARK_READER, BenchmarkNeeds
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.components import is_built_in, module_of
from pinfold.spec.declarations import Declarations, InstalledTool, policy_for
from pinfold.spec.errors import InputError
from pinfold.spec.inventory import InventoryJson
from pinfold.spec.model import Transformer
from pinfold.spec.paths import is_url, why_missing
from pinfold.store.cache import cache_folder, remembered_document
from pinfold.store.documents import Document
from pinfold.store.records import SettingsJson
from pinfold.store.supplies import SupplyOrder, supplied

_HARNESS = Path(__file__).parents[1]
_DECIDING_CODE = ("engines/**/*.py", "spec/*.py", "nodes/train/spec/*.py")
_ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def has_transformers() -> bool:
    return {"torch", "transformers", "peft"} <= installed_versions().keys()


def lacks_inputs(run: Run, *sections: str) -> bool:
    """Return whether a function in these sections has an input that is yet to be made."""
    prefixes = tuple(f"{section}." for section in sections)
    inputs = run.declared_inputs.items()
    return any(why_missing(path) for setting, path in inputs if setting.startswith(prefixes))


def of_config(config: Document, path: str) -> SettingsJson:
    """Return the settings of the `Transformer` that a `config.json` describes."""
    return dict(_ask(TRAITS["torch"].trial, {"question": "config", "config": config}, path))


def of_family(model: Transformer, lora: SettingsJson | None = None) -> InventoryJson:
    """Return the inventory of a model that transformers builds."""
    if not has_transformers():
        raise InputError(
            f"A {model.architecture} needs torch, transformers and PEFT. Add pinfold[torch] to the "
            "dependencies, and run `uv run pinfold lock`."
        )
    shape = model.replace(weights=None).to_dict()
    asked = {"question": "family", "model": shape, "lora": lora}
    return cast(
        InventoryJson, _ask(TRAITS["torch"].trial, asked, f"The model {model.architecture}")
    )


def of_model(run: Run) -> InventoryJson:
    """Return the inventory of a run's model, with its adapter."""
    if run.model.is_foreign:
        return of_family(run.model, run.adapter.resolved().to_dict() if run.adapter else None)
    component = run.get("torch.task") or run.get("jax.function")
    return cast(InventoryJson, _of_run(run, "model", component, "torch jax model train.seq_len"))


def of_optimizer(run: Run) -> float:
    """Return the bytes of an optimizer's state for each byte that it trains."""
    deciding = "optimizer.function optimizer.options optimizer.groups torch jax model"
    component = run.get("optimizer.function")
    return float(_of_run(run, "optimizer", component, f"{deciding} {run.adapter_setting}"))


def of_benchmark(task: str, tasks: str | None, subject: str) -> BenchmarkNeeds:
    """Return what a benchmark's task needs. `tasks` is the user's folder of tasks."""
    asked = {"task": task, "tasks": tasks}
    reader = _content_of(_HARNESS.glob("nodes/evaluate/work/*.py"))
    reply = remembered_document(
        [BENCHMARK_READER, task, tasks and Input(tasks).digest(), reader, installed_versions()],
        lambda: _in_another_process(BENCHMARK_READER, asked, subject),
    )
    return BenchmarkNeeds(*reply["answer"])


def check_schedule(run: Run) -> None:
    def ask() -> Document:
        local = with_local_inputs(run)
        asked = {"schedule": local.schedule.to_dict(), "steps": run.train.total_steps}
        return _in_another_process(
            "pinfold.engines.trial:try_schedule", asked, "The schedule", local
        )

    _remembered(["schedule", run.schedule.to_dict(), run.train.total_steps], run, ask)


def check_functions(run: Run, trial: str, deciding: object, subject: str) -> None:
    """Call a trial with a run under its guard, unless it has passed with the same `deciding`."""

    def ask() -> Document:
        local = with_local_inputs(run)
        return _in_another_process(trial, {"run": local.to_dict()}, subject, local)

    _remembered([trial, deciding], run, ask)


def _of_run(run: Run, question: str, component: str, deciding: str) -> Any:
    def ask() -> Document:
        local = with_local_inputs(run)
        asked = {"question": question, "run": local.to_dict()}
        return _in_another_process(run.traits.trial, asked, f"The {question} {component}", local)

    # Inputs count by their content, wherever they lie.
    sections = (run.get(path) for path in deciding.split())
    plain = [
        part.replace(inputs=None) if isinstance(part, Declarations) else part for part in sections
    ]
    return _remembered([run.traits.trial, question, list(map(repr, plain))], run, ask)


def _ask(trial: str, asked: Mapping[str, object], subject: str) -> Any:
    return _remembered([trial, asked], None, lambda: _in_another_process(trial, asked, subject))


def _remembered(key: list[object], run: Run | None, ask: Callable[[], Document]) -> Any:
    """Return an earlier answer, unless the code or anything that it declares has changed."""
    declared: list[object] = []
    for prefix, section in run.declarations.items() if run else ():
        if prefix != "data.transform.":  # No trial calls it.
            paths = (section.inputs or {}).items()
            declared += [[name, why_missing(path) or Input(path).digest()] for name, path in paths]
            declared += [[name, os.environ.get(name)] for name in section.env or ()]
    code = [_harness_digest(), _content_of(_modules_of(run))]
    # The lock has the pins of the lab's packages, whose versions need not change with their code.
    code.append(_content_of(filter(None, [_lock_beside(run)])))
    if run and _working_copies():
        return ask()["answer"]
    return remembered_document([key, declared, code, installed_versions()], ask)["answer"]


@functools.cache
def _working_copies() -> list[str]:
    """Return the folders from which packages other than the harness are installed unpinned."""
    import importlib.metadata

    packages = (
        p for p in importlib.metadata.distributions() if not p.read_text("pinfold-pin.json")
    )
    folders = {package.name: source_folder_of(package) for package in packages}
    return [folder for name, folder in folders.items() if folder and name != "pinfold"]


@functools.cache
def _harness_digest() -> str:
    return _content_of(file for pattern in _DECIDING_CODE for file in _HARNESS.glob(pattern))


def _modules_of(run: Run | None) -> list[Path]:
    custom = [name for name in run.components if not is_built_in(name)] if run else []
    spec = importlib.util.find_spec(module_of(custom[0])) if custom else None
    files = Path(spec.origin).parent.glob("*.py") if spec and spec.origin else ()
    return [file for file in files if file.name != "launch.py"]


def _in_another_process(
    trial: str, asked: Mapping[str, object], subject: str, run: Run | None = None
) -> Document:
    """Call a trial in a new process, and return its reply, which holds the `answer`."""
    # One trial may ask for another, which guards itself.
    variables = {name: value for name, value in os.environ.items() if name != POLICY_VARIABLE}
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        command = [sys.executable, "-P", "-m", "pinfold.engines.trial", trial]
        done = subprocess.run(
            [*command, *([_guard_for(run, Path(scratch)).file] if run else [])],
            input=json.dumps(asked),
            env=variables | _ON_THE_CPU | {"PYTHONHASHSEED": "0"},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2] or "Its process was killed."
        raise InputError(f"{subject} cannot be used. {why}")
    return dict(json.loads(done.stdout))


def _guard_for(run: Run, scratch: Path) -> Policy:
    """Guard a trial as a worker is guarded, so that what is undeclared fails before the queue."""
    (code := scratch / "code").mkdir()
    for file in _modules_of(run):
        shutil.copy(file, code)
    local = (path for path in run.locations.values() if not is_url(path))
    policy = policy_for(
        run.declarations.values(),
        scratch / "guard",
        locked_tools(run),
        code=[f"{code}/"],
        readable=[*(each for path in local for each in readable_with(path)), *_working_copies()],
        library_caches=[str(cache_folder(kind)) for kind in ("hashes", "inductor", "xla")],
        shares_process=True,
    )
    guarding.prepare(policy)
    return policy


def locked_tools(run: Run) -> dict[str, InstalledTool]:
    """Return the locked tools that a run declares, installed on the launcher's machine."""
    tools = sorted({name for section in run.declarations.values() for name in section.tools or ()})
    if not (tools and (lock := _lock_beside(run))):
        return {}
    order = SupplyOrder(lock=lock.read_text("utf-8-sig"), experiment=str(lock.parent), tools=tools)
    return supplied(order)["tools"]


def _lock_beside(run: Run | None) -> Path | None:
    locks = (module.with_name("requirements.lock") for module in _modules_of(run)[:1])
    return next(filter(Path.exists, locks), None)


def _content_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()
