"""The types that a setting can have, and how a value is checked against its type."""

import contextlib
import dataclasses
import enum
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pinfold.spec.errors import InputError, brief, list_choices

NODE_SCHEME = "node://"
_LARGEST_INTEGER = 2**63 - 1
_ENTRY_NAME = re.compile(r"([a-z0-9_]{1,40}/)?[a-z0-9_]{1,40}")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a table",
}


def _own_copy(value: Any) -> Any:
    """Copy nested dicts and lists, so that the caller's later changes cannot reach a spec."""
    if isinstance(value, dict):
        return {key: _own_copy(item) for key, item in value.items()}
    return list(map(_own_copy, value)) if isinstance(value, list) else value


def as_path(value: Any) -> Any:
    """Convert a `Path` or a node to the text of a path setting. Return anything else unchanged."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.as_path() if hasattr(value, "as_path") else value


@dataclass(frozen=True)
class Range:
    """Bounds on a number, as `Annotated` metadata."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def holds(self, value: float) -> bool:
        return not (
            (self.at_least is not None and value < self.at_least)
            or (self.above is not None and value <= self.above)
            or (self.at_most is not None and value > self.at_most)
            or (self.below is not None and value >= self.below)
        )

    def __str__(self) -> str:
        bounds = {name: bound for name, bound in vars(self).items() if bound is not None}
        return " and ".join(f"{name.replace('_', ' ')} {bound:,}" for name, bound in bounds.items())


Count = Annotated[int, Range(at_least=1)]
Index = Annotated[int, Range(at_least=0)]
Seed = Annotated[int, Range(at_least=0, below=2**32)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]


class Use(enum.Enum):
    """What a setting means for a node's id and inputs. A field declares it with `Annotated`."""

    IN_ID = enum.auto()
    """The default: the setting's value is part of the id."""
    IN_ID_IF_SET = enum.auto()
    """The value is in the id unless None or False, so a harness without the setting agrees."""
    NOT_IN_ID = enum.auto()
    """A label, a placement, a check, or something that enters the id among the node's inputs."""
    PATH = enum.auto()
    """A file, a folder, a URL or a node. Its content is in the id, and its location is not."""
    MODEL = enum.auto()
    """The path of a model. An evaluation that is given here stands for the model that it scores."""
    RUN = enum.auto()
    """A run's whole folder, or its id. In other respects it is like `MODEL`."""

    @property
    def is_path(self) -> bool:
        return self in (Use.PATH, Use.MODEL, Use.RUN)


