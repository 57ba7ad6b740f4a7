"""The launcher's options: the harness's own, and those that an experiment's function adds."""

import argparse
import contextlib
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pinfold.cli.command import Parser
from pinfold.cli.completion import answer_shell, offering
from pinfold.cli.verbs import VERB_OPTIONS, VERBS
from pinfold.nodes.train.spec.run import Run, parse_overrides
from pinfold.project.project import shipped_profiles
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.field_types import FieldType
from pinfold.spec.node import Scale

_SHORTCUTS = {
    "suffix": ("suffix", "TEXT", "give a probe its own id and folder"),
    "microbatch": ("execution.microbatch", "N", "rows that a device takes at once"),
    "attention": ("execution.attention", "KERNEL", "auto, fa4, jax_flash, vanilla, nvte or splash"),
    "compile": ("execution.compile", "on|off", "with torch: use torch.compile; default: on"),
    "trackers": ("execution.trackers", "NAMES", "also log to wandb, tensorboard, or both"),
}
_PLACEMENT = {
    "nodes": ("nodes", "N", "hosts for each run; on this machine, processes"),
    "accelerator": ("accelerator", "NAME", "of each node, such as H100:8, or a TPU such as v5p-8"),
    "priority": ("priority", "BAND", "on Iris: batch, interactive or production"),
    "region": ("iris.region", "NAME", "on Iris"),
    "max_runs": ("max_runs", "N", "how many jobs may be queued or running at once"),
    "map_workers": ("map_workers", "N", "processes, or an array's tasks, for maps and tokenizing"),
    "stagger": ("stagger", "SECONDS", "wait this long between two starts"),
}
_NEWER = (
    "reuse",
    "chain",
    "rows",
    "map_workers",
    *[*VERB_OPTIONS][[*VERB_OPTIONS].index("metric") :],
)
"""The harness's options whose names an experiment may have used first, and then keeps.

A verb's option of that name then has `--pinfold-` before its name.
"""
_PROGRAM = "uv run launch.py"


class Options:
    """Parsed arguments. An option that the verb would ignore is an error."""

    def __init__(self, function: Callable[..., object], arguments: Sequence[str]) -> None:
        experiment_options = _experiment_options(function)
        parser = _build_parser(function, experiment_options)
        answer_shell(parser)
        parsed, unknown = parser.parse_known_intermixed_args(arguments)
        if unknown:
            flags = [flag for action in parser._actions for flag in action.option_strings]
            raise InputError(
                f"There is no option {unknown[0]!r}. {list_choices(unknown[0], flags)}"
            )
        if parsed.verb not in (None, *VERBS):
            raise InputError(
                f"There is no verb {parsed.verb!r}. {list_choices(parsed.verb, VERBS)}"
            )
        if parsed.help:
            _build_parser(function, experiment_options, parsed.verb).print_help()
            parser.exit()
        self.verb: str = parsed.verb or "run"
        self.scale: str = _value(FieldType.of(Scale), parsed.scale, "scale")
        self.cluster: str = parsed.cluster
        self.store: str | None = parsed.store
        self.only: list[str] = parsed.only
        self.max_size: str | None = parsed.max_size
        self.json: bool = parsed.json
        shortcuts = [
            f"{path}={getattr(parsed, name)}"
            for name, (path, _, _) in _SHORTCUTS.items()
            if getattr(parsed, name) is not None
        ]
        self.overrides = parse_overrides([*parsed.set, *shortcuts])
        if parsed.suffix is not None:
            self.overrides["suffix"] = parsed.suffix  # As typed: `none` is a suffix too.
        self.placement = {
            path: _value(_placement_kind(path), getattr(parsed, name), name)
            for name, (path, _, _) in _without_newer(_PLACEMENT, experiment_options).items()
            if getattr(parsed, name) is not None
        }
        self.experiment = {
            name: _value(kind, getattr(parsed, name), name)
            for name, (kind, _) in experiment_options.items()
            if getattr(parsed, name) is not None
        }
        self._for_verb: dict[str, Any] = {}
        for name, (verbs, annotation, _, _) in VERB_OPTIONS.items():
            if (
                value := getattr(parsed, spelling := _spelled(name, experiment_options))
            ) is not None:
                if self.verb not in verbs.split():
                    wanted = " or ".join(f"`{verb}`" for verb in verbs.split())
                    raise InputError(
                        f"{_flag(spelling)} goes with {wanted}, not with `{self.verb}`."
                    )
                self._for_verb[name] = _value(FieldType.of(annotation), value, spelling)

    @property
    def of_verb(self) -> dict[str, Any]:
        """The verb's own options that were given, by name."""
        return dict(self._for_verb)

    def __getitem__(self, name: str) -> Any:
        """Return the value of one of the verb's options, or None if it was not given."""
        return self._for_verb.get(name)


