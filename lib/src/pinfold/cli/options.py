"""The launcher's options: the harness's own, and those that an experiment's function adds."""

import argparse
import contextlib
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

from pinfold.cli.frame import Parser
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.kinds import Count, Index, Kind
from pinfold.spec.run import Run, Scale, parse_overrides

VERBS = {
    "run": "train what is not finished, then export it (the default)",
    "plan": "show ids, sizes, memory and time, and what would keep a run from working",
    "status": "show where each run stands",
    "logs": "print each run's latest log",
    "stop": "checkpoint and stop the runs, from any shell",
    "metrics": "print every evaluation of the runs, as a table or as CSV",
    "report": "write a page on the runs that opens offline; or their table, or their curves",
    "benchmark": "time a few steps of each run, with no checkpoint or evaluation",
    "export": "export a kept checkpoint in Hugging Face format",
    "reproduce": "train stored runs again from their records, and compare",
}
_SHORTCUTS = {
    "suffix": ("suffix", "TEXT", "give a probe its own id and folder"),
    "microbatch": ("execution.microbatch", "N", "rows that a device takes at once"),
    "attention": ("execution.attention", "KERNEL", "auto, jax_flash, vanilla, nvte or splash"),
    "compile": ("execution.compile", "on|off", "with torch: use torch.compile; default: on"),
    "trackers": ("execution.trackers", "NAMES", "also log to wandb, tensorboard, or both"),
}
_PLACEMENT = {
    "nodes": ("nodes", "N", "hosts for each run; on this machine, processes"),
    "accelerator": ("accelerator", "NAME", "of each node, such as H100:8, or a TPU such as v5p-8"),
    "priority": ("priority", "BAND", "on Iris: batch, interactive or production"),
    "region": ("iris.region", "NAME", "on Iris"),
    "max_runs": ("max_runs", "N", "how many runs may be queued or running at once"),
    "stagger": ("stagger", "SECONDS", "wait this long between two starts"),
}
_VERB_OPTIONS: dict[str, tuple[str, Any, str]] = {
    "from_step": ("run", Index, "go back to this kept checkpoint and train on from it"),
    "stop_at": ("run", Count, "stop after this step, keeping the whole run's schedule"),
    "force": (
        "run benchmark",
        bool,
        "launch past the memory estimate, the profile's limits, or a silent scheduler",
    ),
    "detach": ("run", bool, "return at once, and leave the runs going"),
    "after": ("run", tuple[str, ...], "first wait for a run's id or path, job:ID or pid:ID to end"),
    "show": ("plan", bool, "print exactly what would be submitted"),
    "exact": ("plan", bool, "compile the step, and give XLA's own count of its memory"),
    "plot": ("plan", str, "draw the learning-rate schedules into a .png, .svg or .pdf file"),
    "output": ("report", str, ".html, .csv, .md, .png, .svg or .pdf; default: report.html"),
    "csv": ("metrics", bool, "print CSV"),
    "rank": ("logs", Index, "another host's log"),
    "job": ("logs", bool, "the scheduler's output instead: the install, and early failures"),
    "attempt": ("logs", Count, "an earlier attempt's log"),
    "follow": ("logs", bool, "keep printing while the run lasts"),
    "step": ("export", Index, "the checkpoint; default: the latest"),
    "steps": ("reproduce benchmark", Count, "only the first N steps; a benchmark's default is 20"),
    "verify": ("export", bool, "also load it with torch, in transformers 4 and 5"),
}
_EXAMPLES = """examples:
  uv run launch.py --scale smoke
  uv run launch.py plan --scale full --cluster coreweave
  uv run launch.py --scale full --cluster slurm --nodes 2 --detach
  uv run launch.py --only '*lr1e-3' --set train.steps=500 --set train.seed=1
  uv run launch.py export --only '*lr1e-3' --verify"""


