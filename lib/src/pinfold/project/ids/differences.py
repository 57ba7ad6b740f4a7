"""Finding what differs between two runs, or two sets of runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.nodes.registry import class_of_stored
from pinfold.spec.node import Node
from pinfold.spec.walking import settings_in_id
from pinfold.store.records import SettingsJson

Facts = Mapping[str, SettingsJson]
"""All that enters a run's id, by section and then by name. Committed results hold these too.

Under `scored`, they may have the measure of each metric that comes from an evaluation.
"""
_NOT_DATA = ("lock", "drift", "harness")


@dataclass(frozen=True)
class Difference:
    section: str
    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        return f"{self.name}: {shown(self.a)} -> {shown(self.b)}"


def facts(run: Mapping[str, Any]) -> dict[str, SettingsJson]:
    """Return all that enters the id of a run with a `spec` and `inputs`, by section."""
    inputs = run["inputs"]
    return {
        "settings": dict(flatten(settings_in_id(class_of_stored(run), run["spec"]))),
        "data": {name: value for name, value in inputs.items() if name not in _NOT_DATA},
        "packages": {"lock": inputs["lock"], "unlocked packages": inputs.get("drift")},
        "harness": {"harness tree": inputs["harness"]},
    }


def merged(runs: Sequence[Facts]) -> dict[str, SettingsJson]:
    """Merge several runs' facts. A setting that varies becomes the list of its values."""
    together: dict[str, SettingsJson] = {}
    for section in runs[0]:
        together[section] = {}
        for name in dict.fromkeys(name for run in runs for name in run[section]):
            values = list(dict.fromkeys(run[section].get(name) for run in runs))
            together[section][name] = values if len(values) > 1 else values[0]
    return together


def differences(a: Facts, b: Facts) -> list[Difference]:
    result = []
    for section in {**a, **b}:
        section_a, section_b = a.get(section, {}), b.get(section, {})
        pairs = ((name, section_a.get(name), section_b.get(name)) for name in section_a | section_b)
        result += [Difference(section, name, x, y) for name, x, y in pairs if _differ(name, x, y)]
    return result


def _differ(name: str, a: object, b: object) -> bool:
    """Return whether two values of a setting differ.

    A switch that one side's harness lacks counts as off. That does not hold under `options`, where
    an omitted value may default to on.
    """
    if "options" in name.split("."):
        return repr(a) != repr(b)
    return a != b and not all(value is None or value is False for value in (a, b))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, ",".join(map(str, value)) if isinstance(value, list) else value


def shown(value: Any) -> str:
    """Format a value as `--set` would take it, with hashes cut to twelve digits."""
    if isinstance(value, list):
        return ", ".join(map(shown, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value > 99_999:
        return f"{value:,}"
    is_hash = isinstance(value, str) and len(value) >= 40 and not value.strip("0123456789abcdef-")
    return value[:12] if is_hash else str(value)


def flat_settings(node: Node) -> SettingsJson:
    """Return the settings that are in a node's id, by path."""
    return dict(flatten(settings_in_id(type(node), node.to_dict())))