def _build_parser(
    function: Callable[..., object],
    experiment_options: dict[str, tuple[FieldType, object]],
    verb: str | None = None,
) -> Parser:
    """Build the launcher's parser. With a `verb`, the help covers only that verb."""
    parser = Parser(
        prog=_PROGRAM,
        usage=f"%(prog)s {verb or '[VERB]'} [OPTIONS]",
        description=f"{inspect.getdoc(function) or ''}\n\n{_about(verb)}".strip(),
        epilog=None if verb else "settings for --set:\n  " + "\n  ".join(_settings_by_section()),
        add_help=False,
    )
    of_verb = parser.add_argument_group(f"options of {verb or 'one verb'}")
    for name, (verbs, annotation, metavar, text) in VERB_OPTIONS.items():
        action = "append" if FieldType.of(annotation).many else "store"
        keywords: dict[str, Any] = {"action": action, "metavar": metavar}
        if verb is None or verb in verbs.split():
            text = text if verb else f"{', '.join(verbs.split())}: {text}"
            keywords = keywords if metavar else {"action": "store_true"}
            offering(
                of_verb.add_argument(
                    _flag(_spelled(name, experiment_options)), default=None, help=text, **keywords
                ),
                FieldType.of(annotation).choices,
            )
    add = parser.add_argument_group("options of every verb").add_argument
    offering(add("verb", nargs="?", help="see above"), VERBS)
    add("-h", "--help", action="store_true", help="this text; after a verb, that verb's")
    scales = "smoke (seconds), laptop (minutes; the default) or full"
    offering(add("--scale", default="laptop", help=scales), FieldType.of(Scale).choices)
    cluster = add(
        "--cluster", default="local", metavar="NAME|FILE", help="a profile; default: local"
    )
    offering(cluster, lambda: shipped_profiles(Path.cwd()), files=True)
    add("--store", metavar="URL", help="any fsspec location; default: the profile's, else runs/")
    add("--only", action="append", default=[], metavar="GLOB", help="some nodes, by name or id")
    add("--max-size", metavar="SIZE", help="a ladder's rungs up to a label or a count, as in 1B")
    setting = add("--set", action="append", default=[], metavar="PATH=VALUE", help="any setting")
    offering(setting, lambda: [f"{path}=" for path in Run.paths()])
    add("--json", action="store_true", help="print one JSON object")
    for type_at, table in ((Run.type_at, _SHORTCUTS), (_placement_kind, _PLACEMENT)):
        for name, (path, metavar, text) in _without_newer(table, experiment_options).items():
            offering(add(_flag(name), metavar=metavar, help=text), type_at(path).choices)
    group = parser.add_argument_group("options of this experiment")
    for name, (kind, default) in experiment_options.items():
        keywords = {"metavar": "|".join(kind.choices) or None}
        if kind.base is bool:
            keywords = {"action": argparse.BooleanOptionalAction}
        try:
            text = f"default: {default}".replace("%", "%%")
            offering(group.add_argument(_flag(name), help=text, **keywords), kind.choices)
        except argparse.ArgumentError:
            raise InputError(f"The harness has {_flag(name)} already. Rename {name!r}.") from None
    return parser


def _spelled(name: str, taken: Collection[str]) -> str:
    return f"pinfold_{name}" if name in taken and name in _NEWER else name


def _without_newer[T](table: Mapping[str, T], taken: Collection[str]) -> dict[str, T]:
    return {name: entry for name, entry in table.items() if not (name in taken and name in _NEWER)}


def _placement_kind(path: str) -> FieldType:
    """Return the type of a placement option.

    An option in a back end's own section is text, and is checked once the profile has been read.
    """
    return FieldType.of(str | None) if "." in path else Cluster.type_at(path)


def _about(verb: str | None) -> str:
    if verb:
        examples = [f"{verb} {example}".removeprefix("run ") for example in VERBS[verb].examples]
        opening = f"{verb}: {VERBS[verb].summary}"
    else:
        examples = ["--scale smoke", "plan --scale full --cluster coreweave", "tune --help"]
        opening = "verbs:" + "".join(
            f"\n  {name:11}{entry.summary}" for name, entry in VERBS.items()
        )
    return f"{opening}\n\nexamples:" + "".join(f"\n  {_PROGRAM} {example}" for example in examples)


def _experiment_options(function: Callable[..., object]) -> dict[str, tuple[FieldType, object]]:
    """Return the type and default of each option, which is each parameter after the scale."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise InputError("The function given to launch() must take the scale as its argument.")
    options = {}
    for parameter in parameters[1:]:
        annotation = typing.get_type_hints(function, include_extras=True).get(parameter.name)
        if annotation is None or parameter.default is parameter.empty:
            raise InputError(
                f"The option {parameter.name!r} needs a type annotation and a default."
            )
        options[parameter.name] = (_option_kind(parameter.name, annotation), parameter.default)
    return options


def _option_kind(name: str, annotation: object) -> FieldType:
    with contextlib.suppress(ValueError):
        kind = FieldType.of(annotation)
        if kind.base in (int, float, bool, str) and all(isinstance(c, str) for c in kind.choices):
            return kind
    raise InputError(
        f"The option {name!r} has the type {annotation}. Choose from: int, float, bool, str, a "
        "Literal of strings, tuple[X, ...] and X | None."
    )


def _settings_by_section() -> list[str]:
    sections: dict[str, list[str]] = {}
    for path in Run.paths():
        section, _, name = path.rpartition(".")
        sections.setdefault(section, []).append(name)
    return [
        f"{s}.{{{','.join(names)}}}" if s else ", ".join(names) for s, names in sections.items()
    ]


def _value(kind: FieldType, value: object, name: str) -> Any:
    if kind.choices and isinstance(value, list):
        value = ",".join(value)
    return kind.check(kind.parse(value) if isinstance(value, str) else value, _flag(name))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
