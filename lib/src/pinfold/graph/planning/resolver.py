"""Planning a graph: each node on the paths of those that have been made."""

import dataclasses
import glob
from collections.abc import Collection, Mapping
from typing import Any, cast

from pinfold.graph.planning.branches import check_will_be_saved, runs_behind, steps_read_by
from pinfold.graph.planning.graph import UNKNOWN_SHAPE, AnyNode, Graph, needs_of
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import (
    AnyPlan,
    ArtifactPlan,
    Choice,
    Plan,
    TokensPlan,
    Waiting,
    Workable,
    tokenizing_of,
    with_paths,
)
from pinfold.graph.planning.winners import check_goes_on, check_sections, recipe_of
from pinfold.graph.site import Site
from pinfold.inference.model import checkpoint_at
from pinfold.models.pretrained import Pretrained
from pinfold.models.trials import lacks_inputs
from pinfold.nodes.function.models import custom_model_error
from pinfold.nodes.function.spec import Artifact, Best
from pinfold.nodes.select.choosing import check_comparable, check_metric, check_same_sets, choose
from pinfold.nodes.train.plan.lineage import check_shape
from pinfold.nodes.train.plan.planning import Effort, Planner, UntokenizedError
from pinfold.nodes.train.plan.reuse import reuse, with_stand_in
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError, PinfoldError, list_choices
from pinfold.spec.node import is_reference, split_reference
from pinfold.spec.sources import is_source_path
from pinfold.store.damage import export_faults
from pinfold.store.outputs import output_faults, output_files, relocated
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES, NodeFolder, export_name, is_artifact

_ANY_LENGTH = 10**9
_MODEL_SETTINGS = ("model", "model.weights", "data.tokenizer", "dpo.reference", "train.init.run")


