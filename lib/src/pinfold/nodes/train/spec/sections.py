"""Checking that a run's sections go together. A setting that would be ignored is refused."""

from collections.abc import Iterator
from typing import Any

from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.lora import PROJECTIONS
from pinfold.spec.model import FAMILIES
from pinfold.spec.sources import Source


def check_sections(run: Any) -> None:
    _check_model(run)
    _check_objective(run)
    _check_adapter(run)
    _check_unused(run)
    _check_kernels(run)
    _check_sources(run)
    if run.data.mixture and run.train.epochs:
        raise InputError("A mixture has no epochs. Give train.steps or train.tokens.")


def _check_model(run: Any) -> None:
    model = run.model
    if not run.torch and (run.data.train.raw or (model.is_custom and not run.jax)):
        raise InputError(
            "A custom model, or raw data, needs torch.task. A JAX model on text takes jax.function."
        )
    if run.jax and not model.is_custom:
        raise InputError("jax.function builds the model itself. Set model.architecture=custom.")
    if run.jax and not model.vocab_size:
        raise InputError("model.vocab_size must be given, and at least 1.")
    if model.is_foreign and (run.engine_name != "torch" or run.torch):
        is_built_in = model.architecture in FAMILIES
        has = f"this {model.architecture}'s config" if is_built_in else brief(model.architecture)
        if run.torch:
            raise InputError(f"A torch task cannot have {has}. Set model.architecture=custom.")
        raise InputError(
            f'The engine levanter lacks {has}. engine="torch" trains any family that transformers '
            f"has. For levanter: {list_choices(model.architecture, FAMILIES)}"
        )


def _check_objective(run: Any) -> None:
    if len(names := [section.section for section in run.objective_sections]) > 1:
        raise InputError(f"A run has one objective. Set either {' or '.join(names)} to none.")
    settings = run.objective_settings
    if settings.holdout and run.data.validation:
        raise InputError(
            f"Give only one of data.validation and {settings.section}.holdout; set one to none."
        )
    settings.check_run(run)
    if run.distill:
        run.distill.check_run(run)
    if run.procedure:
        _check_procedure(run)


def _check_procedure(run: Any) -> None:
    name = "rl" if run.rl else "distill"
    if run.torch or run.jax:
        raise InputError(
            f"{name} needs a built-in model or one of transformers, and not a model of your own. "
            f"Unset {name}, or {'torch' if run.torch else 'jax'}."
        )
    if run.adapter and run.adapter.dropout:
        raise InputError(f"{name} trains without dropout. Unset {run.adapter_setting}.dropout.")
    if run.train.precision == "float8":
        raise InputError(
            f"float8 is for next-token training, and not for {name}. Set train.precision=bfloat16."
        )


def _check_adapter(run: Any) -> None:
    if not (lora := run.adapter):
        return
    if run.lora and (section := run.objective_settings).lora:
        raise InputError(f"lora and {section.section}.lora are one setting. Set one to none.")
    if run.model.is_native and not run.model.is_unknown:
        for name in lora.resolved().targets:
            if name in PROJECTIONS:
                continue
            choices = list_choices(name, PROJECTIONS)
            raise InputError(f"{run.adapter_setting}.targets cannot be {brief(name)}. {choices}")


def _check_kernels(run: Any) -> None:
    kernel, is_torch = run.execution.loss_kernel, run.engine_name == "torch"
    if is_torch and kernel in ("xla", "batched_xla"):
        raise InputError(f"The loss kernel {kernel} is Levanter's. Choose from: fused, plain.")
    if run.needs_all_logits and kernel not in ("auto", "plain"):
        raise InputError("loss.function needs all the logits. Unset execution.loss_kernel.")
    if run.execution.recompute != "all" and not run.execution.gradient_checkpointing:
        raise InputError("execution.recompute needs execution.gradient_checkpointing=true.")
    if run.execution.deterministic and run.execution.attention == "fa4":
        raise InputError(
            "fa4 sums its gradients in no fixed order. Unset either execution.attention or "
            "execution.deterministic."
        )
    if run.train.precision == "float8" and is_torch and run.execution.mesh.tensor > 1:
        raise InputError(
            "On torch, float8 would scale each part of a split matrix by itself. Unset "
            "execution.mesh.tensor, or set train.precision=bfloat16."
        )
    if run.train.precision == "float8" and (run.torch or run.jax):
        raise InputError(
            "float8 is for next-token training of the harness's models, and not for a model of "
            "your own. Set train.precision=bfloat16."
        )


def _check_unused(run: Any) -> None:
    for why, paths in _unused(run):
        for path in paths.split():
            section, _, name = path.rpartition(".")
            if run.get(path) != getattr(type(run.get(section) if section else run), name, None):
                raise InputError(f"{path} {why}. Unset it.")


def _unused(run: Any) -> Iterator[tuple[str, str]]:
    """Yield reasons, each with the settings of the run that must keep their defaults."""
    yield from run.objective_settings.unused_settings(run)
    if run.distill:
        yield from run.distill.unused_settings(run)
    if run.procedure:
        why = f"does not apply to {'RL' if run.rl else 'distillation'}"
        yield why, "objective loss data.transform train.z_loss train.count_padding"
        yield why, "execution.loader_workers execution.capture_step"
        if run.engine_name != "torch":
            yield f"{why} on Levanter", "execution.reduce_once execution.loss_kernel"
    if run.engine_name == "torch":
        yield "does not apply to torch", "jax train.count_padding execution.attention"
    else:
        yield (
            "needs torch",
            "torch execution.compile execution.loader_workers execution.capture_step",
        )
    if run.torch:
        why = "does not apply to torch.task, which has its own model and loss"
        yield why, f"objective loss model.weights data.tasks train.z_loss {run.adapter_setting}"
        yield why, "execution.loss_kernel execution.mesh.tensor"
    if run.jax:
        why = "does not apply to jax.function, which builds its own model"
        yield why, f"model.weights execution.attention execution.mesh.tensor {run.adapter_setting}"
        yield why, "execution.recompute"
    if run.data.train.raw:
        for_text = (
            "texts chat_template packing long_documents max_unknown max_dropped allow_overlap"
        )
        names = (*for_text.split(), "special_tokens", "transform")
        yield "does not apply to raw data", " ".join(f"data.{name}" for name in names)
        yield "does not apply to raw data", f"model.vocab_size {run.objective_settings.section}"
    if run.model.is_custom:
        yield "needs a model that is exported", "checkpoints.export_every checkpoints.export_on"


def _check_sources(run: Any) -> None:
    """Raise InputError if a source has a setting that is meant for another kind of data."""
    data, layout = run.data, run.objective_settings.layout
    for split, source in data.sources.items():
        is_own = split == "validation" or is_trained_on(split)
        is_text = not (source.raw or split.startswith("tasks.") or (is_own and layout != "rows"))
        unused = ["column", "text_unit", "tokens", "max_tokens"] if not is_text else []
        unused += ["pairs"] if not (layout == "sequences" and is_own) else []
        unused += ["ignore"] if is_text or source.raw else []
        for name in unused:
            if source.get(name) != getattr(Source, name):
                raise InputError(f"data.{split}.{name} would be ignored for such data. Unset it.")
