"""A Hugging Face model that a run starts from: its shape, its stop ids and its weight files."""

import contextlib
import functools
import json
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pinfold.data.sources import hub
from pinfold.data.sources.files import DataFile, find_all, reading
from pinfold.models import trials
from pinfold.models.tensors import ReadRange, Tensors, read_head_rows
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.model import RopeScaling, Transformer
from pinfold.spec.paths import check_path, has_revision, why_missing
from pinfold.store.damage import export_at, export_faults
from pinfold.store.documents import digest
from pinfold.store.location import Location

_INDEX = "model.safetensors.index.json"
_WEIGHTS, _ADAPTER = "model.safetensors", "adapter_config.json"
_DESCRIPTIONS = ("config.json", "generation_config.json", _INDEX)
_ASSUMED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
}
"""The values that the native families assume. transformers builds a model that has others."""
_REQUIRED = {"quantization_config": None, "is_causal": True, "transformers_weights": None}
_INCIDENTAL = ("_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"rms_norm_eps": 1e-6},
    "qwen3": {"rms_norm_eps": 1e-6, "head_dim": 128, "num_key_value_heads": 32},
    "olmo3": {"rms_norm_eps": 1e-5, "sliding_window": 4096},
    "qwen2": {"rms_norm_eps": 1e-6, "num_key_value_heads": 32},
    "mistral": {"rms_norm_eps": 1e-6, "num_key_value_heads": 8, "sliding_window": 4096},
}
"""The defaults that transformers uses for keys that a config lacks."""


class _ForeignError(InputError):
    """An error that names a feature which a model has and the native families lack."""


