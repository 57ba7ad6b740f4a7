"""Reading a spec's JSON by what its fields declare.

The JSON may come from another version of the harness, so it is never parsed into today's classes.
A setting that they lack is taken for an ordinary one that is part of the id.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from pinfold.spec.base import Spec
from pinfold.spec.field_types import FieldType, Use

Json = dict[str, Any]
_UNKNOWN_SETTING = FieldType(object)


class Section(NamedTuple):
    """A spec, or a section at any depth within it."""

    prefix: str
    """The section's path with a dot at its end, as in `data.train.`. Empty for the spec itself."""
    spec_class: type[Spec]
    values: Json


class PathSetting(NamedTuple):
    """A setting that holds a path, which is `holder[key]` and can be replaced there."""

    holder: Any
    key: str | int
    use: Use
    section_class: type[Spec]

    @property
    def path(self) -> str:
        return cast(str, self.holder[self.key])


def closest_class[S: Spec](classes: Iterable[type[S]], values: Mapping[str, Any]) -> type[S]:
    """Return the class whose fields match these settings best. Of equal matches, the first wins."""

    def mismatch(spec_class: type[S]) -> tuple[int, int]:
        fields = spec_class.field_types().keys()
        return len(values.keys() - fields), len(fields - values.keys())

    return min(classes, key=mismatch)


def sections_in(spec_class: type[Spec], values: Json, prefix: str = "") -> Iterator[Section]:
    """Yield a spec and all of its sections that are set."""
    yield Section(prefix, spec_class, values)
    for name, field in spec_class.field_types().items():
        if issubclass(field.base, Spec) and isinstance(value := values.get(name), dict):
            for path, entry in _entries(name, value, field):
                yield from sections_in(_class_of(field, entry), entry, f"{prefix}{path}.")


def paths_in(spec_class: type[Spec], values: Json) -> dict[str, PathSetting]:
    """Return every path that a spec holds, by the name of its setting."""
    paths = {}
    for prefix, section_class, section in sections_in(spec_class, values):
        for name, field in section_class.field_types().items():
            if not (field.use.is_path and (value := section.get(name))):
                continue
            if field.named or field.many:
                for key in value if field.named else range(len(value)):
                    setting = PathSetting(value, key, field.use, section_class)
                    paths[f"{prefix}{name}.{key}"] = setting
            else:
                paths[prefix + name] = PathSetting(section, name, field.use, section_class)
    return paths


def settings_in_id(spec_class: type[Spec], values: Mapping[str, Any]) -> Json:
    """Return the settings whose values are part of a node's id."""
    kept: Json = {}
    fields = spec_class.field_types()
    for name, value in values.items():
        field = fields.get(name, _UNKNOWN_SETTING)
        is_set = value is not None and value is not False
        if not (field.use is Use.IN_ID or (field.use is Use.IN_ID_IF_SET and is_set)):
            continue
        if issubclass(field.base, Spec) and isinstance(value, dict):
            inner = {
                key: settings_in_id(_class_of(field, entry), entry)
                for key, entry in (value if field.named else {name: value}).items()
            }
            value = inner if field.named else inner[name]
        kept[name] = value
    # A digest sorts keys, but a function can see their order in an option that is a dict.
    options = kept.get("options") or {}
    key_order = [key for name in sorted(options) for key in _keys_within(options[name])]
    return kept | {"key_order": key_order} if key_order else kept


def _entries(name: str, value: Json, field: FieldType) -> list[tuple[str, Json]]:
    if field.named:
        return [(f"{name}.{key}", entry) for key, entry in value.items()]
    return [(name, value)]


def _class_of(field: FieldType, values: Json) -> type[Spec]:
    classes = cast(tuple[type[Spec], ...], field.classes)
    return closest_class(classes, values) if field.others else classes[0]


def _keys_within(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _keys_within(item)
