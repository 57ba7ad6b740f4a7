"""Checking what a benchmark's task needs, before its data is fetched or a model is trained."""

import importlib.util
from collections.abc import Collection

from pinfold.models import trials
from pinfold.nodes.evaluate.spec import BENCHMARK_FILE, Benchmark, BenchmarkNeeds, Evaluate
from pinfold.spec.errors import InputError
from pinfold.spec.paths import why_missing
from pinfold.store.documents import read_document
from pinfold.store.location import Location

_REQUIREMENTS = {
    "antlr4": "antlr4-python3-runtime==4.11",
    "Levenshtein": "levenshtein",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
}
"""The requirement that installs a module, where its name differs or its version is fixed."""


def modules_of_benchmarks(node: Evaluate, splits: Collection[str]) -> list[str]:
    """Return the modules that the benchmarks among these sets of an evaluation can import."""
    paths = (
        path for name, path in (node.benchmarks or {}).items() if f"benchmarks.{name}" in splits
    )
    files = (Location.parse(path) / BENCHMARK_FILE for path in paths if not why_missing(path))
    return sorted(
        {name for file in files for name in (read_document(file) or {}).get("modules", ())}
    )


def checked_needs(node: Benchmark) -> BenchmarkNeeds | None:
    """Return a task's needs if all are met, or None if another node has yet to make its files."""
    tasks = (node.inputs or {}).get("tasks")
    if tasks and why_missing(tasks):
        return None
    needs = trials.of_benchmark(node.task, tasks, f"The benchmark {node.name}")
    problems = []
    if lacking := [name for name in needs.required if not importlib.util.find_spec(name)]:
        wanted = ", ".join(_REQUIREMENTS.get(name, name.replace("_", "-")) for name in lacking)
        problems.append(
            f"It needs the packages {wanted}. Add them to the dependencies, take them out of any "
            "exclude-dependencies, and run `uv run pinfold lock`."
        )
    unpinned = [name for name in needs.data_sets if not node.revision_of(name)]
    if unpinned or (node.revision and len(needs.data_sets) > 1):
        listed = ", ".join(f'"{name}@COMMIT"' for name in needs.data_sets)
        problems.append(
            f"It reads {len(needs.data_sets)} data set(s) from the hub, and each needs its own "
            f"commit. Give revisions=[{listed}]."
        )
    if problems:
        raise InputError(f"{node.name} cannot run {node.task}. {' '.join(problems)}")
    return needs


def describe_needs(node: Benchmark) -> str:
    """Return a line for `plan` on what a benchmark will download, or nothing."""
    if not (needs := checked_needs(node)):
        return ""
    fetched = [f"{name}@{node.revision_of(name)}" for name in needs.data_sets]
    if "nltk_data" not in (node.inputs or {}):
        fetched += (f"NLTK's {name}" for name in needs.nltk_data)
    if not fetched:
        return ""
    return f"{node.name} downloads {', '.join(fetched)}, whose content is in its evaluations' ids."