@dataclass(frozen=True)
class FieldType:
    """An annotation, taken apart: `[tuple or dict of] base [within bounds] [or None]`."""

    base: type
    choices: tuple[str, ...] = ()
    bounds: Range = Range()
    optional: bool = False
    many: bool = False
    named: bool = False
    """Whether the field is a dict, with entries under names that the user gives."""
    others: tuple[type, ...] = ()
    """The section classes that may stand in place of `base`."""
    use: Use = Use.IN_ID

    @classmethod
    def of(cls, annotation: Any) -> "FieldType":
        *inner, use = typing.get_args(annotation) or [None]
        if isinstance(use, Use):
            bare = Annotated[tuple(inner)] if len(inner) > 1 else inner[0]
            return dataclasses.replace(cls.of(bare), use=use)
        optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        if optional and all(
            hasattr(member, "field_types") for member in typing.get_args(annotation)
        ):
            first, *others = typing.get_args(annotation)
            return cls(first, others=tuple(others))
        if optional:
            (annotation,) = set(typing.get_args(annotation)) - {types.NoneType}
        if typing.get_origin(annotation) is dict:
            return cls(typing.get_args(annotation)[1], optional=optional, named=True)
        many = typing.get_origin(annotation) is tuple
        if many:
            annotation = typing.get_args(annotation)[0]
        bounds = Range()
        if typing.get_origin(annotation) is Annotated:
            annotation, bounds = typing.get_args(annotation)
        if typing.get_origin(annotation) is Literal:
            return cls(str, typing.get_args(annotation), bounds, optional, many)
        return cls(annotation, (), bounds, optional, many)

    @property
    def classes(self) -> tuple[type, ...]:
        return (self.base, *self.others)

    def class_with(self, names: Iterable[str]) -> type:
        """Return the first section class that has all these settings, or else `base`."""
        wanted = set(names)
        having = (cls for cls in self.others if wanted <= cls.field_types().keys())  # type: ignore[attr-defined]
        if self.others and not wanted <= self.base.field_types().keys():  # type: ignore[attr-defined]
            return next(having, self.base)
        return self.base

    def check(self, value: object, label: str) -> Any:
        """Check a value and return its canonical form, so that `1` and `1.0` give one run id."""
        if value is None and self.optional:
            return None
        if self.named:
            return self._check_named(value, label)
        if not self.many:
            return self._check_one(value, label)
        if not isinstance(value, list | tuple):
            raise InputError(f"{label} must be a list, not {brief(value)}.")
        return tuple(self._check_one(item, label) for item in value)

    def parse(self, text: str) -> Any:
        """Parse command-line text as this type. Text that does not fit is left for `check`."""
        text = text.strip()
        if self.optional and text.lower() in ("none", "null"):
            return None
        if self.many:
            return [self._parse_one(part.strip()) for part in text.split(",") if part.strip()]
        return self._parse_one(text)

    def _parse_one(self, text: str) -> Any:
        if self.base is bool:
            return _WORDS.get(text.lower(), text)
        if self.choices:
            return text.lower() if text.lower() in self.choices else text
        if self.base in (int, float):
            with contextlib.suppress(ValueError):
                return int(text)
            with contextlib.suppress(ValueError):
                number = float(text)
                return int(number) if self.base is int and number.is_integer() else number
        return text

    def _check_named(self, value: object, label: str) -> dict[str, Any] | None:
        if not isinstance(value, Mapping):
            raise InputError(f"{label} must be a dict by name, or set as {label}.NAME.")
        for name in value:
            if not _ENTRY_NAME.fullmatch(str(name)):
                raise InputError(
                    f"{label} cannot hold the name {brief(name)}. Use up to 40 lower-case letters, "
                    "digits and _, with at most one / after a group's name."
                )
        kept = sorted(name for name in value if value[name] is not None)
        return {name: self._check_one(value[name], f"{label}.{name}") for name in kept} or None

    def _check_one(self, value: object, label: str) -> Any:
        if self.choices:
            if isinstance(value, str) and value.lower() in self.choices:
                return value if value in self.choices else value.lower()
            if value not in self.choices:
                choices = list_choices(str(value), self.choices)
                raise InputError(f"{label} cannot be {brief(value)}. {choices}")
            return value
        if self.base is str:
            value = as_path(value)
        if isinstance(value, str) and "\0" in value:
            raise InputError(f"{label} holds a NUL character. Remove it.")
        if self.base in (int, float):
            wanted = numbers.Integral if self.base is int else numbers.Real
            if isinstance(value, wanted) and not isinstance(value, bool):
                return self._check_number(value, label)
        elif isinstance(value, self.classes):
            is_subclass = type(value) not in self.classes and self.base is not object
            if is_subclass and hasattr(value, "as_plain"):
                return value.as_plain(next(cls for cls in self.classes if isinstance(value, cls)))
            return _own_copy(value)
        name = _NAMES.get(self.base, f"a {self.base.__name__}(...)")
        raise InputError(
            f"{label} must be {name}{' or none' if self.optional else ''}, not {brief(value)}."
        )

    def _check_number(self, value: Any, label: str) -> Any:
        if isinstance(value, numbers.Integral) and abs(int(value)) > _LARGEST_INTEGER:
            raise InputError(f"{label} is too large: the limit is {_LARGEST_INTEGER:,}.")
        if not math.isfinite(value):
            raise InputError(f"{label} must be a finite number, not {value}.")
        if not self.bounds.holds(value):
            raise InputError(f"{label} must be {self.bounds}, not {value}.")
        return self.base(value)
