"""Compiled programs that the runs of a sweep share, so that only the first one traces them.

JAX's own cache is keyed by the traced program, and for a small model tracing is most of a run. This
cache is keyed by the settings and the code, which are known before tracing.
"""

import contextlib
import functools
import math
import os
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
from jax.experimental import serialize_executable

from pinfold.engines import processor
from pinfold.machine import installed_versions
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.job import TUNING_VARIABLES
from pinfold.store.cache import cache_folder, remembered_bytes
from pinfold.store.documents import digest
from pinfold.store.records import SettingsJson

NOT_COMPILED_IN = (
    *("name", "suffix", "rung", "derived", "data", "schedule", "checkpoints", "divergence"),
    *("optimizer.lr", "train.seed", "train.init", "train.steps", "train.epochs", "train.tokens"),
    *("train.eval_every", "train.evaluations", "train.eval_rows"),
)
"""The settings that reach a program only through its arguments or the model's config, if at all."""


class Programs:
    """A run's compiled programs. Until `share` is called, each is compiled as JAX would."""

    def __init__(self, run: Run, model_config: object) -> None:
        self.settings = [_compiled_settings(run), _without_addresses(model_config)]
        """What decides the traced programs, beside the code and their arguments."""
        self._has_own_code = bool(run.declarations)
        self._code: list[object] | None = None

    def share(self, harness: str | None) -> None:
        """Use and fill the cache where that is safe. `harness` is the hash of its code.

        The experiment's own functions may do anything while they are traced, and on accelerators
        tracing is a small part of a run.
        """
        is_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
        is_allowed = jax.config.jax_enable_compilation_cache and not self._has_own_code
        if harness and is_one_cpu and is_allowed:
            self._code = [harness, os.environ.get("PYTHONPATH")]

    def shared(
        self,
        name: str,
        function: Callable[..., Any],
        donates: bool = False,
        first_like: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """Return a compiled function that is traced only if no earlier run has traced it.

        The function must return arrays in plain containers, because the structure of a model or a
        trainer's state cannot be stored. To return one of those, it puts that first in a tuple,
        and `first_like(*arguments)` gives a tree of the same structure. With `donates`, the first
        argument's memory is reused.
        """
        loaded: dict[object, Any] = {}

        def call(*arguments: Any) -> Any:
            if self._code is None:
                return function(*arguments)
            arrays, static = eqx.partition(arguments, eqx.is_array)
            structure = jax.tree.structure(arrays)
            first, rest = jax.tree.leaves(arrays[0]), jax.tree.leaves(arrays[1:])

            def shared_program(first: list[Any], rest: list[Any]) -> Any:
                traced = jax.tree.unflatten(structure, [*first, *rest])
                result = function(*eqx.combine(traced, static))
                return (jax.tree.leaves(result[0]), *result[1:]) if first_like else result

            signature = (structure, *map(_type_of, (*first, *rest)), *jax.tree.leaves(static))
            if signature not in loaded:
                key = [self._code, self.settings, name, _without_addresses(signature)]
                donated = 0 if donates else ()
                jitted = jax.jit(shared_program, donate_argnums=donated, keep_unused=True)
                loaded[signature] = _load_or_compile(key, lambda: jitted.lower(first, rest))
            result = loaded[signature](first, rest)
            if not first_like:
                return result
            like = jax.tree.structure(first_like(*arguments))
            return jax.tree.unflatten(like, result[0]), *result[1:]

        return call

    def carrying(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Share a function that consumes its first argument, and returns its replacement first."""
        return self.shared(name, function, donates=True, first_like=lambda first, *_: first)


def _compiled_settings(run: Run) -> SettingsJson:
    settings = run.to_dict()
    for path in NOT_COMPILED_IN:
        section, _, name = path.rpartition(".")
        del (settings[section] if section else settings)[name]
    return settings


def _type_of(array: Any) -> tuple[object, ...]:
    """Return an array's shape and type. JAX's own compares unequal after each load of a program."""
    return array.shape, array.dtype, getattr(array, "weak_type", False)


def _without_addresses(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _load_or_compile(key: object, lower: Callable[[], Any]) -> Any:
    """Load a program from the cache, or compile and store it.

    The key leads to a hash of the traced program, and that hash leads to the machine code. So runs
    with other settings or packages trace again, but compile only the programs that differ.
    """
    tuning = {k: text for k, text in os.environ.items() if k.startswith(TUNING_VARIABLES)}
    tuning.pop("JAX_COMPILATION_CACHE_DIR", None)
    folder = cache_folder("xla") / processor.features()
    packages = installed_versions()
    compiler = [packages["jax"], packages["jaxlib"], processor.identity(), tuning]
    lowered, compiled = functools.cache(lower), []

    def hash_traced() -> bytes:
        return digest(
            [lowered().as_text(), str(lowered().in_tree), str(lowered().out_tree)]
        ).encode()

    def compile_and_serialize() -> bytes:
        with _outside_jaxs_cache():
            compiled.append(lowered().compile())
        return pickle.dumps(serialize_executable.serialize(compiled[0]))

    traced = remembered_bytes([compiler, packages, key], hash_traced, folder).decode()
    stored = remembered_bytes([compiler, traced], compile_and_serialize, folder)
    if compiled:
        return compiled[0]
    return serialize_executable.deserialize_and_load(*pickle.loads(stored))


@contextlib.contextmanager
def _outside_jaxs_cache() -> Iterator[None]:
    """Keep a program out of JAX's cache: one loaded from there is serialized without its code."""
    setting = "jax_persistent_cache_min_compile_time_secs"
    usual = getattr(jax.config, setting)
    jax.config.update(setting, math.inf)
    try:
        yield
    finally:
        jax.config.update(setting, usual)
