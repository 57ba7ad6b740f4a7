"""A run's model or optimizer, tried without its weights."""

import itertools
import re
from typing import Any

import torch

from pinfold.engines.torch.optimizer import Stepper, Trained
from pinfold.engines.torch.roles import parameters_of
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.lora import Lora
from pinfold.spec.model import Transformer
from pinfold.spec.node import is_reference
from pinfold.store.documents import Document

_SIDE, _TENSORS = 128, 1024
"""An optimizer is tried on a model that is cut down to these."""
_BY_MICROBATCH = re.compile(r"^(?!summary_|classifier_).*(drop|jitter|noise|aux_loss_coef)")
"""The settings that turn noise or an auxiliary loss on. A language model has no classifier."""
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def try_out(question: str, **given: Any) -> Document:
    answer = {"config": _config, "family": _family, "model": _task, "optimizer": _optimizer}
    return dict(answer[question](**given))  # type: ignore[operator]


def _config(config: Document) -> Document:
    from pinfold.engines.torch.configs import shape_of

    return shape_of(config)


def _family(model: Document, lora: Document | None) -> Document:
    from pinfold.engines.torch import families

    with torch.device("meta"):
        built = families.from_config(Transformer.from_dict(model), 0)
        if lora:
            families.adapt(built, Lora.from_dict(lora))
    config = built.config.get_text_config()
    experts = next(filter(None, (getattr(config, key, None) for key in _EXPERTS)), 1)
    is_rotary = getattr(config, "rope_parameters", None)
    return {
        "parameters": [(families.plain_name(n), one) for n, one in parameters_of(built).items()],
        "active_share": min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts),
        "positions": None if is_rotary else getattr(config, "max_position_embeddings", None),
        "depends_on_placement": any(
            _BY_MICROBATCH.search(name) and type(value) in (int, float) and value > 0
            for name, value in config.to_dict().items()
        ),
    }


def _task(run: Document) -> Document:
    ours = Run.from_dict(run)
    inputs = ours.get("torch.inputs") or {}
    if any(map(is_reference, inputs.values())):
        raise InputError("It cannot be built before its inputs. Give it a method `parameters`.")
    # A task that reads weights needs real tensors to put them in.
    with torch.device("cpu" if inputs else "meta"):
        return {"parameters": list(parameters_of(ours.get("torch").load().build(ours)).items())}


def _optimizer(run: Document) -> Document:
    ours, trained = Run.from_dict(run), {}
    for name, one in itertools.islice(ours.trained.items(), _TENSORS):
        tensor = torch.nn.Parameter(torch.randn([min(side, _SIDE) for side in one.shape]))
        tensor.grad = torch.randn_like(tensor)
        trained[name] = Trained(tensor, one.role, decays=False)
    stepper = Stepper(ours, trained)
    stepper.step(ours.optimizer.lr)
    state = torch.utils._pytree.tree_leaves(
        [stepper.state_of(one.tensor) for one in trained.values()]
    )
    held = sum(one.nbytes for one in state if torch.is_tensor(one))
    return {"slots": held / sum(one.tensor.nbytes for one in trained.values())}
