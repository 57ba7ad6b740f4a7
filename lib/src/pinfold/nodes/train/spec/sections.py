"""Whether a run's sections go together. A setting that would be ignored is refused."""

from collections.abc import Iterator
from typing import Any

from pinfold.spec.components import OBJECTIVES
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.lora import PROJECTIONS
from pinfold.spec.model import FAMILIES
from pinfold.spec.sources import Data, Source, is_trained_on

_ADAPTERS = "lora sft.lora dpo.lora"
_OF_LEVANTERS_MODELS = "execution.attention execution.mesh.tensor"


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
        ours = model.architecture in FAMILIES
        has = f"this {model.architecture}'s config" if ours else brief(model.architecture)
        if run.torch:
            raise InputError(f"A torch task cannot have {has}. Set model.architecture=custom.")
        raise InputError(
            f'The engine levanter lacks {has}. engine="torch" trains any family that transformers '
            f"has. For levanter: {list_choices(model.architecture, FAMILIES)}"
        )


def _check_objective(run: Any) -> None:
    name = run.objective_name
    if name not in OBJECTIVES:
        raise InputError(f"objective cannot be {brief(name)}. {list_choices(name, OBJECTIVES)}")
    if run.sft and run.dpo:
        raise InputError("A run has one objective. Set either sft or dpo to none.")
    for own in ("sft", "dpo"):
        if (name == own) != bool(section := run.get(own)):
            raise InputError(
                f"The objective {own} and the section {own} go together. Unset objective."
            )
        if section and section.holdout and run.data.validation:
            raise InputError(
                f"Give only one of data.validation and {own}.holdout; set one to none."
            )
    if name not in ("lm", "sft", "dpo") and (run.engine_name == "torch" or run.loss):
        raise InputError(f"The objective {name} does not apply to torch, or with loss. Unset it.")


def _check_adapter(run: Any) -> None:
    if not (lora := run.adapter):
        return
    if len(given := list(filter(run.get, _ADAPTERS.split()))) > 1:
        raise InputError(f"{' and '.join(given)} are one setting. Set one to none.")
    if run.get("dpo.reference"):
        raise InputError(
            "With LoRA, the reference is the model that the run starts with. Set either "
            f"dpo.reference or {given[0]} to none."
        )
    if run.model.is_native and not run.model.is_unknown:
        for name in (name for name in lora.resolved().targets if name not in PROJECTIONS):
            choices = list_choices(name, PROJECTIONS)
            raise InputError(f"{given[0]}.targets cannot be {brief(name)}. {choices}")


def _check_kernels(run: Any) -> None:
    kernel, is_torch = run.execution.loss_kernel, run.engine_name == "torch"
    if is_torch and kernel in ("xla", "batched_xla"):
        raise InputError(f"The loss kernel {kernel} is Levanter's. Choose from: fused, plain.")
    if run.loss and not run.dpo and kernel not in ("auto", "plain"):
        raise InputError("loss.function needs all the logits. Unset execution.loss_kernel.")
    if run.execution.recompute != "all" and not run.execution.gradient_checkpointing:
        raise InputError("execution.recompute needs execution.gradient_checkpointing=true.")
    if run.execution.deterministic and run.execution.attention == "fa4":
        raise InputError(
            "fa4 sums its gradients in no fixed order. Unset either execution.attention or "
            "execution.deterministic."
        )
    if run.train.precision == "float8" and (run.dpo or run.torch or run.jax):
        raise InputError(
            "float8 is for next-token training of the harness's models, and not for DPO or a model "
            "of your own. Set train.precision=bfloat16."
        )


def _check_unused(run: Any) -> None:
    for why, paths in _unused(run):
        for path in paths.split():
            section, _, name = path.rpartition(".")
            if run.get(path) != getattr(type(run.get(section) if section else run), name, None):
                raise InputError(f"{path} {why}. Unset it.")


def _unused(run: Any) -> Iterator[tuple[str, str]]:
    """Why some settings must keep their defaults, and which."""
    if run.dpo:
        yield "does not apply to DPO", "data.mixture data.transform train.tokens train.z_loss"
        yield (
            "does not apply to DPO",
            "train.count_padding schedule.warmup_tokens schedule.restarts",
        )
    else:
        yield "needs DPO", "execution.live_reference"
    if run.dpo and run.engine_name != "torch":
        yield "does not apply to DPO on Levanter", "execution.reduce_once execution.loss_kernel"
    if run.sft:
        yield "does not apply to SFT", "train.count_padding"
    if run.engine_name == "torch":
        yield "does not apply to torch", f"jax train.count_padding {_OF_LEVANTERS_MODELS}"
    else:
        yield (
            "needs torch",
            "torch execution.compile execution.loader_workers execution.capture_step",
        )
    if run.torch:
        why = "does not apply to torch.task, which has its own model and loss"
        yield why, f"dpo objective loss model.weights data.tasks train.z_loss {_ADAPTERS}"
        yield why, "execution.loss_kernel"
    if run.jax:
        why = "does not apply to jax.function, which builds its own model"
        yield why, f"model.weights dpo.reference {_OF_LEVANTERS_MODELS} {_ADAPTERS}"
        yield why, "execution.recompute"
    if run.data.train.raw:
        for_text = (
            "texts chat_template packing long_documents max_unknown max_dropped allow_overlap"
        )
        names = (*for_text.split(), "special_tokens", "transform")
        yield "does not apply to raw data", " ".join(f"data.{name}" for name in names)
        yield "does not apply to raw data", "model.vocab_size sft"
    if run.model.is_custom:
        yield "needs a model that is exported", "checkpoints.export_every checkpoints.export_on"


def _check_sources(run: Any) -> None:
    """Text, chats, pairs and tasks each have settings that mean nothing to the others."""
    data = run.data
    for split, source in data.sources.items():
        is_own = split == "validation" or is_trained_on(split)
        is_text = not (
            source.raw or split.startswith("tasks.") or (is_own and (run.dpo or run.sft))
        )
        unused = ["column", "text_unit", "tokens", "max_tokens"] if not is_text else []
        unused += ["pairs"] if not (run.dpo and is_own) else []
        unused += ["ignore"] if is_text or source.raw else []
        for name in (name for name in unused if source.get(name) != getattr(Source, name)):
            raise InputError(f"data.{split}.{name} would be ignored for such data. Unset it.")
    changed = [] if data.texts else ["packing", "long_documents"]
    for name in (name for name in changed if data.get(name) != getattr(Data, name)):
        if run.dpo:
            raise InputError(f"data.{name} is for text, and not for pairs: see dpo.long_pairs.")
        if run.sft and name != "packing":
            raise InputError(
                f"data.{name} is for text, and not for chats: see sft.long_transcripts."
            )
    if run.sft and data.packing == "chunks":
        raise InputError("Chats are never cut or joined. Set data.packing to best_fit or in_order.")
