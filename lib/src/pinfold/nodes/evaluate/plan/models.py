"""Finding the model that a node scores or samples, and naming it by its content."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pinfold.engines.registry import ENGINES, OWN_MODEL_RUNTIME, RUNTIMES, runtime_named
from pinfold.graph.context import LaunchContext
from pinfold.inference.model import MAX_DEFAULT_SEQ_LEN, Model, checkpoint_at
from pinfold.nodes.evaluate.spec import CHECKPOINT_EXPORTER, ModelNode, check_llama_cpp_takes
from pinfold.nodes.train.spec.data import Data
from pinfold.nodes.train.spec.execution import Execution
from pinfold.nodes.train.spec.optimizer import AdamW
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node, split_reference
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.spec.sources import Source
from pinfold.store.damage import export_faults
from pinfold.store.documents import digest
from pinfold.store.location import Location
from pinfold.store.outputs import relocated
from pinfold.store.records import KindHeader, Record, Scored
from pinfold.store.runs import RUN_ID, NodeFolder, export_name, is_artifact
from pinfold.store.scores import model_key

_IN_A_RUN = re.compile(r"(.+)/(?:hf|hf-step-(\d+)|checkpoints/step-(\d+))")
_OF_THE_TOKENIZER = ("tokenizer", "chat_template", "special_tokens")
_LOCKED = {"levanter": "marin-levanter", "torch": "torch"}


@dataclass(frozen=True)
class Located:
    path: str
    digest: str
    runtime: str
    scored: Scored
    components: tuple[str, ...] = ()
    """The components that are needed to read the model, if it is a checkpoint."""
    header: KindHeader = field(default_factory=KindHeader)


def locate(context: LaunchContext, node: ModelNode) -> Located:
    """Find a node's model, and check that the lock has all that runs it."""
    path, step = node.model, node.step
    if any(sampling.is_constrained for sampling in node.samplings):
        _require_extra(context, "constraints", "llguidance", f"The constraint of {node.name}")
    if node.uses_server("llama.cpp"):
        _require_extra(context, "llama-cpp", "gguf", f"The engine of {node.name}")
    if why_missing(path):
        unknown = Scored(name=node.name, weights_sha256=None, started_from=[])
        has_levanter = _LOCKED["levanter"] in _packages(context)
        return Located(path, digest(path), _runtime(context, node, has_levanter), unknown)
    if stored_run := run_at(context, path):
        folder, record, step_in_path = stored_run
        return _of_run(context, node, folder, record, step_in_path if step is None else step)
    if step is not None:
        raise InputError(f"{node.name} has a step, and its model {path} is no run. Unset it.")
    scored = Scored(name=model_name(path), weights_sha256=None, started_from=[])
    return _of_folder(context, node, path, scored)


def model_name(path: str) -> str:
    last = (path.partition("@")[0] if has_revision(path) else path).rstrip("/").rpartition("/")[2]
    return re.sub(r"[^\w.+=-]+", "_", last).lstrip(".+=-")[:80] or "model"


def refuse_unfit_model(node: ModelNode, nodes: Mapping[str, Node]) -> None:
    """Refuse a model that a node cannot score or sample, before that model is trained."""
    name = split_reference(node.references.get("model", ""))[0]
    if isinstance(run := nodes.get(name), Run) and run.model.is_custom:
        if not run.jax or run.jax.declares_anything:
            raise custom_model_error(node, name)
        _require_levanter_for_own_model(node)
    elif isinstance(run, Run) and not run.model.weights:  # Given weights decide the shape later.
        _check_server_takes_run(node, run)


def _check_server_takes_run(node: ModelNode, run: Run) -> None:
    if node.uses_server("llama.cpp"):
        check_llama_cpp_takes(
            run.model, node.seq_len or min(run.train.seq_len, MAX_DEFAULT_SEQ_LEN)
        )


def custom_model_error(node: ModelNode, run: str) -> InputError:
    return InputError(
        f"{node.name}: {run} is a custom model, whose checkpoints do not describe it. They do "
        "for a `jax` function that declares no inputs, env, tools or network. Train such a model, "
        "or read this one's checkpoint in an Artifact of your own."
    )


def run_at(context: LaunchContext, path: str) -> tuple[NodeFolder, Record, int | None] | None:
    """Return the folder and record of the run at a path, and any step that the path names."""
    if has_revision(path):
        return None
    inner = _IN_A_RUN.fullmatch(path.rstrip("/"))
    folder = context.store.find(inner[1] if inner else path)
    if (record := folder.read_record()) and not is_artifact(record):
        step = inner and (inner[2] or inner[3])
        return folder, record, int(step) if step else None
    if RUN_ID.fullmatch(path):
        raise InputError(f"There is no run {path} in {context.store.location}. Give its path.")
    return None


