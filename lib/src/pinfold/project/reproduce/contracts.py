"""Driving an experiment in its own environment, through its stable interfaces alone.

Its harness may be years older than this one, so only `launch.py`'s fixed options, its JSON,
`record.json` and `metrics.jsonl` are used.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pinfold.project.reproduce.results import Outcome, read_outcome, scores_among
from pinfold.spec.components import is_built_in
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.damage import require_whole_curve
from pinfold.store.documents import Document, damaged
from pinfold.store.leases import empty_cache
from pinfold.store.location import Location
from pinfold.store.metrics import describe_gaps
from pinfold.store.outputs import output_files
from pinfold.store.runs import FINAL_STATES, NodeFolder
from pinfold.tools import uv


def launch(
    folder: Path,
    *arguments: str,
    show_progress: bool = False,
    variables: Mapping[str, str] | None = None,
) -> list[Document]:
    """Run `uv run launch.py`, and return the `runs` in its JSON output."""
    return list(ask(folder, *arguments, show_progress=show_progress, variables=variables)["runs"])


def ask(
    folder: Path,
    *arguments: str,
    show_progress: bool = False,
    variables: Mapping[str, str] | None = None,
) -> Document:
    """Run `uv run launch.py`, and return all of its JSON output."""
    command = ["run", "--quiet", "--no-compile-bytecode", "launch.py", *arguments, "--json"]
    # Committed results are a CPU's, and a GPU's packages are gigabytes that a check need not bring.
    variables = {"JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS") or "cpu", **(variables or {})}
    result = uv(folder, *command, show_progress=show_progress, variables=variables)
    return answer_of(result, folder.name)


def answer_of(result: subprocess.CompletedProcess[str], what: str) -> Document:
    try:
        answer = json.loads(result.stdout)
    except ValueError:
        answer = {"error": (result.stderr or "").strip() or "see its output above."}
    if "runs" not in answer:
        kind = InputError if result.returncode == 2 and result.stdout else PinfoldError
        raise kind(f"{what} did not launch: {answer.get('error')}")
    return dict(answer)


class Trained(NamedTuple):
    outcomes: list[Outcome]
    ids: dict[str, str]
    """The id of every node that has a job, by name."""
    outputs: dict[str, object]
    """The files' hashes and the metrics of each artifact of the experiment's own code, by name."""


def train(folder: Path, scale: str, own_store: bool = False) -> Trained:
    """Train one scale afresh in a scratch store, or in the experiment's, reusing finished runs."""
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch, empty_cache() as variables:
        store = [] if own_store else ["--store", scratch]
        try:
            answer = ask(folder, "--scale", scale, *store, show_progress=True, variables=variables)
        except InputError as error:
            raise PinfoldError(str(error)) from None
        runs = answer["runs"]
        for node in [*answer.get("artifacts", ()), *runs]:
            if node["state"] not in FINAL_STATES:
                why = node.get("message") or ""
                raise PinfoldError(
                    f"{folder.name}: {node['name']} is {node['state']}. {why}".strip()
                )
        for run in runs:
            _require_undamaged(NodeFolder(Location.parse(run["path"])))
        outcomes = [read_outcome(NodeFolder.open(r["path"])) | {"name": r["name"]} for r in runs]
        built = [node for node in answer.get("artifacts", ()) if node["kind"] == "function"]
        outputs = {node["name"]: _own_output(node["path"]) for node in built}
        return Trained(
            outcomes + scores_among(built),
            {node["name"]: node["id"] for node in [*built, *runs]},
            {name: output for name, output in outputs.items() if output},
        )


def _own_output(path: str) -> object:
    record = (folder := NodeFolder.open(path.removesuffix("/out"))).record()
    if is_built_in(record["spec"]["function"]):
        return None
    hashes = {name: file["sha256"] for name, file in output_files(folder, record).items()}
    return hashes, record["final"]


def _require_undamaged(folder: NodeFolder) -> None:
    """Raise if a finished run's curve has been damaged since, because it may be committed next."""
    record = folder.record()
    require_whole_curve(folder, record)
    if (curve := record.get("curve")) and curve["gaps"]:
        raise damaged(folder.metrics, describe_gaps(curve["gaps"]))
