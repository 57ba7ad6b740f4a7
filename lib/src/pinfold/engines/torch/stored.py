"""Reading a model of transformers from safetensors files, one tensor at a time.

`from_pretrained` reads them all at once. The renamings and conversions here are still its own.
"""

import collections
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils.loading_report import LoadStateDictInfo

from pinfold.engines.torch.families import tables_of
from pinfold.models.export.tensors import Shapes
from pinfold.models.tensors import Tensors
from pinfold.spec.errors import InputError, describe_error

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES_SHOWN = 3


class Conversion:
    """The way from the tensors in a family's files to those of its model.

    Most are only renamed. Some are fused or split, as when the files have a matrix for each expert.
    """

    def __init__(self, model: Any, stored: Shapes) -> None:
        self._model, wanted = model, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {key: each for each in converters for key in each.source_patterns}
        self._groups: dict[str, dict[str, str | None]] = collections.defaultdict(dict)
        """The stored tensors that are converted together, each with the pattern that it matched."""
        self.unused: set[str] = set()
        for key in sorted(stored, key=dot_natural_key):
            prefix = model.base_model_prefix
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                self._groups[name][key] = pattern
            else:
                self.unused.add(name)
        self.shapes: Shapes = {}
        """The shapes of the converted tensors, by the model's names."""
        self._group_of: dict[str, str] = {}
        for group in self._groups:
            empty = self._convert(group, lambda key: torch.empty(stored[key], device="meta"))
            self.shapes |= {name: tuple(tensor.shape) for name, tensor in empty.items()}
            self._group_of |= dict.fromkeys(empty, group)

    def converted(self, name: str, read: Callable[[str], Any]) -> Any:
        return self._convert(self._group_of[name], read)[name]

    def names_made_from(self) -> dict[str, tuple[str, ...]]:
        """Map each stored tensor's key to the names of the model's tensors made with it."""
        names = collections.defaultdict(list)
        for name, group in self._group_of.items():
            names[group].append(name)
        return {key: tuple(names[group]) for group, keys in self._groups.items() for key in keys}

    def _convert(self, group: str, read: Callable[[str], Any]) -> dict[str, Any]:
        first_key, first_pattern = next(iter(self._groups[group].items()))
        if first_pattern is None:
            return {group: read(first_key)}
        converter = copy.deepcopy(self._converters[first_pattern])
        for key, pattern in self._groups[group].items():
            converter.add_tensor(group, key, pattern, functools.partial(read, key))
        made = converter.convert(group, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class StoredWeights(Mapping[str, Any]):
    """A model's stored tensors, by its own names. Each is read when it is asked for.

    `model` gives the names and shapes, and may be on `meta`. If its vocabulary is larger than
    `stored_vocabulary`, its tables gain rows.
    """

    def __init__(
        self, model: Any, tensors: Tensors, path: str, stored_vocabulary: int | None = None
    ) -> None:
        self._tensors, self._path = tensors, path
        try:
            self._conversion = Conversion(model, tensors.shapes)
        except RuntimeError as error:
            raise self._refusal(describe_error(error)[:200]) from None
        wanted, stored = model.state_dict(keep_vars=True), self._conversion.shapes
        tied = collections.defaultdict(list)
        for name in stored.keys() & wanted.keys():
            tied[id(wanted[name])].append(name)
        self._sources = {name: sorted(tied[id(t)]) for name, t in wanted.items() if tied[id(t)]}
        """The stored tensors that give each of the model's. Tied weights may have several."""
        self._shapes = {name: tuple(wanted[name].shape) for name in self._sources}
        tables = {id(table) for table in tables_of(model).values()}
        mismatched = set()
        for name in stored.keys() & wanted.keys():
            shape = self._shapes[name]
            if id(wanted[name]) in tables and stored[name][0] == stored_vocabulary:
                shape = (min(shape[0], stored[name][0]), *shape[1:])
            if stored[name] != shape:
                mismatched.add((name, stored[name], shape))
        unused = self._conversion.unused | (stored.keys() - wanted.keys())
        self._check(model, wanted.keys() - self._sources.keys(), unused, mismatched)

    def __getitem__(self, name: str) -> Any:
        first, *others = self._sources[name]
        tensor = self._conversion.converted(first, self._read)
        for other in others:
            if not torch.equal(tensor, self._conversion.converted(other, self._read)):
                raise self._refusal(f"tie_word_embeddings is true, but {first} is not {other}")
        if tuple(tensor.shape) == (shape := self._shapes[name]):
            return tensor
        # A new token starts as the mean of the others, which hardly moves their probabilities.
        return torch.cat([tensor, tensor.mean(0).expand(shape[0] - len(tensor), *shape[1:])])

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def _read(self, key: str) -> Any:
        dtype, content = self._tensors.read(key)
        if dtype not in _DTYPES:
            raise self._refusal(f"{key} is quantized, as {dtype}")
        tensor = torch.frombuffer(content, dtype=_DTYPES[dtype]).view(self._tensors.shapes[key])
        return tensor.float() if tensor.is_floating_point() else tensor

    def _check(self, model: Any, missing: set[str], unused: set[str], mismatched: set[Any]) -> None:
        """Refuse what transformers would drop or make up, but for what the family expects."""
        report = LoadStateDictInfo(missing, unused, mismatched, [], {})
        model._adjust_missing_and_unexpected_keys(report)
        found = {
            "missing keys": report.missing_keys,
            "unexpected keys": report.unexpected_keys,
            "mismatched keys": report.mismatched_keys,
        }
        if problems := [
            f"{kind} {', '.join(sorted(map(str, items))[:_NAMES_SHOWN])}"
            for kind, items in found.items()
            if items
        ]:
            raise self._refusal("; ".join(problems))

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"{self._path} is not the model that the run describes: {why}. Correct the config, or "
            "save the model again with `save_pretrained`."
        )
