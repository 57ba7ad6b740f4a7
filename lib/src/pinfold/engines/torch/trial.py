"""A run's model or optimizer, tried without its weights."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch

from pinfold.engines.torch.optimizer import Stepper, Trained
from pinfold.engines.torch.roles import parameters_of
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.inventory import InventoryJson
from pinfold.spec.lora import Lora
from pinfold.spec.model import Transformer
from pinfold.spec.node import is_reference
from pinfold.store.documents import Document
from pinfold.store.records import SettingsJson

_SIDE, _TENSORS = 128, 1024
"""The longest side and the most tensors of the cut-down model on which an optimizer is tried."""
_BY_MICROBATCH = re.compile(r"^(?!summary_|classifier_).*(drop|jitter|noise|aux_loss_coef)")
"""The settings that turn noise or an auxiliary loss on. A language model has no classifier."""
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def try_out(question: str, **given: Any) -> object:
    answers: dict[str, Callable[..., object]] = {
        "config": _config,
        "family": _family,
        "model": _task,
        "optimizer": _optimizer,
    }
    return answers[question](**given)


def _config(config: Document) -> SettingsJson:
    from pinfold.engines.torch.configs import shape_of

    return shape_of(config)


def _family(model: SettingsJson, lora: SettingsJson | None) -> InventoryJson:
    from pinfold.engines.torch import families
    from pinfold.engines.torch.tensor_parallel import can_split

    adapter = Lora.from_dict(lora) if lora else None
    built = families.empty_model(Transformer.from_dict(model), 0, adapter)
    config = built.config.get_text_config()
    experts = next(filter(None, (getattr(config, key, None) for key in _EXPERTS)), 1)
    is_rotary = getattr(config, "rope_parameters", None)
    return {
        "parameters": [
            (families.plain_name(n), parameter) for n, parameter in parameters_of(built).items()
        ],
        "active_share": min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts),
        "positions": None if is_rotary else getattr(config, "max_position_embeddings", None),
        "splits_tensors": can_split(built),
        "depends_on_placement": any(
            _BY_MICROBATCH.search(name) and type(value) in (int, float) and value > 0
            for name, value in config.to_dict().items()
        ),
    }


def _task(run: SettingsJson) -> InventoryJson:
    spec = Run.from_dict(run)
    inputs = spec.get("torch.inputs") or {}
    if any(map(is_reference, inputs.values())):
        raise InputError("It cannot be built before its inputs. Give it a method `parameters`.")
    # A task that reads weights needs real tensors to put them in.
    with torch.device("cpu" if inputs else "meta"):
        return {"parameters": list(parameters_of(spec.get("torch").load().build(spec)).items())}


def _optimizer(run: SettingsJson) -> float:
    """Return the bytes of optimizer state for each byte that is trained."""
    spec, trained = Run.from_dict(run), {}
    for name, param in itertools.islice(spec.trained.items(), _TENSORS):
        tensor = torch.nn.Parameter(torch.randn([min(side, _SIDE) for side in param.shape]))
        tensor.grad = torch.randn_like(tensor)
        trained[name] = Trained(tensor, param.role, decays=False)
    stepper = Stepper(spec, trained)
    stepper.step(spec.optimizer.lr)
    state = torch.utils._pytree.tree_leaves(
        [stepper.state_of(param.tensor) for param in trained.values()]
    )
    held = sum(value.nbytes for value in state if torch.is_tensor(value))
    return float(held / sum(param.tensor.nbytes for param in trained.values()))
