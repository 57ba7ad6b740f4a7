"""An evaluation's sets, and a metric to rank by, as a command line gives them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pinfold.cli.options import Options
from pinfold.nodes.evaluate.spec import Answers, Benchmark, Choices, Samples
from pinfold.nodes.select.spec import is_high_good
from pinfold.project.project import read_text
from pinfold.spec.errors import InputError, brief
from pinfold.spec.paths import from_here
from pinfold.spec.sampling import Sampling
from pinfold.spec.sources import Source

_LAYOUT = ("ignore", "columns", "fields")
_GOES_WITH = {
    "shots": "task benchmark",
    "chat": "answers benchmark",
    "column": "text answers",
    **dict.fromkeys(["ignore", "fields"], "task pairs answers"),
    "columns": "text task pairs answers",
    "count_from": "task",
    "as_text": "answers",
    **dict.fromkeys(
        ["pattern", *(name for name in Sampling.field_types() if name != "chat")], "answers"
    ),
}


def sets_from(options: Options) -> dict[str, Any]:
    """Return the sets that the options name, as keyword arguments for `Evaluate`."""
    for name, flags in _GOES_WITH.items():
        if options[name] is not None and not any(options[flag] for flag in flags.split()):
            wanted = " or ".join(f"--{flag}" for flag in flags.split())
            raise InputError(f"--{name.replace('_', '-')} goes with {wanted}.")

    def sources(flag: str, *settings: str) -> dict[str, Source]:
        named = _by_name(flag, options[flag] or ())
        return {name: _source(path, options, settings) for name, path in named.items()}

    answering: dict[str, Any] = _sampling(options) | {
        "pattern": options["pattern"],
        "as_text": bool(options["as_text"]),
    }
    sets = {
        "texts": sources("text", "column", "columns"),
        "pairs": sources("pairs", *_LAYOUT),
        "tasks": {
            name: Choices(source=source, shots=options["shots"] or 0)
            for name, source in sources("task", "count_from", *_LAYOUT).items()
        },
        "answers": {
            name: Answers(source=source, **answering)
            for name, source in sources("answers", "column", *_LAYOUT).items()
        },
        "benchmarks": {
            name: _benchmark(name, benchmark, options)
            for name, benchmark in _by_name("benchmark", options["benchmark"] or ()).items()
        },
    }
    return {kind: named for kind, named in sets.items() if named}


def samples_from(options: Options) -> Samples:
    if options["system"] and not options["message"]:
        raise InputError("--system goes with --message.")
    opening = [{"role": "system", "content": options["system"]}] if options["system"] else []
    chats = [[*opening, {"role": "user", "content": text}] for text in options["message"] or ()]
    prompts, file = (*(options["prompt"] or ()), *chats), options["prompts"]
    if bool(prompts) == bool(file):
        raise InputError("Give --prompt TEXT or --message TEXT; or else --prompts PATH.")
    source = _source(file, options, ["column", *_LAYOUT]) if file else None
    return Samples(source=source, prompts=prompts, **_sampling(options))


def ranking_asked(options: Options) -> tuple[str, bool] | None:
    """Return the metric to rank by, if any, and whether its highest value is the best."""
    metric, best = options["metric"], options["best"]
    if not metric:
        if best:
            raise InputError("--best goes with --metric.")
        return None
    if (highest := best == "highest" if best else is_high_good(metric)) is None:
        raise InputError(
            f"--metric cannot tell whether a high {metric} is good. Add --best highest or lowest."
        )
    return metric, highest


def _sampling(options: Options) -> dict[str, Any]:
    return {name: options[name] for name in Sampling.field_types() if options[name] is not None}


def _source(path: str, options: Options, settings: Iterable[str]) -> Source:
    values = {name: options[name] for name in settings if options[name] not in (None, "")}
    for name in values.keys() & {"ignore", "columns"}:
        values[name] = Source.type_at(name).parse(values[name])
    if "fields" in values:
        pairs = [text.partition("=") for text in values["fields"]]
        if not all(field and name for field, _, name in pairs):
            raise InputError("--fields takes FIELD=NAME, as in --fields question=Body+Question.")
        values["fields"] = {field.strip().lower(): name for field, _, name in pairs}
    return Source(path=from_here(path), **values)


def _by_name(flag: str, arguments: Iterable[str]) -> dict[str, str]:
    """Parse NAME=PATH arguments. A set with no name is named after its file."""
    named: dict[str, str] = {}
    for text in arguments:
        name, equals, path = text.partition("=")
        if not equals or os.path.exists(text):
            stem = text.partition("@")[0].rstrip("/").rpartition("/")[2].partition(".")[0]
            name, path = re.sub(r"[^a-z0-9]+", "_", stem.lower())[:40], text
        if not (name.strip() and path.strip()):
            raise InputError(f"--{flag} takes NAME=PATH, not {brief(text)}.")
        if named.setdefault(name.strip().lower(), path) != path:
            raise InputError(f"Two of --{flag} are named {name}. Give each a name, as NAME=PATH.")
    return named


def _benchmark(name: str, argument: str, options: Options) -> Benchmark:
    settings = {
        "name": name.replace("/", "-"),
        "shots": options["shots"],
        "chat": bool(options["chat"]),
    }
    if not argument.lower().endswith((".yaml", ".yml")):
        task, _, revision = argument.partition("@")
        if not revision:
            raise InputError(
                f"--benchmark takes {task}@COMMIT, with the commit of the task's data set on the "
                "hub, or your own task's YAML file."
            )
        return Benchmark(task=task, revision=revision, **settings)
    file = Path(from_here(argument))
    if file.parent == Path.home() or (file.parent / "launch.py").exists():
        raise InputError(
            f"All of {file.parent} would be the benchmark's input. Move {file.name} and its data "
            "into a folder of their own."
        )
    match = re.search(r"""(?m)^(?:group|task):[ \t]*["']?([\w.-]+)""", read_text(file))
    if not match:
        raise InputError(f"{argument} names no task. It needs a line such as `task: quiz`.")
    return Benchmark(task=match[1], inputs={"tasks": str(file.parent)}, **settings)
