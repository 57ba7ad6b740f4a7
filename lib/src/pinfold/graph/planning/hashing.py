"""Hashing what a node reads, for its id."""

import functools
import json
import os
from pathlib import Path
from typing import Literal

from pinfold.backends.profiles import declared_secrets
from pinfold.data.sources.files import content_digest, digest_without_reading
from pinfold.data.sources.inputs import Input, program_digest
from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.programs import environment_digest, locked_tool_digest
from pinfold.project.ids.imports import Imports
from pinfold.spec.components import module_of
from pinfold.spec.declarations import SECRET, UNSET, find_tool, key_of, split_key
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.node import Node
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.spec.signature import Call, checked_options, require_importable
from pinfold.spec.sources import Source
from pinfold.store.documents import digest
from pinfold.store.runs import RUN_ID

Effort = Literal["guess", "recall", "trust", "read"]
"""How far planning goes to learn the digest of a remote source that declares its size.

`guess` reads nothing, `recall` looks the digest up in the store, `trust` reads the source unless it
declares its digest too, and `read` always reads it.
"""


class InputHasher:
    """Hashes the inputs of a graph's nodes, each only once.

    A path that is missing, or that still names a node, gets a digest that makes an id provisional.
    """

    def __init__(self, context: LaunchContext, effort: Effort) -> None:
        self._context = context
        self._effort = effort
        self.source_digest = functools.cache(self._read_source_digest)
        self.input_digest = functools.cache(self._read_input_digest)
        self.once = functools.cache(lambda hash_path, path: hash_path(path))
        """A cache around `hash_path(path)`, so that each function hashes each path only once."""

    def anchored[N: Node](self, node: N) -> N:
        """Return the node with its relative paths resolved against the experiment's folder."""
        folder = self._context.project.folder
        paths = {setting: absolute(path, folder) for setting, path in node.locations.items()}
        return node.with_paths(paths)

    def checked_options(self, call: Call, must_import: bool = True) -> dict[str, object] | None:
        """Return a function's options in their canonical form, if its signature takes them."""
        modules = self._context.modules
        options = checked_options(call, modules.tree_of(call.function))
        if must_import:
            require_importable(call.owner, modules.imported_by(module_of(call.function)))
        return options or None

    def of_declarations(self, node: Node) -> dict[str, str]:
        """Return the id's entries for a node's declared inputs, programs and variables."""
        digests = {}
        for setting, path in node.declared_inputs.items():
            try:
                digests[key_of(setting)] = self.input_digest(path)
            except InputError as error:
                name = split_key(type(node), setting)[1]
                raise InputError(f"The input {name} of {node.label}: {error}") from None
        if node.second_environment is not None:
            digests["environment"] = environment_digest(self._context, node)
        return digests | _tools_and_variables(node, self._context)

    def of_code(self, imports: Imports) -> dict[str, str]:
        """Return the id's entries for a node's code, including any drift from the lock."""
        hidden = imports.hidden_packages
        drift = [line for line in self._context.drift if line.split()[0] not in hidden]
        return imports.inputs | ({"drift": digest(drift)} if drift else {})

    def _read_input_digest(self, path: str) -> str:
        if why_missing(path):
            return digest(path)
        if f"{self._context.store.location}/".startswith(f"{path.rstrip('/')}/"):
            raise InputError(
                f"{path} holds the store, so every launch would change it. Give the files "
                "themselves, or the node that makes them."
            )
        return Input(path).digest()

    def _read_source_digest(self, source: Source) -> str | None:
        if why_missing(source.path):
            return None
        if not source.is_large or self._effort == "read":
            return content_digest(source)
        if self._effort == "trust":
            return (not source.raw and source.sha256) or content_digest(source)
        is_named = source.sha256 or has_revision(source.path)
        asks_store = self._effort == "recall" and not is_named
        known = asks_store and self._context.store.source_digest(source.path)
        return known or digest_without_reading(source)


def _tools_and_variables(node: Node, context: LaunchContext) -> dict[str, str]:
    """Return each declared program's hash and each declared environment variable's value.

    A worker takes them from here too.
    """
    cluster = context.cluster
    secrets, entries = declared_secrets(cluster, node), {}
    values = {name: str(value) for name, value in (cluster.env or {}).items()} | dict(os.environ)
    for prefix, section in node.declarations.items():
        for name in section.env or ():
            value = json.dumps(values[name]) if name in values else UNSET
            entries[key_of(f"{prefix}env.{name}")] = SECRET if name in secrets else value
        for name in section.tools or ():
            try:
                locked = locked_tool_digest(context, name)
                entries[key_of(f"{prefix}tools.{name}")] = locked or program_digest(find_tool(name))
            except InputError as error:
                tools = context.lock.entries.get("tools", {})
                names = dict.fromkeys(n for p in tools for n in (p, *tools[p]["programs"]))
                is_unknown = names and not context.lock.tool_providing(name)
                choices = f" {list_choices(name, names)}" if is_unknown else ""
                raise InputError(f"{node.label}: {error}{choices}") from None
    return entries


def absolute(path: str, folder: Path) -> str:
    if is_url(path) or RUN_ID.fullmatch(path) or not path.strip():
        return path
    return os.path.normpath(folder / os.path.expanduser(path))
