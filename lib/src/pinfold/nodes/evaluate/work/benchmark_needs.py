"""What a task of lm-evaluation-harness needs, read from its files before any of it runs."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pinfold.data.sources.inputs import Input
from pinfold.nodes.evaluate.spec import COMMIT, BenchmarkNeeds
from pinfold.nodes.evaluate.work.lm_eval_tasks import FILE_FORMATS, builtin_tasks
from pinfold.nodes.evaluate.work.task_code import TaskCode
from pinfold.spec.errors import InputError, brief, close_choice
from pinfold.store.documents import Document


def find_needs(task: str, tasks: str | None) -> BenchmarkNeeds:
    """Return a task's needs, for the launcher, which calls this in another process.

    `tasks` is the user's own folder of tasks.
    """
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        user_folder = (
            Input(tasks).copy_to(Path(scratch, "tasks"), as_links=False) if tasks else None
        )
        return needs_of(task, task_manager(task, user_folder), user_folder)


def task_manager(task: str, own: Path | None) -> Any:
    """Index the built-in tasks and the user's, and refuse a name that is not among them."""
    from lm_eval.tasks import TaskManager

    if own and not own.is_dir():
        raise InputError("The input tasks must be a folder of YAML files.")
    manager = TaskManager(include_path=own and str(own))
    if task not in manager.all_tasks:
        raise InputError(
            f"lm-evaluation-harness has no task {brief(task)}, and no YAML file that it can read "
            f"names one. {close_choice(task, manager.all_tasks)}"
        )
    return manager


def needs_of(task: str, manager: Any, own: Path | None) -> BenchmarkNeeds:
    code = TaskCode(builtin_tasks())
    folders = tuple(f"{folder.resolve()}/" for folder in filter(None, [builtin_tasks(), own]))
    for config in _configs(task, manager.task_index, {}, ()):
        if config.get("unsafe_code"):
            raise InputError(
                f"{config['task']} runs the code that a model writes, which pinfold does not. "
                "Write its samples with pinfold.Sample, and run them in a sandbox of your own."
            )
        # lm-evaluation-harness's index spells `!function utils.name` as a path.
        for text in _texts_in(config):
            module, _, function = text.rpartition(".")
            if text.startswith(folders):
                folder, _, dotted = module.rpartition("/")
                if (file := Path(folder, f"{dotted.replace('.', '/')}.py")).is_file():
                    code.add(file, function)
        path, options = config.get("dataset_path"), config.get("dataset_kwargs") or {}
        is_local = not path or path in FILE_FORMATS or (own and (own / path).is_dir())
        if not (is_local or COMMIT.fullmatch(str(options.get("revision")))):
            code.data_sets.add(str(path))
    if code.downloads:
        raise InputError(
            f"{task} calls {', '.join(sorted(code.downloads))}, and what that downloads would be "
            "in no id. Copy the task into a folder of your own, with a metric that needs no "
            "download."
        )
    return BenchmarkNeeds(
        *map(
            sorted,
            (code.data_sets - set(FILE_FORMATS), code.required, code.imported, code.nltk_data),
        )
    )


def _configs(
    member: str | Mapping[str, Any],
    index: Mapping[str, Any],
    inherited: Document,
    above: tuple[str, ...],
) -> Iterator[Document]:
    """Yield the settings of each task that a task, a tag or a group stands for."""
    declared = {"task": member} if isinstance(member, str) else dict(member)
    name = declared.get("group") or declared.get("task")
    if name in above:
        raise InputError(f"The group {name} holds itself. Remove it from its own tasks.")
    entry = index.get(name) if isinstance(name, str) else None
    config: Document
    if entry and entry.cfg is None:  # A tag.
        config = {"task": sorted(entry.tags)}
    else:
        config = dict(entry.cfg) if entry else {}
    members = declared["task"] if isinstance(declared.get("task"), list) else config.get("task")
    config |= inherited | {key: value for key, value in declared.items() if key != "task"}
    if not isinstance(members, list):
        yield config | {"task": name}
        return
    shared = {key: value for key, value in config.items() if key not in ("task", "group")}
    for inner in members:
        yield from _configs(inner, index, shared, (*above, str(name)))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