class Pretrained:
    def __init__(self, path: str) -> None:
        check_path(path, "A model's path")
        self.path = path

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if not (config := self._json("config.json")):
            raise InputError(
                f"There is no config.json in {self.path}. A model is a folder that "
                "`save_pretrained` wrote, or hf://OWNER/MODEL@COMMIT."
            )
        return config

    @functools.cached_property
    def model(self) -> Transformer:
        if key := next(iter(_differing(self.config, _REQUIRED)), None):
            raise InputError(
                f"{self.path} has {key} {self.config[key]}, which pinfold cannot train. It takes "
                "causal language models with unquantized weights in safetensors."
            )
        try:
            return self._native
        except _ForeignError as lacking:
            self._require_transformers(lacking)
        kept = self.config.keys() - {*_INCIDENTAL, "transformers_version"}
        shape = trials.of_config({key: self.config[key] for key in sorted(kept)}, self.path)
        return Transformer(**shape, weights=self.path)

    @functools.cached_property
    def _native(self) -> Transformer:
        if (kind := str(self.config.get("model_type"))) not in _DEFAULTS:
            raise self._unsupported("model_type", kind)
        config = _DEFAULTS[kind] | self.config
        if key := next(iter(_differing(config, _ASSUMED)), None):
            raise self._unsupported(key, config[key])
        with reading(f"{self.path}/config.json"):
            if kind == "olmo3" and not config.get("layer_types"):
                config["layer_types"] = [
                    "full_attention" if layer % 4 == 3 else "sliding_attention"
                    for layer in range(config["num_hidden_layers"])
                ]
            rope = self._rope()
            is_windowed = kind == "mistral" or "sliding_attention" in (
                config.get("layer_types") or ()
            )
            if is_windowed and kind not in ("olmo3", "mistral"):
                raise self._unsupported("layer_types", "with a window")
            model = Transformer(
                architecture=config["model_type"],
                weights=self.path,
                layers=config["num_hidden_layers"],
                width=config["hidden_size"],
                mlp_width=config["intermediate_size"],
                heads=config["num_attention_heads"],
                kv_heads=config.get("num_key_value_heads"),
                head_size=config.get("head_dim"),
                vocab_size=config["vocab_size"],
                tie_embeddings=config.get("tie_word_embeddings", False),
                norm_eps=config["rms_norm_eps"],
                rope_theta=rope.get("rope_theta", 10_000.0),
                rope_scaling=self._rope_scaling(rope),
                sliding_window=config["sliding_window"] if is_windowed else None,
            )
        if config.get("layer_types") not in (None, model.layer_types):
            raise self._unsupported("layer_types", "in another pattern")
        # Only a folder's tensors are inspected, since planning downloads no weights from the hub.
        is_at_hand = not has_revision(self.path) and (self._folder / self._shards[0]).exists()
        if model.tie_embeddings and is_at_hand and self.tensors.has_own_head:
            model = model.replace(tie_embeddings=False)
        return model.resolved()

    def check_tensors(self) -> None:
        """Refuse weights that do not match the config.

        transformers would drop the tensors that it does not expect, and make up those it lacks.
        """
        if not has_revision(self.path) and (self._folder / _ADAPTER).exists():
            raise InputError(
                f"{self.path} holds an adapter, which transformers would add to the model. Merge "
                f"it into the weights, or move {_ADAPTER} away."
            )
        tensors = self.tensors  # Raises if a file is cut short.
        try:
            tensors.check(self._native, self.path)
        except _ForeignError as lacking:  # A foreign model's tensors are checked on loading.
            self._require_transformers(lacking)

    @property
    def generation(self) -> dict[str, Any]:
        return self._json("generation_config.json")

    @property
    def stop_ids(self) -> list[int]:
        values = [source.get("eos_token_id") for source in (self.generation, self.config)]
        listed = (ids if isinstance(ids, list) else [ids] for ids in values)
        with reading(f"eos_token_id in {self.path}"):
            return [int(token) for ids in listed for token in ids if token is not None]

    def digest(self) -> str:
        """Return a hash of the model's files, or of its path if that names a hub revision."""
        if has_revision(self.path) or why_missing(self.path):
            return digest(self.path)
        self.config  # noqa: B018  (raises if this is no model)
        with reading(self.path):
            listing = find_all(self._folder)
        files = {name: self._folder / name for name in [*_DESCRIPTIONS, *self._shards]}
        for name in self._shards:
            if files[name].path not in listing:
                raise InputError(
                    f"{self.path} has no {name}. pinfold reads weights as safetensors. To train "
                    "from its config alone, set model.weights to none."
                )
        present = {
            n: DataFile(f, "", *listing[f.path]) for n, f in files.items() if f.path in listing
        }
        return digest({name: file.sha256() for name, file in present.items()})

    @contextlib.contextmanager
    def weight_files(self) -> Iterator[list[Path]]:
        with contextlib.ExitStack() as stack:
            with reading(f"the weights of {self.path}"):
                if has_revision(self.path):
                    files = [hub.download(self.path, name) for name in self._shards]
                else:
                    folder = stack.enter_context(self._folder.fetched())
                    files = [folder / name for name in self._shards]
            yield list(filter(None, files))

    def head_rows(self, ids: Sequence[int]) -> Any:
        """Return these rows of the output head in float32, or None if no tensor looks like it."""
        readers: list[ReadRange]
        if has_revision(self.path):
            readers = [functools.partial(hub.read_range, self.path, name) for name in self._shards]
        else:
            readers = [(self._folder / name).read_range for name in self._shards]
        with reading(f"the weights of {self.path}"):
            return read_head_rows(readers, ids)

    @functools.cached_property
    def _folder(self) -> Location:
        with reading(f"the model {self.path}"):
            on_hub = has_revision(self.path)
            return Location.parse(
                hub.small_files(self.path, _DESCRIPTIONS, "models") if on_hub else self.path
            )

    @property
    def _shards(self) -> list[str]:
        # transformers prefers the single file to an index, which an earlier save may have left.
        if (self._folder / _WEIGHTS).exists():
            return [_WEIGHTS]
        with reading(f"{self.path}/{_INDEX}"):
            names = self._json(_INDEX).get("weight_map", {}).values()
            return sorted(set(map(posixpath.basename, names))) or [_WEIGHTS]

    @functools.cached_property
    def tensors(self) -> Tensors:
        if has_revision(self.path):
            with self.weight_files() as files:
                return Tensors(list(map(Location.parse, files)))
        return Tensors([self._folder / name for name in self._shards])

    def _rope(self) -> dict[str, Any]:
        """Return the RoPE settings, merged from the spellings of transformers 4 and 5."""
        older = dict(self.config.get("rope_scaling") or {})
        newer = dict(self.config.get("rope_parameters") or {})
        if theta := self.config.get("rope_theta"):
            older.setdefault("rope_theta", theta)
        self._rope_scaling(newer)  # Report an unsupported scaling before any disagreement.
        for key in older:
            if newer.get(key, older[key]) != older[key]:
                raise InputError(
                    f"{self.path}/config.json gives {key} as {older[key]}, and in rope_parameters "
                    f"as {newer[key]}. transformers 4 and 5 may each take another. Make them agree."
                )
        if (share := (older | newer).get("partial_rotary_factor", 1.0)) != 1.0:
            raise self._unsupported("partial_rotary_factor", share)
        return older | newer

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        with reading(f"{self.path}/{name}"):
            return dict(json.loads(file.read())) if file.exists() else {}

    def _rope_scaling(self, rope: dict[str, Any]) -> RopeScaling | None:
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default" and not any(isinstance(value, dict) for value in rope.values()):
            return None
        if kind != "llama3":
            raise self._unsupported("rope_type", kind if kind != "default" else "by layer")
        return RopeScaling(
            factor=rope["factor"],
            low_frequency=rope["low_freq_factor"],
            high_frequency=rope["high_freq_factor"],
            original_length=rope["original_max_position_embeddings"],
        )

    def _require_transformers(self, lacking: _ForeignError) -> None:
        if not trials.has_transformers():
            raise InputError(
                f'{self.path} has {lacking}, which the engine levanter lacks. engine="torch" '
                "trains it, in an experiment that depends on pinfold[torch], such as "
                "`pinfold new DIR --engine torch` makes."
            ) from None

    def _unsupported(self, key: str, value: object) -> _ForeignError:
        return _ForeignError(f"{key} {value}")


