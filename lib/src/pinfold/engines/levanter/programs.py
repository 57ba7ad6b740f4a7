"""Compiled programs that the runs of a sweep share, so that only the first one traces them.

JAX's own cache is found by the traced program, and for a small model tracing is most of a run. This
one is found by the settings and the code, which are known before that.
"""

import os
import pickle
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.experimental import serialize_executable

from pinfold.engines import processor
from pinfold.machine import installed_versions
from pinfold.spec.job import TUNING_VARIABLES
from pinfold.spec.run import Run
from pinfold.store.cache import cache_folder, remembered_bytes
from pinfold.store.documents import Document

NOT_COMPILED_IN = (
    *("name", "suffix", "rung", "derived", "data", "schedule", "checkpoints", "divergence"),
    *("optimizer.lr", "train.seed", "train.init", "train.steps", "train.epochs", "train.tokens"),
    *("train.eval_every", "train.evaluations", "train.eval_rows"),
)
"""The settings that reach a program only as its arguments, if at all. Any other makes a new one."""


class Programs:
    """A run's compiled programs. Until `share` is called, each is compiled as JAX would."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._identity: Document | None = None

    def share(self, code: str | None) -> None:
        """Use and fill the cache where that is safe. `code` identifies the harness.

        The experiment's own functions may do anything while they are traced, and on accelerators
        tracing is a small part of a run.
        """
        is_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
        is_allowed = jax.config.jax_enable_compilation_cache and not self._run.declarations
        if code and is_one_cpu and is_allowed:
            tuning = {k: text for k, text in os.environ.items() if k.startswith(TUNING_VARIABLES)}
            self._identity = {
                "settings": _compiled_settings(self._run),
                "code": [code, installed_versions(), os.environ.get("PYTHONPATH")],
                "machine": [processor.identity(), tuning],
            }

    def shared(
        self,
        name: str,
        function: Callable[..., Any],
        donates: bool = False,
        first_like: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """Return a compiled function that is traced only if no earlier run has traced it.

        It must return arrays in plain containers, or else a tuple whose first part has the
        structure of `first_like(*arguments)`. With `donates`, its first argument is used up.
        """
        loaded: dict[object, Any] = {}

        def call(*arguments: Any) -> Any:
            if self._identity is None:
                return function(*arguments)
            arrays, static = eqx.partition(arguments, eqx.is_array)
            structure = jax.tree.structure(arrays)
            first, rest = jax.tree.leaves(arrays[0]), jax.tree.leaves(arrays[1:])

            def on_leaves(first: list[Any], rest: list[Any]) -> Any:
                given = jax.tree.unflatten(structure, [*first, *rest])
                result = function(*eqx.combine(given, static))
                return (jax.tree.leaves(result[0]), *result[1:]) if first_like else result

            signature = (*map(jax.typeof, (*first, *rest)), *jax.tree.leaves(static))
            if signature not in loaded:
                paths = [jax.tree_util.keystr(at) for at, _ in jax.tree.leaves_with_path(arguments)]
                key = [self._identity, name, paths, list(map(repr, signature))]
                jitted = jax.jit(on_leaves, donate_argnums=0 if donates else ())
                loaded[signature] = _load_or_compile(key, lambda: jitted.lower(first, rest))
            result = loaded[signature](first, rest)
            if not first_like:
                return result
            return jax.tree.unflatten(
                jax.tree.structure(first_like(*arguments)), result[0]
            ), *result[1:]

        return call

    def carrying(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Share a function that uses up its first argument, and returns the next one first."""
        return self.shared(name, function, donates=True, first_like=lambda first, *_: first)


def _compiled_settings(run: Run) -> Document:
    settings = run.to_dict()
    for path in NOT_COMPILED_IN:
        section, _, name = path.rpartition(".")
        del (settings[section] if section else settings)[name]
    return settings


def _load_or_compile(key: object, lower: Callable[[], Any]) -> Any:
    compiled = []

    def compile_and_serialize() -> bytes:
        compiled.append(lower().compile())
        return pickle.dumps(serialize_executable.serialize(compiled[0]))

    stored = remembered_bytes(
        key, compile_and_serialize, cache_folder("xla") / processor.features()
    )
    if compiled:
        return compiled[0]
    return serialize_executable.deserialize_and_load(*pickle.loads(stored))
