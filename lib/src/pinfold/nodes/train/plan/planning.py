"""Planning a run: its real length, the hashes of its inputs, and its id."""

import dataclasses

from pinfold.data.tokens.tokenizer import tokenizer_digest
from pinfold.engines.registry import ENGINES
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.graph.planning.hashing import InputHasher
from pinfold.models import trials
from pinfold.models.pretrained import Pretrained, pretrained_in
from pinfold.nodes.train.plan.lineage import find_parent
from pinfold.nodes.train.plan.placement import deciding_placement
from pinfold.nodes.train.plan.plans import RunPlan, large_sources_of
from pinfold.nodes.train.plan.teacher import check_teacher
from pinfold.nodes.train.plan.tokenizing import TokensPlan, plan_tokenizing, token_cache
from pinfold.nodes.train.plan.vocabulary import with_room_for_new_tokens
from pinfold.nodes.train.spec.job import TRAINING
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.base import objective_of, without_own_objective
from pinfold.project.ids.identity import node_id
from pinfold.project.ids.imports import Code, Imports
from pinfold.spec.errors import InputError
from pinfold.spec.node import is_reference
from pinfold.spec.paths import why_missing
from pinfold.store.documents import digest


class RunPlanner:
    def __init__(self, context: LaunchContext, hasher: InputHasher, reads_store: bool) -> None:
        self._context = context
        self._hasher = hasher
        self._reads_store = reads_store

    def plan(self, run: Run) -> RunPlan | TokensPlan:
        """Return a run's plan, or that of the job that must first count the rows of its epochs."""
        run, store = self._settled(run), self._context.store
        imports, inputs, provisional = self._inputs_of(run)
        tokenizing = plan_tokenizing(self._context, without_own_objective(run), inputs, provisional)
        if tokenizing and objective_of(run).counts_packed_rows:
            if not (rows := self._reads_store and tokenizing.packed_rows()):
                return tokenizing
            run = run.override({"train.steps": objective_of(run).steps_for(rows)})
        # Use this machine's cache, because planning writes nothing into a store.
        cache = dataclasses.replace(
            token_cache(self._context), home=None, is_filled_by_a_job=bool(tokenizing)
        )
        steps, tokens = objective_of(run, cache).length(inputs)
        run = _spelled_out(run, steps)
        if run.schedule.function and not trials.lacks_inputs(run, "schedule"):
            trials.check_schedule(run)
        if placement := deciding_placement(run, cluster_for(self._context, run)):
            inputs["placement"] = placement
        parent = None
        if run.train.init and not is_reference(run.train.init.run):
            parent = find_parent(run, run.train.init, store, inputs)
            run = run.override({"train.init": parent.init})
            inputs["init"] = parent.digest
        run_id = node_id(run, inputs)
        return RunPlan(
            node=run,
            id=run_id,
            folder=store.run(run_id),
            inputs=inputs,
            provisional=provisional,
            imports=imports,
            large_sources=large_sources_of(run, inputs),
            preparation=tokenizing,
            tokens=tokens,
            parent=parent,
        )

    def preview(self, run: Run) -> RunPlan | None:
        """Return the plan of a run that waits for other nodes, unless they decide its length."""
        if objective_of(run).has_known_length and not trials.lacks_inputs(run, "jax"):
            return plan if isinstance(plan := self.plan(run), RunPlan) else None
        self._inputs_of(self._settled(run))  # Raises what is wrong.
        return None

    def _settled(self, run: Run) -> Run:
        """Return the run with absolute paths, checked options, and embeddings for all tokens."""
        run = self._hasher.anchored(run)
        options = {
            f"{path}.options": self._hasher.checked_options(call)
            for path, call in run.calls.items()
        }
        run = with_room_for_new_tokens(run.override(options) if options else run)
        if run.model.is_unknown or trials.lacks_inputs(run, "jax"):
            return run
        if run.optimizer.groups:
            parameters = run.inventory.parameters
            run.optimizer.check_groups([name for name in parameters if parameters[name].is_trained])
        positions = run.inventory.positions if run.model.is_foreign else None
        if positions and run.train.seq_len > positions:
            raise InputError(
                f"This {run.model.architecture} has {positions:,} positions, and train.seq_len is "
                f"{run.train.seq_len:,}. Lower that."
            )
        return run

    def _inputs_of(self, run: Run) -> tuple[Imports, dict[str, str], bool]:
        """Return a run's code, the hashes in its id, and whether any of those is provisional."""
        hasher, sources, tokenizer = self._hasher, run.data.sources, run.data.tokenizer
        digests = {split: hasher.source_digest(source) for split, source in sources.items()}
        imports = self._context.imports.find(code_of(run))
        models = pretrained_in(run)
        inputs = {
            **{split: known or digest(sources[split].path) for split, known in digests.items()},
            "tokenizer": tokenizer and hasher.once(tokenizer_digest, tokenizer),
            **{name: hasher.once(_weights_digest, model.path) for name, model in models.items()},
            **hasher.of_declarations(run),
            **hasher.of_code(imports),
        }
        if run.torch:
            run.torch.load().check(run)
        check_teacher(run)
        is_lacking = any(map(why_missing, run.locations.values()))
        return imports, inputs, None in digests.values() or is_lacking


def code_of(run: Run) -> Code:
    """Return the entry points of all the code that a run's worker can reach."""
    engine = (ENGINES[run.engine_name], run.trainer)
    # The probe is started as a program, so no import names it.
    export = "pinfold.models.export.transformers_probe"
    computing = (*engine, export, run.objective_component, *run.components)
    procedure = [run.procedure] if run.procedure else []
    return Code((*computing, *procedure), TRAINING, includes_worker=True, uses_accelerator=True)


def _weights_digest(path: str) -> str:
    return Pretrained(path).digest()


def shorter_runs(plan: RunPlan) -> list[str]:
    """Return the ids of the `wsds` runs that end where a period of this run does, longest first."""
    run = plan.run
    *ends, _ = run.schedule.period_ends(run.train.total_steps, run.train.tokens_per_step)
    # A number of evaluations puts them at other steps in a run of another length.
    shorter = [] if run.train.evaluations else [_spelled_out(run, end) for end in reversed(ends)]
    return [node_id(shorter_run, plan.inputs) for shorter_run in shorter]


def _spelled_out(run: Run, steps: int) -> Run:
    """Return a run in canonical form, so that writing out a default does not train it again."""
    changes: dict[str, object] = {
        "schedule": run.schedule.resolved(steps, run.train.tokens_per_step),
        "model": run.model.resolved(),
        "torch": run.torch and run.torch.resolved(),
        "engine": "torch" if run.engine_name == "torch" and not run.torch else None,
        "train.steps": steps,
        "data.seed": run.train.seed if run.data.seed is None else run.data.seed,
    }
    if run.divergence.patience == run.divergence.replace(patience=None).patience_for(steps):
        changes["divergence.patience"] = None
    return run.override(changes | objective_of(run).defaults())
