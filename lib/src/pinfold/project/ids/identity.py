"""A node's id: the hash of all that decides its result, and of nothing else."""

from collections.abc import Iterator, Mapping
from typing import Any

from pinfold.spec.sources import NAMED_SOURCES, SET_KINDS, sources_in
from pinfold.store.documents import Document, digest

_PLACEMENT = ("name", "derived", "rung", "checkpoints", "execution")
_FUNCTIONS = ("optimizer", "schedule", "loss", "jax", "torch")
_CONTENT = ("path", "tokens", "pairs", "sha256", "all_files")
_LAYOUT = ("columns", "fields", "count_from")


def deciding_settings(spec: Mapping[str, Any]) -> Document:
    """A resolved spec without its labels, its placement, and the paths that stand for content."""
    if "function" in spec:
        own = _without(spec, "name", "derived", "resources", "source", "against", "model", "step")
        sets = {
            f"{kind}.{name}": _as_called(_without(one, "source", "examples"))
            for kind in ("tasks", "answers", "samples")
            for name, one in (spec.get(kind) or {}).items()
        }
        sources = {name: _as_read(one) for name, one in sources_in(spec).items()}
        return _as_called(_without(own, *SET_KINDS) | sets | sources)
    settings = {key: value for key, value in spec.items() if key not in _PLACEMENT}
    data = settings["data"] = _without(settings["data"], "tokenizer", "max_dropped")
    for split in ("train", "validation"):
        data[split] = data[split] and _as_read(data[split])
    for kind in filter(data.get, NAMED_SOURCES):
        data[kind] = {name: _as_read(source) for name, source in data[kind].items()}
    for section, name in (*((settings, name) for name in _FUNCTIONS), (data, "transform")):
        if section.get(name):
            section[name] = _as_called(section[name])
    settings["model"] = _without(settings["model"], "weights")
    if settings.get("dpo"):
        settings["dpo"] = _without(settings["dpo"], "reference")
    train = settings["train"] = dict(settings["train"])
    train["init"] = train["init"] and _without(train["init"], "run")
    return settings


def node_id(spec: Mapping[str, Any], inputs: Mapping[str, Any]) -> str:
    """`inputs` holds the hashes of all that it reads, and of the code that it can import."""
    return digest({"spec": deciding_settings(spec), "inputs": inputs})[:16]


def map_key(spec: Mapping[str, Any], inputs: Mapping[str, Any]) -> str:
    """The same for maps that differ only in their source's files, and so share their shards."""
    return node_id(spec, _without(inputs, "source", "names"))


def recipe_id(spec: Mapping[str, Any], inputs: Mapping[str, Any]) -> str:
    """The same for runs that differ only in their seeds."""
    return node_id(
        {**spec, **{part: _without(spec[part], "seed") for part in ("train", "data")}}, inputs
    )


def _as_read(source: Document) -> Document:
    """Return how a source is read. An earlier harness had no setting for its layout."""
    return _without(source, *_CONTENT, *(name for name in _LAYOUT if source.get(name) is None))


def _as_called(section: Document) -> Document:
    """Return a function's settings as its code can tell them apart.

    Its inputs, variables and programs count by content, among the node's inputs. A digest sorts
    keys, and code can see their order in an option that is a dict.
    """
    section = _without(section, "inputs", "env", "tools")
    if not section.get("network"):  # An earlier harness had no such setting.
        section.pop("network", None)

    def keys(value: object) -> Iterator[str]:
        if isinstance(value, dict):
            yield from value
        if isinstance(value, dict | list | tuple):
            for one in value.values() if isinstance(value, dict) else value:
                yield from keys(one)

    options = section.get("options") or {}
    order = [key for name in sorted(options) for key in keys(options[name])]
    return section | {"key_order": order} if order else section


def _without(values: Mapping[str, Any], *keys: str) -> Document:
    return {key: value for key, value in values.items() if key not in keys}