def _differing(config: dict[str, Any], usual: dict[str, Any]) -> list[str]:
    return [key for key in usual if config.get(key, usual[key]) != usual[key]]


def pretrained_in(run: Run) -> dict[str, Pretrained]:
    """Return the pretrained models that a run reads, by their names among its inputs."""
    paths = {"weights": run.model.weights, "reference": run.objective_settings.reference_weights}
    paths["teacher"] = run.distill.teacher if run.distill else None
    return {name: Pretrained(path) for name, path in paths.items() if path}


def check_weights(run: Run) -> None:
    """Check the weights that need no download. A worker checks the others as it loads them."""
    for pretrained in pretrained_in(run).values():
        if has_revision(pretrained.path) or why_missing(pretrained.path):
            continue
        export = export_at(pretrained.path)
        if export and (fault := next(iter(export_faults(*export)), None)):
            raise InputError(f"{fault} Launch its run again, which makes the export anew.")
        pretrained.check_tensors()


def check_shapes(run: Run) -> None:
    wanted = run.model.resolved().replace(weights=None).to_dict()
    for name, pretrained in pretrained_in(run).items():
        if name == "teacher":  # It may have any shape.
            continue
        stored = pretrained.model.replace(weights=None).resolved().to_dict()
        stored["vocab_size"] = max(stored["vocab_size"], wanted["vocab_size"])  # It can grow.
        if run.model.is_foreign and pretrained.model.is_native:
            raise InputError(
                f"{pretrained.path} is a {stored['architecture']} that pinfold builds itself, so "
                "model.config does not apply to it. Unset that."
            )
        if run.model.is_foreign:
            # Settings such as dropout may differ. The worker checks the tensors against the rest.
            stored["config"] = wanted["config"]
        if unequal := [
            f"model.{key}={stored[key]}" for key in wanted if wanted[key] != stored[key]
        ]:
            raise InputError(
                f"{pretrained.path} is another shape than the run's model. It has "
                f"{', '.join(unequal)}. Set those, or use pinfold.pretrained(PATH) as the model."
            )
