"""The base of every spec: a frozen, keyword-only dataclass that checks itself when built."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

from pinfold.spec.errors import InputError, brief, list_choices, warn_once
from pinfold.spec.field_types import FieldType, as_path


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Spec:
    section: ClassVar[str] = ""
    """This spec's name in messages, which is its path in a run, as `--set` takes it."""
    shorthand: ClassVar[str | None] = None
    """The field that bare text stands for, as in `data.train="corpus/"`."""
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Groups of fields in which replacing the first field clears the rest."""
    left_out: ClassVar[Mapping[str, str]] = {}
    """Settings that users know from elsewhere, each with the reason that it is not offered."""
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        # Generated methods are compiled at every start, so eq, hash and repr are written by hand.
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        assign = cls.__init__

        @functools.wraps(assign)
        def checked_init(self: Spec, /, *unnamed: object, **values: object) -> None:
            if unnamed:
                raise InputError(
                    f"{cls.__name__} takes named settings: {', '.join(cls.field_types())}."
                )
            cls._require_known(values)
            cls._require_complete(values)
            assign(self, **{name: cls._checked(name, value) for name, value in values.items()})
            self._check()

        cls.__init__ = checked_init  # type: ignore[method-assign,assignment]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec) or type(other) is not type(self):
            return NotImplemented
        return self._values() == other._values()

    def __hash__(self) -> int:
        return hash(tuple(self._values().values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._values().items())
        return f"{type(self).__qualname__}({fields})"

    def _check(self) -> None:
        """Raise InputError if the fields, each valid alone, do not fit together."""

    def as_plain[S: "Spec"](self, base: type[S]) -> S:
        """Convert an instance of a user's subclass to the harness's own class.

        A worker gets settings and no classes, so a subclass may only give other defaults.
        """
        subclasses = [cls for cls in type(self).__mro__ if cls not in base.__mro__]
        fields = {name for cls in subclasses for name in vars(cls).get("__annotations__", {})}
        written = {
            name for cls in subclasses for name in vars(cls) if not name.startswith(("__", "_abc"))
        }
        named = f"{type(self).__name__} is a subclass of pinfold.{base.__name__}"
        if lost := sorted((fields - base.field_types().keys()) | (written - fields)):
            raise InputError(
                f"{named}, and a worker would get a plain {base.__name__}, without "
                f"{', '.join(lost)}. Use {base.__name__} itself, with its settings: "
                f"{', '.join(base.field_types())}."
            )
        if not written:
            raise InputError(
                f"{named} that changes nothing: a worker would get a plain {base.__name__}. "
                f"Use {base.__name__} itself."
            )
        warn_once(f"{named}. It runs as a plain {base.__name__}, with its defaults.")
        return base(**self._values())

    def replace(self, /, **changes: object) -> Self:
        """Return a copy with some fields replaced. Use `override` for nested fields."""
        cleared = {n: None for first, *rest in self.alternatives if first in changes for n in rest}
        self._require_known(changes)
        # The other values were checked when this spec was made, and a sweep makes many copies.
        checked = {name: self._checked(name, value) for name, value in (cleared | changes).items()}
        copy = object.__new__(type(self))
        inspect.unwrap(type(self).__init__)(copy, **self._values() | checked)
        copy._check()
        return copy

    def override(self, changes: Mapping[str, object]) -> Self:
        """Return a copy with settings replaced by path, as in `{"optimizer.lr": 1e-3}`.

        All changes apply at once, so the states between them need not be valid.
        """
        return self._overridden(self, changes)

    def get(self, path: str) -> Any:
        """Return the setting at a path, or None if a section on the way is unset."""
        self.type_at(path)
        value: Any = self
        for name in path.split("."):
            value = value and (value if isinstance(value, dict) else vars(value)).get(name)
        return value

    def sections[S: "Spec"](self, section_class: type[S]) -> dict[str, S]:
        """Return the sections of one class, at any depth, by their paths."""
        by_path: dict[str, S] = {}
        for name, value in self._values().items():
            entries = {name: value}
            if self.field_types()[name].named:
                entries = {f"{name}.{key}": entry for key, entry in (value or {}).items()}
            for path, entry in entries.items():
                if isinstance(entry, section_class):
                    by_path[path] = entry
                if isinstance(entry, Spec):
                    inner = entry.sections(section_class)
                    by_path |= {f"{path}.{rest}": section for rest, section in inner.items()}
        return by_path

    def to_dict(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in self._values().items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        cls._require_known(values)
        built = dict(values)
        for name, value in values.items():
            base, named = cls.field_types()[name].base, cls.field_types()[name].named
            if issubclass(base, Spec) and isinstance(value, Mapping):
                section = cls.field_types()[name].class_with(() if named else value)
                read = typing.cast(type[Spec], section).from_dict
                built[name] = {k: read(v) for k, v in value.items()} if named else read(value)
        return cls(**built)

    @classmethod
    def from_text(cls, values: Mapping[str, Any]) -> Self:
        """Make a spec of values that may be text, as `--set` gives them.

        A value for a field of free text is kept as it is, spaces and all.
        """
        parsed = dict(values)
        for name, value in values.items():
            if isinstance(value, str) and (field := cls.field_types().get(name)):
                is_free_text = field.base is str and not (field.choices or field.many)
                if not is_free_text or value.lower() in ("none", "null"):
                    parsed[name] = field.parse(value)
        return cls(**parsed)

    @classmethod
    @functools.cache
    def field_types(cls) -> dict[str, FieldType]:
        hints = typing.get_type_hints(cls, include_extras=True)
        return {field.name: FieldType.of(hints[field.name]) for field in dataclasses.fields(cls)}

    @classmethod
    def read_all_field_types(cls) -> None:
        """Read the annotations of every subclass now, so that no forked process has to."""
        for subclass in cls.__subclasses__():
            subclass.field_types()
            subclass.read_all_field_types()

    @classmethod
    def paths(cls) -> Iterator[str]:
        """Yield the path of every setting that is not itself a section."""
        for name, kind in cls.field_types().items():
            if issubclass(kind.base, Spec):
                sections = typing.cast(tuple[type[Spec], ...], kind.classes)
                inner = dict.fromkeys(path for section in sections for path in section.paths())
                yield from (f"{name}{'.NAME' if kind.named else ''}.{path}" for path in inner)
            else:
                yield name

    @classmethod
    def type_at(cls, path: str) -> FieldType:
        owner: type = cls
        walked, kind = "", FieldType(cls)
        for name in path.split("."):
            if kind.named:
                kind, walked = FieldType(owner, optional=True, use=kind.use), f"{walked}{name}."
                continue
            if owner is dict:
                kind, owner, walked = FieldType(object), object, f"{walked}{name}."
                continue
            owner = kind.class_with([name]) if kind.others else owner
            if not issubclass(owner, Spec):
                raise InputError(f"{walked[:-1]} is one value: it has no setting {brief(name)}.")
            if name not in owner.field_types():
                owner._require_offered(name)
                elsewhere = [p for p in cls.paths() if p.endswith(f".{path.split('.')[-1]}")]
                hint = f" Elsewhere there is {' and '.join(elsewhere)}." if elsewhere else ""
                choices = list_choices(walked + name, (walked + n for n in owner.field_types()))
                raise InputError(f"There is no setting {brief(path)}. {choices}{hint}")
            kind = owner.field_types()[name]
            owner, walked = kind.base, f"{walked}{name}."
        return kind

    @classmethod
    def takes_path_at(cls, setting: str) -> bool:
        """Return whether text that is given for a setting is a path."""
        field = cls.type_at(setting)
        if issubclass(field.base, Spec) and field.base.shorthand:
            field = field.base.field_types()[field.base.shorthand]
        return field.use.is_path

    @classmethod
    def _overridden(cls, current: Self | None, changes: Mapping[str, object]) -> Self:
        direct: dict[str, object] = {}
        nested: dict[str, dict[str, object]] = {}
        for path, value in changes.items():
            base = cls.type_at(path).base
            name, _, rest = path.partition(".")
            if issubclass(base, Spec) and base.shorthand and isinstance(as_path(value), str):
                if cls.type_at(path).named:
                    raise InputError(
                        f"{cls._label(path)} holds several. Set it as {cls._label(path)}.NAME."
                    )
                rest = f"{rest}.{base.shorthand}".lstrip(".")
            if rest:
                nested.setdefault(name, {})[rest] = value
            else:
                direct[name] = value
        for name, inner in nested.items():
            start = (
                cls._checked(name, direct[name]) if name in direct else getattr(current, name, None)
            )
            if not issubclass(cls.field_types()[name].base, Spec):
                direct[name] = (start or {}) | inner
                continue
            is_other = type(start) in cls.field_types()[name].others
            section = typing.cast(Spec, type(start) if is_other else cls.field_types()[name].base)
            apply = (
                section._each_overridden if cls.field_types()[name].named else section._overridden
            )
            direct[name] = apply(start, inner)
        return cls(**direct) if current is None else current.replace(**direct)

    @classmethod
    def _each_overridden(cls, current: Any, changes: Mapping[str, object]) -> dict[str, Any]:
        entries: dict[str, Any] = dict(current or {}) | {
            p: v for p, v in changes.items() if "." not in p
        }
        for name in {path.partition(".")[0] for path in changes if "." in path}:
            start = f"{name}."
            inner = {p.removeprefix(start): v for p, v in changes.items() if p.startswith(start)}
            entries[name] = cls._overridden(entries.get(name), inner)
        return entries

    @classmethod
    def _checked(cls, name: str, value: object) -> Any:
        kind = cls.field_types()[name]

        def spelled_out(entry: object) -> object:
            if issubclass(kind.base, Spec) and (field := kind.base.shorthand):
                is_short = isinstance(as_path(entry), str | kind.base.field_types()[field].base)
                return kind.base(**{field: entry}) if is_short else entry
            return entry

        if not kind.named:
            value = spelled_out(value)
        elif isinstance(value, Mapping):
            value = {key: spelled_out(entry) for key, entry in value.items()}
        return kind.check(value, cls._label(name))

    @classmethod
    def _require_offered(cls, name: str) -> None:
        if why := cls.left_out.get(name):
            raise InputError(f"There is no setting {cls._label(name)!r}. {why}")

    @classmethod
    def _require_known(cls, values: Mapping[str, object]) -> None:
        for name in values.keys() & cls.left_out.keys():
            cls._require_offered(name)
        problems = [
            f"There is no setting {cls._label(name)!r}. {list_choices(name, cls.field_types())}"
            for name in values
            if name not in cls.field_types()
        ]
        if problems:
            raise InputError("\n".join(problems))

    @classmethod
    def _require_complete(cls, values: Mapping[str, object]) -> None:
        missing = [
            cls._label(field.name)
            for field in dataclasses.fields(cls)
            if field.name not in values and field.default is dataclasses.MISSING
        ]
        if missing:
            raise InputError(f"{cls.__name__} needs a value for {', '.join(missing)}.")

    @classmethod
    def _label(cls, name: str) -> str:
        return f"{cls.section}.{name}" if cls.section else name

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.field_types()}


def _plain(value: object) -> object:
    if value is None or type(value) in (int, float, str, bool):  # Nearly all, so tested first.
        return value
    if isinstance(value, Spec):
        return value.to_dict()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
