"""Finding the checkpoint that a run starts from, and checking that it suits the run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.training import Init
from pinfold.objectives.base import objective_of
from pinfold.spec.errors import InputError
from pinfold.store.outputs import StoredPath
from pinfold.store.records import Lineage, Record
from pinfold.store.runs import NodeFolder, Store, is_artifact


@dataclass(frozen=True)
class Parent:
    init: Init
    """The `train.init` setting, with the parent run's full path and the step filled in."""
    id: str
    name: str
    weights_sha256: str

    @property
    def digest(self) -> str:
        """The hash of the parent's weights, with the parent's id if its whole state is loaded.

        The rest of a state is fixed by the run that made it.
        """
        return self.weights_sha256 + (f"-{self.id}" if self.init.load == "state" else "")

    def protect(self, child_id: str) -> None:
        """Keep the checkpoint from being pruned. A parent that we cannot write to is left alone."""
        shelf = NodeFolder.open(self.init.run).checkpoints
        with contextlib.suppress(OSError):
            shelf.protect(self.init.step or 0, child_id)

    def describe(self) -> Lineage:
        return {
            "id": self.id,
            "name": self.name,
            "weights_sha256": self.weights_sha256,
            "path": self.init.run,
            "step": self.init.step,
            "load": self.init.load,
        }


def find_parent(run: Run, init: Init, store: Store, inputs: Mapping[str, str]) -> Parent:
    folder = store.find(init.run)
    record = folder.read_record()
    if record is None or is_artifact(record):
        raise InputError(f"train.init: there is no run at {folder.location}. Give its path or id.")
    if init.step is None and record["state"] not in ("done", "diverged"):
        kept = ", ".join(map(str, folder.checkpoints.steps()))
        raise InputError(
            f"train.init: {record['name']} has not finished, so its last checkpoint will change. "
            f"Set train.init.step. Choose from: {kept}."
        )
    step = folder.checkpoints.choose(init.step)
    parent = Run.from_dict(record["spec"])
    if parent.engine_name != run.engine_name:
        raise InputError(
            f"train.init: torch and Levanter cannot load each other's checkpoints, and "
            f"{record['name']} was trained with the other."
        )
    check_shape(run, record["spec"]["model"], record["name"])
    added = (parent.data.special_tokens, run.data.special_tokens)
    is_same = record["inputs"]["tokenizer"] == inputs["tokenizer"] and added[0] == added[1]
    # Another experiment can reach only the parent's export, which has its added tokens already.
    export = StoredPath.parse(run.data.tokenizer or "")
    is_exported = export and export.id == record["id"] and added[1] in (None, added[0])
    if not (is_same or is_exported):
        raise InputError(
            f"train.init: {record['name']} was trained with another tokenizer, "
            f"{record['spec']['data']['tokenizer']}. Set data.tokenizer and data.special_tokens "
            "to that run's."
        )
    _check_adapters(run, parent, init, record, inputs, folder)
    if init.load == "state" and step >= run.train.total_steps:
        raise InputError(
            f"train.init.load=state goes on from step {step}, but the run ends at step "
            f"{run.train.total_steps}. Raise train.steps, or load only the weights."
        )
    resolved = init.replace(run=str(folder.location), step=step)
    return Parent(resolved, record["id"], record["name"], folder.checkpoints.weights_sha256(step))


def check_shape(run: Run, theirs: Mapping[str, object], parent: str) -> None:
    model = run.model.resolved().to_dict()
    shapes = [
        key for key in model if not key.startswith(("rope", "norm", "weights", "sliding", "config"))
    ]
    if unequal := [key for key in shapes if theirs.get(key) != model[key]]:
        listed = ", ".join(f"model.{key}={theirs.get(key)}" for key in unequal)
        raise InputError(f"train.init: {parent} is another shape. It has {listed}.")


def _check_adapters(
    run: Run, parent: Run, init: Init, record: Record, inputs: Mapping[str, str], folder: NodeFolder
) -> None:
    """Refuse a parent whose adapter, or whose state if that is loaded, does not suit the run.

    A LoRA run's checkpoint holds the adapter alone, and suits only the weights under it.
    """
    parent_setup, run_setup = _adapted(parent, record["inputs"]), _adapted(run, inputs)
    if (parent_setup[0] or run_setup[0]) and parent_setup != run_setup:
        raise InputError(
            f"train.init: {record['name']} has another adapter, or other weights under it. To "
            f"start from its model, set model.weights={folder.location}/hf instead."
        )
    if init.load == "state":
        objective_of(run).check_going_on(record, parent_setup == run_setup)
        if _stateful(parent) != _stateful(run):
            raise InputError(
                f"train.init.load=state would take the state of another optimizer from "
                f"{record['name']}. Load only the weights."
            )


def _adapted(run: Run, inputs: Mapping[str, str]) -> list[object]:
    """Return the shape of a run's adapter, and what identifies the weights under it."""
    lora = run.adapter and run.adapter.resolved().replace(dropout=None)
    return [lora, inputs.get("weights") or run.train.seed]


def _stateful(run: Run) -> list[object]:
    """Return the settings that decide the layout of a run's optimizer state."""
    settings = ("function", "groups", "skip_outliers")
    return [type(run.optimizer), *(run.get(f"optimizer.{name}") for name in settings)]