def _of_run(
    context: LaunchContext,
    node: ModelNode,
    folder: NodeFolder,
    record: Record,
    step: int | None,
) -> Located:
    name, last = record["name"], record["steps"]
    kept, exports = folder.checkpoints.steps(), record["exports"]
    steps = ", ".join(map(str, sorted({*kept, *(entry["step"] for entry in exports.values())})))
    if step is None and record["state"] != "done":
        raise InputError(
            f"{node.name}: {name} has not finished. Train it, or give one of its steps: "
            f"{steps or 'it has none yet'}."
        )
    step = last if step is None else step
    export = export_name(step, last)
    is_exported = export in exports and not export_faults(folder, record, export)
    # Before the last step, prefer the checkpoint, so that exporting it later changes no id.
    reads_checkpoint = step in kept and not (is_exported and step == last)
    if not (is_exported or reads_checkpoint):
        raise InputError(f"{node.name}: {name} has no model of step {step}. Choose from: {steps}.")
    lineage = record.get("lineage")
    origins = [record["inputs"].get("weights"), lineage and lineage.get("weights_sha256")]
    weights = (
        folder.checkpoints.weights_sha256(step)
        if reads_checkpoint
        else exports[export]["weights_sha256"]
    )
    scored = Scored(
        name=name if step == last else f"{name}-step{step}",
        weights_sha256=weights,
        key=model_key(record, weights),
        started_from=[str(origin) for origin in origins if origin],
    )
    if not reads_checkpoint:
        return _of_folder(context, node, str(folder.location / export), scored)
    if record["spec"]["model"].get("architecture") == "custom":
        return _of_own_model(node, str(folder.checkpoints.at(step)), scored)
    run = _only_its_model(Run.from_dict(record["spec"]), folder)
    _require_locked(context, run.engine_name, f"{node.name}: a checkpoint of {name}")
    _check_server_takes_run(node, run)
    engine = ENGINES[run.engine_name]
    deciding: list[object] = [run.model.replace(weights=None).to_dict()]
    deciding += [run.adapter and run.adapter.to_dict()]
    deciding += [record["inputs"].get(key) for key in ("weights", "tokenizer")]
    deciding += map(run.get, ("data.chat_template", "data.special_tokens", "train.seq_len"))
    return Located(
        str(folder.checkpoints.at(step)),
        digest([scored["weights_sha256"], run.train.seed, deciding]),
        _runtime(context, node, run.engine_name == "levanter"),
        scored,
        (CHECKPOINT_EXPORTER, engine, run.objective_component, run.trainer),
        {"run": run.to_dict(), "engine": engine, "checkpoint_sha256": weights},
    )


def _of_own_model(node: ModelNode, checkpoint: str, scored: Scored) -> Located:
    if not (own := (model := Model(checkpoint)).own):
        raise custom_model_error(node, scored["name"])
    _require_levanter_for_own_model(node)
    return Located(checkpoint, model.digest(), OWN_MODEL_RUNTIME, scored, (own.jax.function,))


def _require_levanter_for_own_model(node: ModelNode) -> None:
    if node.engine not in (None, "levanter", OWN_MODEL_RUNTIME):
        raise InputError(
            f"{node.name}: a JAX model of your own cannot run on {node.engine}. Unset engine."
        )


def _only_its_model(run: Run, folder: NodeFolder) -> Run:
    """Return a run cut down so that its weights load without its optimizer, schedule or loss.

    Those three may be the experiment's own code.
    """
    if run.torch:
        raise InputError(
            f"The checkpoints of {run.label} need its task. Export one, with `launch.py export "
            "--step N`, and give that folder as the model."
        )
    is_torch = run.engine_name == "torch"
    weights = run.model.weights and relocated(run.model.weights, folder.store)
    return Run(
        name=run.name,
        model=run.model.replace(weights=weights),
        optimizer=AdamW(lr=1.0),
        data=Data(
            train=Source(path=run.data.train.path),
            **{name: run.data.get(name) for name in _OF_THE_TOKENIZER},
        ),
        train=run.train.replace(init=None, count_padding=False, evaluations=None, eval_every=None),
        lora=run.adapter,
        engine=run.engine,
        execution=Execution(compile=False) if is_torch else Execution(attention="jax_flash"),
    )


def _of_folder(context: LaunchContext, node: ModelNode, path: str, scored: Scored) -> Located:
    if checkpoint_at(path) or not (is_url(path) or Location.parse(path).exists()):
        raise InputError(
            f"{node.name}: there is no model at {path}. Give a run's folder or id, a folder that "
            "`save_pretrained` wrote, or hf://OWNER/MODEL@COMMIT."
        )
    model = Model(path)
    is_native = model.weights.model.is_native
    if not is_native and node.engine in ("levanter", RUNTIMES["levanter"]):
        raise InputError(f'{node.name}: Levanter lacks the family of {path}. Set engine="torch".')
    if node.uses_server("llama.cpp"):
        check_llama_cpp_takes(model.shape, Model(path, node.seq_len).seq_len)
    has_levanter = is_native and _LOCKED["levanter"] in _packages(context)
    scored["files_sha256"] = model.weights.digest()
    return Located(path, model.digest(), _runtime(context, node, has_levanter), scored)


def _runtime(context: LaunchContext, node: ModelNode, prefers_levanter: bool) -> str:
    engine: str = node.engine or ("levanter" if prefers_levanter else "torch")
    if engine in _LOCKED:
        _require_locked(context, engine, node.name)
    return runtime_named(engine)


def _require_extra(context: LaunchContext, extra: str, package: str, subject: str) -> None:
    if package not in _packages(context):
        raise InputError(
            f"{subject} needs {package}. Add pinfold[{extra}] to the dependencies, and run "
            "`uv run pinfold lock`."
        )


def _require_locked(context: LaunchContext, engine: str, subject: str) -> None:
    if not {_LOCKED[engine], "transformers"} <= _packages(context):
        raise InputError(
            f"{subject} needs the engine {engine}. Add pinfold[{engine}] to the dependencies, "
            "and run `uv run pinfold lock`."
        )


def _packages(context: LaunchContext) -> set[str]:
    """Return the locked packages' names, so that every machine chooses the same engine."""
    return {package.name for package in context.lock.packages if package.extra is None}
