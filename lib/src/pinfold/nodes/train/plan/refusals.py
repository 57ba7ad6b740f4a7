"""What keeps a run from training, found before anything is started."""

import ast
import re
from collections.abc import Iterable

from pinfold.data.batching.prepare import check_tokenizer, check_vocabulary, vocabulary_problem
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.models.pretrained import check_shapes, check_weights, pretrained_in
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.task import HOOKS, Task, Torch
from pinfold.objectives.base import objective_of
from pinfold.preflight import checks
from pinfold.preflight.fitting import Fit, layout_problem, memory_problem
from pinfold.preflight.hosts import host_needs, node_problems, region_problem, store_warning
from pinfold.spec.errors import InputError, close_choice, warn_once
from pinfold.spec.paths import has_revision, why_missing

_TRAINING_WORDS = re.compile(
    "optim|schedul|loss|step|train|eval|valid|forward|transform|collate|load|init|batch|^lr|^on_"
)


def refuse_idle_hooks(context: LaunchContext, torch: Torch) -> None:
    """Refuse a task's method that looks like a hook and is none: the run would train without it."""
    task = type(torch.load())
    idle = idle_methods(task, context.modules.imported_by(torch.module).values())
    if hooks := [
        name for name in idle if close_choice(name, HOOKS) or _TRAINING_WORDS.search(name)
    ]:
        raise InputError(
            f"Nothing calls {', '.join(f'{task.__name__}.{name}' for name in hooks)}. The "
            f"harness calls only these methods of a task: {', '.join(HOOKS)}. An optimizer or "
            "a schedule is a setting of the run. Start a helper's name with _."
        )


def check_local_models(runs: Iterable[Run]) -> None:
    """Check the tokenizers and the weights that need no download, each only once."""
    tokenizers, checked_weights = dict[object, Tokenizer](), set()
    for run in runs:
        path = run.data.tokenizer
        if path and not (has_revision(path) or why_missing(path)):
            if (key := (path, run.data.special_tokens)) not in tokenizers:
                tokenizers[key] = Tokenizer.of(run.data)
            check_tokenizer(run, tokenizers[key], objective_of(run).reads_plain_text)
            # Only a warning: a plan may size a model for a tokenizer that is yet to come.
            if problem := vocabulary_problem(run, tokenizers[key]):
                warn_once(f"`run` would refuse: {problem}")
        weights = tuple(model.path for model in pretrained_in(run).values())
        if weights not in checked_weights:
            checked_weights.add(weights)
            check_weights(run)


def check_model(run: Run) -> None:
    check_shapes(run)
    check_weights(run)
    check_vocabulary(run, objective_of(run).reads_plain_text)


def obstacles(context: LaunchContext, found: Fit) -> list[str]:
    """Return why `run` would refuse, leaving out the checks that only a launch needs."""
    return doubts_about(context, found) + faults_of(context, found)


def doubts_about(context: LaunchContext, found: Fit) -> list[str]:
    """Return the problems that rest on an estimate or on the profile, and so can be overruled."""
    cluster = cluster_for(context, found.run)
    run, store = found.run, str(context.store.location)
    needs = host_needs(run, cluster, found.hardware, store)
    problem, capacity = memory_problem(found, cluster), [*cluster.capacity_problems()]
    if not problem and (warning := store_warning(needs, store)):
        warn_once(warning)
    region = region_problem(run, cluster, store)
    return [*filter(None, [problem, *capacity, *node_problems(needs, cluster), region])]


def faults_of(context: LaunchContext, found: Fit) -> list[str]:
    cluster = cluster_for(context, found.run)
    return [
        *checks.missing_inputs(found.run),
        *filter(None, [layout_problem(found, cluster)]),
        *checks.software_problems(found.run, cluster, found.hardware, context.lock),
        *checks.checkpoint_problems(found.run, cluster, context.store),
        *checks.storage_problems(found.run, cluster, context.store),
    ]


def idle_methods(task: type[Task], trees: Iterable[ast.Module]) -> list[str]:
    """Return a task's own methods that neither the harness nor these modules call."""
    classes = [cls for cls in task.__mro__ if cls not in Task.__mro__]
    nodes = (node for tree in trees for node in ast.walk(tree))
    # Only attributes of these count: `run.optimizer` is not a use of a method of that name.
    owners = {"self", "cls", "super()", "task", *(cls.__name__ for cls in classes)}
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] in owners
    }
    return [
        name
        for cls in classes
        for name, value in vars(cls).items()
        if (callable(value) or isinstance(value, classmethod | property))
        and not (name.startswith("_") or hasattr(Task, name) or name in used)
    ]