class Options:
    """Parsed arguments. An option that the verb would ignore is an error."""

    def __init__(self, function: Callable[..., object], arguments: Sequence[str]) -> None:
        own = _experiment_options(function)
        parser = _build_parser(function, own)
        given, unknown = parser.parse_known_intermixed_args(arguments)
        if unknown:
            flags = [flag for action in parser._actions for flag in action.option_strings]
            raise InputError(
                f"There is no option {unknown[0]!r}. {list_choices(unknown[0], flags)}"
            )
        if given.verb not in VERBS:
            raise InputError(f"There is no verb {given.verb!r}. {list_choices(given.verb, VERBS)}")
        self.verb: str = given.verb
        self.scale: str = _value(Kind.of(Scale), given.scale, "scale")
        self.cluster: str = given.cluster
        self.store: str | None = given.store
        self.only: list[str] = given.only
        self.max_size: str | None = given.max_size
        self.json: bool = given.json
        shortcuts = [
            f"{path}={getattr(given, name)}"
            for name, (path, _, _) in _SHORTCUTS.items()
            if getattr(given, name) is not None
        ]
        self.overrides = parse_overrides([*given.set, *shortcuts])
        if given.suffix is not None:
            self.overrides["suffix"] = given.suffix  # As typed: `none` is a suffix too.
        self.placement = {
            path: _value(Cluster.kind_at(path), getattr(given, name), name)
            for name, (path, _, _) in _PLACEMENT.items()
            if getattr(given, name) is not None
        }
        self.experiment = {
            name: _value(kind, getattr(given, name), name)
            for name, (kind, _) in own.items()
            if getattr(given, name) is not None
        }
        self._for_verb: dict[str, Any] = {}
        for name, (verbs, annotation, _) in _VERB_OPTIONS.items():
            if getattr(given, name) is not None:
                if self.verb not in verbs.split():
                    wanted = " or ".join(f"`{verb}`" for verb in verbs.split())
                    raise InputError(f"{_flag(name)} goes with {wanted}, not with `{self.verb}`.")
                self._for_verb[name] = _value(Kind.of(annotation), getattr(given, name), name)

    def __getitem__(self, name: str) -> Any:
        """An option of one verb; None if it was not given."""
        return self._for_verb.get(name)


def _build_parser(function: Callable[..., object], own: dict[str, tuple[Kind, object]]) -> Parser:
    verbs = "\n".join(f"  {verb:11}{text}" for verb, text in VERBS.items())
    settings = "settings for --set:\n  " + "\n  ".join(_settings_by_section())
    parser = Parser(
        prog="uv run launch.py",
        usage="%(prog)s [VERB] [OPTIONS]",
        description=f"{inspect.getdoc(function) or ''}\n\nverbs:\n{verbs}".strip(),
        epilog=f"{settings}\n\n{_EXAMPLES}",
    )
    add = parser.add_argument
    add("verb", nargs="?", default="run", help=argparse.SUPPRESS)
    add("--scale", default="laptop", help="smoke (seconds), laptop (minutes; the default) or full")
    add("--cluster", default="local", metavar="NAME|FILE", help="a profile; default: local")
    add("--store", metavar="URL", help="any fsspec location; default: the profile's, else runs/")
    add("--only", action="append", default=[], metavar="GLOB", help="some runs, by name or id")
    add("--max-size", metavar="SIZE", help="a ladder's rungs up to a label or a count, as in 1B")
    add("--set", action="append", default=[], metavar="PATH=VALUE", help="override any setting")
    add("--json", action="store_true", help="print one JSON object")
    for name, (_, metavar, text) in (_SHORTCUTS | _PLACEMENT).items():
        add(_flag(name), metavar=metavar, help=text)
    for name, (verb, annotation, text) in _VERB_OPTIONS.items():
        how: dict[str, Any] = {"action": "store_true"} if annotation is bool else {"metavar": "N"}
        if Kind.of(annotation).many:
            how = {"metavar": "WHAT", "action": "append"}
        elif annotation is str:
            how = {"metavar": "FILE"}
        add(_flag(name), default=None, help=f"{', '.join(verb.split())}: {text}", **how)
    group = parser.add_argument_group("options of this experiment")
    for name, (kind, default) in own.items():
        how = {"metavar": "|".join(kind.choices) or None}
        if kind.base is bool:
            how = {"action": argparse.BooleanOptionalAction}
        try:
            group.add_argument(_flag(name), help=f"default: {default}".replace("%", "%%"), **how)
        except argparse.ArgumentError:
            raise InputError(f"The harness has {_flag(name)} already. Rename {name!r}.") from None
    return parser


def _experiment_options(function: Callable[..., object]) -> dict[str, tuple[Kind, object]]:
    """Each parameter after the scale is an option, with its annotation's type and its default."""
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


def _option_kind(name: str, annotation: object) -> Kind:
    with contextlib.suppress(ValueError):
        kind = Kind.of(annotation)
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


def _value(kind: Kind, given: object, name: str) -> Any:
    return kind.check(kind.parse(given) if isinstance(given, str) else given, _flag(name))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
