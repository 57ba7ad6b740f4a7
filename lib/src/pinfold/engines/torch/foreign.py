"""Exporting a family that only transformers knows, a few tensors at a time."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from pinfold.engines.torch import families
from pinfold.engines.torch.filling import streaming
from pinfold.engines.torch.first_weights import stored_or_drawn
from pinfold.engines.torch.stored import Conversion, StoredWeights
from pinfold.models.export.tensors import LazyWeights, Weights, shapes_of
from pinfold.models.pretrained import Pretrained
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.model import Transformer

_CONVERSIONS_KEPT = 2
"""Files have the experts' matrices in turn, so two fused tensors are in use at once."""


class ForeignFamily:
    def __init__(self, shape: Transformer, seq_len: int) -> None:
        self._shape, self._empty = shape, families.empty_model(shape, seq_len)
        self.transposed = families.transposed_in(self._empty)
        self.tables = list(families.tables_of(self._empty))

    def as_stored(self, weights: Weights) -> Weights:
        def reverted(tensors: Mapping[str, Any]) -> dict[str, Any]:
            return dict(revert_weight_conversion(self._empty, tensors))

        kept = shapes_of(weights).keys() - set(self._empty._keys_to_ignore_on_save or ())
        hollow = {name: torch.empty(shapes_of(weights)[name], device="meta") for name in kept}
        shapes = {key: tuple(tensor.shape) for key, tensor in reverted(hollow).items()}
        names_of = Conversion(self._empty, shapes).names_made_from()

        @functools.lru_cache(_CONVERSIONS_KEPT)
        def group(names: tuple[str, ...]) -> dict[str, Any]:
            return reverted({name: torch.from_numpy(np.asarray(weights[name])) for name in names})

        return LazyWeights(shapes, lambda key: group(names_of[key])[key].numpy())

    def config(self) -> dict[str, Any]:
        config = self._empty.config
        config.architectures = [type(self._empty).__name__]
        # Keep the original config's keys: the version that wrote them may read no others.
        return (self._shape.config or {}) | dict(json.loads(config.to_json_string()))

    def logits_from(self, folder: Path, tokens: Any, places: Any) -> Any:
        config = AutoConfig.from_pretrained(folder, local_files_only=True)
        model, base = (families.empty_model_of(config) for _ in range(2))
        try:
            stored = StoredWeights(base, Pretrained(str(folder)).tensors, str(folder))
        except InputError as error:
            raise PinfoldError(f"The export cannot be read back. {error}") from None
        streaming(model, functools.partial(stored_or_drawn, base, stored, 0), "cpu")
        with torch.no_grad():
            row = torch.tensor(tokens, dtype=torch.int64)[None]
            return model(row, use_cache=False).logits[0].numpy()[places]