class Resolver:
    """Without `looks`, it asks nothing of the store, and takes every node for unmade."""

    def __init__(
        self,
        site: Site,
        graph: Graph,
        effort: Effort,
        looks: bool = True,
        folders: Mapping[str, str] | None = None,
    ) -> None:
        """`folders` are those of the nodes that another process has planned, by name."""
        self.graph = graph
        self.folders = {name: NodeFolder.open(url) for name, url in (folders or {}).items()}
        self.busy: Collection[str] = ()
        """The ids of nodes that have a job, and so may yet change."""
        self._site = site
        self._planner = Planner(site, effort, looks)
        self._effort = effort
        self._looks = looks
        self._previews: dict[str, Workable | None] = {}
        self._plans: dict[str, AnyPlan] = {}
        self._records: dict[str, Record] = {}
        self._derived: dict[str, AnyNode] = {}
        """Maps the name of each derived node to that node with its winner's settings filled in."""

    def plan_all(self, reusing: History | None = None) -> dict[str, AnyPlan]:
        """Before a run comes the job that tokenizes for it, unless it has finished without one."""
        plans: dict[str, AnyPlan] = {}
        for name in self.graph.nodes:
            plan = self.plan(name, reusing)
            if (tokens := tokenizing_of(plan)) and self._is_of_note(tokens, plan):
                plans.setdefault(tokens.node.name, tokens)
            plans[name] = plan
        return plans

    def _is_of_note(self, tokens: TokensPlan, plan: AnyPlan) -> bool:
        is_wanted = not self._looks or plan.folder.status().state not in FINAL_STATES
        return is_wanted or tokens.folder.status().state == "done"

    def plan(self, name: str, reusing: History | None = None) -> AnyPlan:
        """Those that it needs must have been planned."""
        if name in self._plans:
            return self._plans[name]
        if unmade := self.unmade(name):
            return self._waiting(name, unmade)
        try:
            plan = self._final(name)
        except UntokenizedError as error:
            return self._untokenized(name, error.tokenizing)
        except PinfoldError as error:
            if not self.graph.nodes[name].references:
                raise
            return dataclasses.replace(self._waiting(name, []), problem=str(error))
        if isinstance(plan, Plan) and self._looks:
            plan = with_stand_in(plan)
            if reusing and reuse(plan, reusing.runs):
                plan = with_stand_in(plan)
        self._plans[name], self.folders[name] = plan, plan.folder
        return plan

    def forget_hashes(self) -> None:
        """Hours may have passed since a waiting node's own files were hashed."""
        self._planner = Planner(self._site, self._effort, self._looks)

    def as_waiting(self, name: str) -> Waiting:
        """As a launcher knows it until it has planned it."""
        node, key, store = self.graph.nodes[name], self.graph.keys[name], self._site.store
        home = store if isinstance(node, Run) else store.artifacts
        return Waiting(node, key, home.run(key), ())

    def unmade(self, name: str) -> list[str]:
        """Those of its needs that keep it waiting. A `Best` does not wait for one that diverged."""
        node = self.graph.nodes[name]
        if isinstance(node, Best):
            return [need for need in needs_of(node) if not self._record(self._standing_for(need))]
        return [n for n in needs_of(node) if not (one := self._record(n)) or one["state"] != "done"]

    def _standing_for(self, candidate: str) -> str:
        """An evaluation of a run that has diverged is never made, and the run takes its place."""
        node = self.graph.nodes.get(candidate)
        run = split_reference(node.references.get("model", ""))[0] if node else ""
        record = self._record(run) if run else None
        return run if record and record["state"] == "diverged" else candidate

    def _record(self, name: str) -> Record | None:
        """Of a node that has ended for good, with all that it made intact."""
        if name in self._records or not self._looks:
            return self._records.get(name)
        if name not in self.graph.nodes:
            return self._stored(name)
        folder = self.folders.get(name)
        if not folder or folder.location.name in self.busy:
            return None
        record = folder.status().record
        if not record or not (record["state"] == "diverged" or _is_whole(folder, record)):
            return None
        self._records[name] = record
        return record

    def _stored(self, node_id: str) -> Record:
        """Another experiment's, which this one cannot make."""
        folder = self.folders[node_id] = self._site.store.find(node_id)
        record = folder.read_record()
        if not record or not _is_whole(folder, record):
            why = "is not finished, or is damaged" if record else "is not there"
            raise InputError(
                f"The node {node_id} {why} in {self._site.store.location}. Launch the experiment "
                "that makes it, with the same --store."
            )
        self._records[node_id] = record
        return record

    def _final(self, name: str) -> AnyPlan:
        node = self._settled(name)
        if isinstance(node, Best):
            ended = {need: self._standing_for(need) for need in needs_of(node)}
            stored = {n: (self.folders[m], self._records[m]) for n, m in ended.items()}
            found = choose(node, stored, {n: recipe_of(n, self.graph.nodes) for n in ended})
            runs = [run for need, run in ended.items() if run != need]
            return dataclasses.replace(found, left_out=(*found.left_out, *runs))
        paths = {setting: self._path(name, setting) for setting in node.references}
        if isinstance(node, Artifact):
            return self._planner.plan_artifact(with_paths(node, paths))
        self._check_goes_on(name)
        run = with_paths(node, paths) if paths else node
        if (assumed := self.graph.assumed_shapes.get(name)) and run.model.weights:
            ours = run.model.to_dict()
            kept = {key: value for key, value in ours.items() if value != assumed.to_dict()[key]}
            real = Pretrained(run.model.weights).model
            if "config" in kept:
                before, given = assumed.config or {}, (run.model.config or {}).items()
                changed = {key: value for key, value in given if before.get(key, ...) != value}
                kept["config"] = (real.config or {}) | changed
            run = run.replace(model=real.from_dict(real.to_dict() | kept))
        needed = tuple(self.graph.needed_steps.get(name, ()))
        return dataclasses.replace(self._planner.plan(run), needed_steps=needed)

    def _settled(self, name: str) -> AnyNode:
        """Return a node whose needs are made, with its winner's settings if it is derived."""
        node: Any = self.graph.nodes[name]
        if node.derived and name not in self._derived:
            best = split_reference(node.derived.best)[0]
            winner: Any = self._settled(self._winner_behind(best))
            check_sections(node, self._first_behind(best), winner)
            changes = {path: node.get(path) for path in node.derived.changed}
            self._derived[name] = winner.override(changes)
        return self._derived.get(name) or self.graph.nodes[name]

    def _winner_behind(self, name: str) -> str:
        """Follow choices to their winners, and evaluations to the runs that they have scored."""
        if isinstance(node := self.graph.nodes.get(name), Best):
            choice = self._plans.get(name) or self._final(name)
            return self._winner_behind(cast(Choice, choice).winner)
        model = (node and node.stands_for) or ""
        return self._winner_behind(split_reference(model)[0]) if is_reference(model) else name

    def _first_behind(self, name: str) -> Any:
        """Return the candidate whose settings a derived node holds until there is a winner."""
        node = self.graph.nodes[name]
        path = node.candidates[0] if isinstance(node, Best) else node.stands_for
        return self._first_behind(split_reference(path)[0]) if path else node

    def _check_goes_on(self, name: str, is_early: bool = False) -> None:
        run, nodes = cast(Run, self.graph.nodes[name]), self.graph.nodes
        parent = split_reference(run.references.get("train.init.run", ""))[0]
        if run.derived or run.get("train.init.load") != "state":
            return
        # A parent that was derived passes its winner's settings on.
        derived = nodes[parent].derived if parent in nodes else None
        best = split_reference(derived.best)[0] if derived else parent
        candidates = cast(list[Run], [nodes[one] for one in runs_behind(best, nodes)])
        if len(candidates) > 1 and not (is_early and derived):
            winner = None if is_early else self._winner_behind(parent)
            settled = self._settled(winner) if winner and winner in nodes else None
            check_goes_on(run, parent, candidates, settled if isinstance(settled, Run) else None)

    def _path(self, name: str, setting: str) -> str:
        other, part = split_reference(self._settled(name).references[setting])
        folder, record = self.folders[other], self._records[other]
        if "scored" in record and setting in _MODEL_SETTINGS:
            return self._scored_model(name, setting, other, part)
        if setting == "train.init.run":
            return str(folder.location)
        if is_artifact(record):
            root, files = folder.output, list(output_files(folder, record))
        else:
            made, part = _what_a_run_made(folder, record, part)
            root = folder.location / made
            files = root.paths() if part else []
        is_there = any(f"{file}/".startswith(f"{part}/") for file in files)
        if part and not is_there and not (is_source_path(setting) and glob.has_magic(part)):
            tops = sorted({file.partition("/")[0] for file in files})
            choices = list_choices(part, tops[:30]) if files else "It is empty."
            raise InputError(f"{name}: {setting} is {part} in {other}, which has none. {choices}")
        return str(root / part if part else root)

    def _scored_model(self, name: str, setting: str, evaluation: str, part: str) -> str:
        """Where a model is asked for, an evaluation stands for the one that it has scored."""
        plan = self._plans.get(evaluation)
        plan = self._plans.get(plan.winner) if isinstance(plan, Choice) else plan
        # Its record may be of another run, which came out the same.
        spec = plan.node.to_dict() if plan else self._records[evaluation]["spec"]
        path = relocated(spec["model"], self._site.store)
        if (kept := checkpoint_at(path)) and setting not in ("model", "train.init.run"):
            run = kept[0].record()
            if (export := export_name(kept[1], run["steps"])) in run["exports"]:
                path = str(kept[0].location / export)
        if setting == "train.init.run" and path.endswith("/hf"):
            return path.removesuffix("/hf")
        if setting == "train.init.run" or (checkpoint_at(path) and setting != "model"):
            raise InputError(
                f"{name}: {setting} cannot take {path}, which {evaluation} has scored. Have it "
                "score a finished run, or a step that the run exports."
            )
        return f"{path}/{part}".rstrip("/")

    def _waiting(self, name: str, unmade: list[str]) -> Waiting:
        """Raises what is wrong with it whatever its inputs turn out to be."""
        waiting = dataclasses.replace(self.as_waiting(name), waits_for=tuple(unmade))
        node = waiting.node
        if isinstance(node, Best):
            if unmade:
                self._check_candidates(node)
            return waiting
        if unmade:
            self._check_steps(node)
        if isinstance(node, Artifact):
            artifact = self._previews[name] = self._planner.plan_artifact(node)
            self._check_model(node)
            return dataclasses.replace(waiting, preview=artifact, sized=artifact.node)
        if unmade:
            self._check_goes_on(name, is_early=True)
        preview = self._previews[name] = self._planner.preview(node)
        is_unknown = self.graph.assumed_shapes.get(name) == UNKNOWN_SHAPE.resolved()
        if is_unknown or lacks_inputs(node, "jax", "optimizer"):
            return waiting
        self._check_parent(node)
        endless = self._planner.anchored(node).override({"train.steps": _ANY_LENGTH})
        return dataclasses.replace(
            waiting, preview=preview, sized=preview.run if preview else endless
        )

    def _untokenized(self, name: str, tokens: TokensPlan) -> Waiting:
        endless = tokens.run.override({"train.steps": _ANY_LENGTH})
        return dataclasses.replace(
            self.as_waiting(name), waits_for=(tokens.node.name,), sized=endless, tokenizing=tokens
        )

    def _check_candidates(self, best: Best) -> None:
        """Check the candidates of a `Best` before any of them is trained."""
        for need in needs_of(best):
            check_metric(best, self.graph.nodes.get(need))
        final = {need: self._plans.get(need) for need in needs_of(best)}
        # Apart, since those that wait know a node's output by its name, and the others by content.
        early = {need: self._previews.get(need) for need in final if not final[need]}
        for plans in (final, early):
            runs = {name: one for name, one in plans.items() if isinstance(one, Plan)}
            check_same_sets(best, {n: p for n, p in plans.items() if isinstance(p, ArtifactPlan)})
            check_comparable(
                best, {n: {"spec": p.run.to_dict(), "inputs": p.inputs} for n, p in runs.items()}
            )

    def _check_model(self, node: Artifact) -> None:
        """Refuse a model that the node cannot score or sample, before that model is trained."""
        name = split_reference(node.references.get("model", ""))[0]
        run = self.graph.nodes.get(name)
        if isinstance(run, Run) and run.model.is_custom:
            raise custom_model_error(node, name)

    def _check_steps(self, node: Run | Artifact) -> None:
        """Check, before any training, that each checkpoint that the node reads will be saved."""
        for name, step in steps_read_by(node, self.graph.nodes).items():
            plan = self._plans.get(name) or self._previews.get(name)
            if isinstance(plan, Plan) and not self._record(name):
                shelf = plan.folder.checkpoints if self._looks else None
                check_will_be_saved(node, plan.run, step, shelf)

    def _check_parent(self, run: Run) -> None:
        """Check that the run can start from its parent, before the parent is trained."""
        name = split_reference(run.references.get("train.init.run", ""))[0]
        parent = self.graph.nodes.get(name)
        if isinstance(parent, Run) and name not in self.graph.assumed_shapes:
            check_shape(run, parent.model.resolved().to_dict(), name)


def _is_whole(folder: NodeFolder, record: Record) -> bool:
    if record["state"] != "done":
        return False
    if is_artifact(record):
        return not output_faults(folder, record)
    if record["spec"]["model"].get("architecture") == "custom":
        return bool(folder.checkpoints.steps())
    return "hf" in record["exports"] and not export_faults(folder, record, "hf")


def _what_a_run_made(folder: NodeFolder, record: Record, part: str) -> tuple[str, str]:
    """An export, or a custom model's last checkpoint, and the path within that. Never its logs."""
    first, _, rest = part.partition("/")
    if first in record["exports"]:
        return first, rest
    if "hf" in record["exports"]:
        return "hf", part
    return f"checkpoints/{folder.checkpoints.at(folder.checkpoints.choose(None)).name}", part
