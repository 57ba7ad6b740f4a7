"""What keeps a node from working where it is sent, found before anything is started."""

import logging
import os
import re
from collections.abc import Iterable

from pinfold.backends import backend_for
from pinfold.backends.profiles import declared_secrets, uses_s3
from pinfold.data.batching.prepare import check_tokenizer, vocabulary_problem
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.graph.planning.plans import AnyPlan, Choice, TokensPlan, Waiting
from pinfold.graph.site import Site
from pinfold.models.pretrained import check_weights, pretrained_in
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.task import HOOKS
from pinfold.objectives import objective_of
from pinfold.preflight import checks, nodes
from pinfold.preflight.fitting import Fit, fit, layout_problem, memory_problem
from pinfold.preflight.hardware import hardware_of
from pinfold.project.ids.modules import idle_methods
from pinfold.spec.errors import InputError, close_choice, warn_once
from pinfold.spec.paths import has_revision, why_missing
from pinfold.store.credentials import credentials_problem

_TRAINING_WORDS = re.compile(
    "optim|schedul|loss|step|train|eval|valid|forward|transform|collate|load|init|batch|^lr|^on_"
)
_log = logging.getLogger(__name__)


def sized_nodes(plans: Iterable[AnyPlan]) -> list[Run | Artifact]:
    """Those that get a job, and whose size is known."""
    working = (plan for plan in plans if not isinstance(plan, Choice | TokensPlan))
    return list(filter(None, (p.sized if isinstance(p, Waiting) else p.node for p in working)))


def raise_problems(plans: Iterable[AnyPlan]) -> None:
    for plan in plans:
        if isinstance(plan, Waiting) and plan.problem:
            raise InputError(plan.problem)


def refuse_idle_hooks(site: Site, plans: Iterable[AnyPlan]) -> None:
    """Refuse a task's method that looks like a hook and is none: the run would train without it."""
    tasks = [plan.node.torch for plan in plans if isinstance(plan.node, Run)]
    for torch in {one.task: one for one in tasks if one}.values():
        task = type(torch.load())
        idle = idle_methods(task, site.modules.imported_by(torch.module).values())
        if hooks := [n for n in idle if close_choice(n, HOOKS) or _TRAINING_WORDS.search(n)]:
            raise InputError(
                f"Nothing calls {', '.join(f'{task.__name__}.{name}' for name in hooks)}. The "
                f"harness calls only these methods of a task: {', '.join(HOOKS)}. An optimizer or "
                "a schedule is a setting of the run. Start a helper's name with _."
            )


def check_models(plans: Iterable[AnyPlan]) -> None:
    """Tokenizers and models that `run` would refuse, unless they would have to be downloaded."""
    tokenizers, seen, sized = dict[object, Tokenizer](), set(), sized_nodes(plans)
    for node in (node for node in sized if isinstance(node, Artifact)):
        _check_rows(node, may_download=False)
    for run in (node for node in sized if isinstance(node, Run)):
        path = run.data.tokenizer
        if path and not (has_revision(path) or why_missing(path)):
            if (key := (path, run.data.special_tokens)) not in tokenizers:
                tokenizers[key] = Tokenizer.of(run.data)
            check_tokenizer(run, tokenizers[key], objective_of(run).reads_plain_text)
            # Only a warning: a plan may size a model for a tokenizer that is yet to come.
            if problem := vocabulary_problem(run, tokenizers[key]):
                warn_once(f"`run` would refuse: {problem}")
        if (weights := tuple(one.path for one in pretrained_in(run).values())) not in seen:
            seen.add(weights)
            check_weights(run)


def refuse_unworkable(site: Site, plans: Iterable[AnyPlan]) -> None:
    """With every reason that needs no server, at once."""
    for node in sized_nodes(plans):
        if isinstance(node, Artifact):
            refuse(site, node, *function_problems(site, node))
            _check_rows(node, may_download=True)
        else:
            found = fit(node, hardware_of(site.cluster_for(node), node))
            refuse(site, node, doubts_about(site, found), faults_of(site, found))


def refuse(site: Site, node: Run | Artifact, doubts: list[str], faults: list[str]) -> None:
    """Raises if there is any of these, or if the launch lacks a credential or a tool."""
    problems = faults + _missing_here(site, node)
    if doubts and not site.force:
        problems = [*doubts[:-1], f"{doubts[-1]} Pass --force to try all the same.", *problems]
    if problems:
        where = f"on {site.cluster.name}" if site.cluster.has_queue else "here"
        raise InputError(f"{node.label} cannot run {where}. " + "\n".join(problems))


def obstacles(site: Site, found: Fit) -> list[str]:
    """Why `run` would refuse, short of what only a launch needs."""
    return doubts_about(site, found) + faults_of(site, found)


def doubts_about(site: Site, found: Fit) -> list[str]:
    """What rests on an estimate or on the profile's word, and so can be overruled."""
    cluster = site.cluster_for(found.run)
    run, store = found.run, str(site.store.location)
    needs = nodes.needs_of(run, cluster, found.hardware, store)
    problem, capacity = memory_problem(found, cluster), [*cluster.capacity_problems()]
    if not problem and (warning := nodes.store_warning(needs, store)):
        warn_once(warning)
    region = nodes.region_problem(run, cluster, store)
    return [*filter(None, [problem, *capacity, *nodes.node_problems(needs, cluster), region])]


def faults_of(site: Site, found: Fit) -> list[str]:
    cluster = site.cluster_for(found.run)
    return [
        *checks.missing_inputs(found.run),
        *filter(None, [layout_problem(found, cluster)]),
        *checks.software_problems(found.run, cluster, found.hardware, site.lock),
        *checks.storage_problems(found.run, cluster, site.store),
    ]


def function_problems(site: Site, artifact: Artifact) -> tuple[list[str], list[str]]:
    """Those that `--force` overrules, and the others."""
    cluster = site.cluster_for(artifact)
    faults = [
        *checks.missing_inputs(artifact),
        *checks.storage_problems(artifact, cluster, site.store),
    ]
    return list(cluster.capacity_problems()), faults


def _missing_here(site: Site, node: Run | Artifact) -> list[str]:
    """Credentials and tools, which matter only at launch."""
    cluster = site.cluster
    problems = [*checks.tracker_problems(node, cluster)] if isinstance(node, Run) else []
    has_keys = os.environ.get("AWS_ACCESS_KEY_ID") or cluster.has_own_secrets
    stores = [str(site.store.location), cluster.packages or ""]
    if unset := [name for name in cluster.secrets if not os.environ.get(name)]:
        problems.append(
            f"The cluster profile names secrets that are not set: export {', '.join(unset)}."
        )
    elif unset := [name for name in declared_secrets(cluster, node) if not os.environ.get(name)]:
        problems.append(f"It declares secrets that are not set: export {', '.join(unset)}.")
    elif lacking := [*filter(None, map(credentials_problem, stores))]:
        problems.append(lacking[0])
    elif uses_s3(node, site.store) and not (cluster.sees_local_files or has_keys):
        _log.warning("warning: AWS_ACCESS_KEY_ID is unset, so nodes need S3 access of their own.")
    return [*problems, *backend_for(cluster).problems()]


def _check_rows(node: Artifact, may_download: bool) -> None:
    if node.uses_a_model:
        from pinfold.nodes.evaluate.plan.set_checks import check_rows  # Its readers import NumPy.

        check_rows(node, may_download)
