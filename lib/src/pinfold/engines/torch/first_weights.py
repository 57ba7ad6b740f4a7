"""The weights that a model of transformers starts with, each made by itself.

A drawn tensor depends on the seed and the model, and not on which rank makes it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from pinfold.engines.torch import families
from pinfold.engines.torch.computed import own_parameters
from pinfold.engines.torch.configs import shape_of
from pinfold.engines.torch.deferred import built_lazily
from pinfold.engines.torch.filling import MakeTensor, stand_in_for_parameters
from pinfold.engines.torch.stored import StoredWeights
from pinfold.models.pretrained import Pretrained
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.lora import Lora
from pinfold.store.documents import digest

_MOST_DRAWN_IN_ORDER = 10**10
"""The most parameters that are drawn as transformers draws them, one after another.

Every rank must go through all of those draws, which for a larger model would take many minutes.
There each tensor has a seed of its own.
"""
_SMALL_ELEMENTS = 2**20
"""A module's tensors up to this size are made together, since one may be computed from another."""


def first_weights(run: Run, path: str | None) -> MakeTensor:
    """Return a function that makes the first value of each of a run's tensors, by name."""
    seed, base = run.train.seed, families.empty_model(run.model, run.train.seq_len)
    torch.manual_seed(seed)
    # No checkpoint holds an adapter's base, so at any size that must be drawn as it always was.
    if not path and (run.adapter or base.num_parameters() <= _MOST_DRAWN_IN_ORDER):
        return built_lazily(lambda: families.from_config(run.model, run.train.seq_len, run.adapter))
    of_base = functools.partial(
        stored_or_drawn, base, stored_weights(base, path) if path else {}, seed
    )
    if not (path and run.adapter):
        return of_base
    of_adapter = built_lazily(functools.partial(_adapted_stand_in, run, path))
    return lambda name: of_adapter(name) if ".lora_" in name else of_base(families.plain_name(name))


def _adapted_stand_in(run: Run, path: str) -> Any:
    """Return a pretrained model without its weights, and with an adapter.

    It goes through the steps of `from_pretrained` that draw, since they move the adapter's draws.
    """
    stored = shape_of(Pretrained(path).config)["vocab_size"]
    model = families.empty_model(run.model.replace(vocab_size=stored), run.train.seq_len)
    stand_in_for_parameters(model, "cpu")
    for tensor in model.parameters():
        tensor._is_hf_initialized = True
    model.initialize_weights()
    if run.model.vocab_size != stored:
        model.resize_token_embeddings(run.model.vocab_size, mean_resizing=False)
    families.adapt(model, cast(Lora, run.adapter))
    return model


def stored_weights(empty: Any, path: str) -> StoredWeights:
    pretrained = Pretrained(path)
    pretrained.check_tensors()
    return StoredWeights(empty, pretrained.tensors, path, shape_of(pretrained.config)["vocab_size"])


def stored_or_drawn(empty: Any, stored: Mapping[str, Any], seed: int, name: str) -> Any:
    """Return a stored tensor, or else initialize it. No file has the buffers of RoPE, for one."""
    return stored[name] if name in stored else _initialized(empty, seed, name)


def _initialized(empty: Any, seed: int, name: str) -> Any:
    """Run a family's own initialization with only one tensor in memory, and return that tensor.

    The owner's parents have their turn after it, as GPT-2's attention rescales its projection.
    """
    *path, key = name.split(".")
    lineage = [(empty, empty)]
    for part in path:
        parent, family = lineage[-1]
        child = getattr(parent, part)
        lineage.append((child, child if isinstance(child, PreTrainedModel) else family))
    owner = lineage[-1][0]
    with _in_memory(owner, key), _seeded(seed, name), torch.no_grad():
        for module, family in reversed(lineage):
            family._init_weights(module)
        tensor = getattr(owner, key).detach()
    if tensor.is_floating_point() and tensor.sum().isnan():
        raise InputError(
            f"transformers does not initialize {name} of a {empty.config.model_type}. Start from "
            "weights that have it, or choose another family."
        )
    return tensor


@contextlib.contextmanager
def _in_memory(module: Any, key: str) -> Iterator[None]:
    """Give real memory to one of a module's tensors and its small ones, with NaN in each float."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    empty = own_parameters(module) | buffers
    for name, tensor in empty.items():
        if name == key or tensor.numel() <= _SMALL_ELEMENTS:
            blank = math.nan if tensor.is_floating_point() else 0
            real = torch.full(tensor.shape, blank, dtype=tensor.dtype)
            setattr(module, name, real if name in buffers else torch.nn.Parameter(real, False))
    try:
        yield
    finally:
        for name, tensor in empty.items():
            setattr(module, name, tensor)


@contextlib.contextmanager
def _seeded(seed: int, name: str) -> Iterator[None]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(digest([seed, name])[:15], 16))
        yield
