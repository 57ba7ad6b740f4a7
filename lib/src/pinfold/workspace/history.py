"""The verb `history`, which lists an experiment's launches, and shows or restores their code."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.analysis.launches import LaunchSummary, code_diff, history_text, summarize_launches
from pinfold.analysis.tables import short_path
from pinfold.graph.context import LaunchContext
from pinfold.project.project import Project
from pinfold.project.snapshots import place_of, write_code
from pinfold.spec.errors import InputError, brief
from pinfold.store.launches import LaunchStart, Ledger, StoredLaunch
from pinfold.workspace.recording import Recorder
from pinfold.workspace.result import Result
from pinfold.workspace.selection import Selection

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, repr=False)
class LaunchHistory(Result):
    launches: list[LaunchSummary]
    """The launches from the first to the latest."""


@dataclass(frozen=True, kw_only=True, repr=False)
class LaunchDiff(Result):
    launch: str
    diff: str


@dataclass(frozen=True, kw_only=True, repr=False)
class RestoredCode(Result):
    launch: str
    folder: str
    written: list[str]
    saved_as: str | None
    """The entry that holds the files as they were before, if any were replaced."""


def history(
    experiment: str = ".",
    *,
    store: str | None = None,
    cluster: str | None = None,
    diff: str | None = None,
    restore: str | None = None,
    to: str | None = None,
) -> LaunchHistory | LaunchDiff | RestoredCode:
    """List an experiment's launches, each with its note, changes, result and cost.

    `diff` shows how one launch changed the code, and `restore` puts its code back, or writes it
    into the new folder `to`. Both take an id, the start of one, or a launch's whole note.
    """
    if diff is not None and restore is not None:
        raise InputError("Give either --diff or --restore.")
    if to is not None and restore is None:
        raise InputError("--to goes with --restore.")
    context = LaunchContext.open(Project.find(experiment), cluster or "local", store, {})
    context.check_store()
    ledger, launches = Ledger(context.store), _launches_in(context)
    if restore is not None:
        return _restore(context, launches[_position_of(restore, launches)].start, to)
    if diff is not None:
        *earlier, launch = launches[: _position_of(diff, launches) + 1]
        before = [other.start["code"] for other in earlier if other.start["verb"] != "restore"]
        old = before[-1] if before else {}
        text = "\n".join(code_diff(old, launch.start["code"], ledger.read_code))
        return LaunchDiff(launch=launch.start["id"], diff=text, text=text or "No file changed.")
    folders = context.store.folders() if launches else []
    summaries = summarize_launches(launches, {f.location.name: f.status() for f in folders})
    where = short_path(str(context.store.location))
    empty = (
        f"{where} has no launch of {context.project.name}. Name another with --store or --cluster."
    )
    return LaunchHistory(launches=summaries, text=history_text(summaries) or empty)


def _launches_in(context: LaunchContext) -> list[StoredLaunch]:
    launches = []
    for launch in Ledger(context.store).launches():
        if not isinstance(launch, StoredLaunch):
            _log.warning("warning: a launch is left out. %s", launch)
        elif launch.start["experiment"] == context.project.name:
            launches.append(launch)
    return sorted(launches, key=lambda launch: (launch.start["started"], launch.start["id"]))


def _position_of(wanted: str, launches: Sequence[StoredLaunch]) -> int:
    """Find the latest launch with this note, or else the one whose id starts so."""
    starts, text = [launch.start for launch in launches], wanted.strip()
    if noted := [n for n, start in enumerate(starts) if start["note"] == text]:
        return noted[-1]
    matching = [n for n, start in enumerate(starts) if start["id"].startswith(text.lower())]
    if not text or len(matching) != 1:
        how_many = "several launches" if text and matching else "no launch"
        raise InputError(
            f"{brief(wanted)} names {how_many}. Give an id or a whole note from `pinfold history`."
        )
    return matching[0]


def _restore(context: LaunchContext, start: LaunchStart, to: str | None) -> RestoredCode:
    ledger = Ledger(context.store)
    files = {name: ledger.read_code(sha256) for name, sha256 in start["code"].items()}
    folder, saved_as = context.project.folder, None
    if to is not None:
        folder = Path(to).expanduser().absolute()
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"--to takes a new or empty folder, and {to} is neither.")
    places = {name: place_of(folder, name) for name in files}
    current = {name: place.read_bytes() for name, place in places.items() if place.is_file()}
    changed = {name: content for name, content in files.items() if current.get(name) != content}
    if to is None and changed:
        context.project.require_unfrozen()
        saved_as = _save(context, start["id"], current, changed)
    write_code(folder, changed)
    lines = [
        f"Restored {', '.join(changed)} from {start['id']}, in {short_path(str(folder))}."
        if changed
        else f"The code is already that of {start['id']}."
    ]
    if saved_as:
        lines.append(f"To undo that: pinfold history {context.project.name} --restore {saved_as}")
    if start["withheld"]:
        lines.append(
            f"No copy was kept of {', '.join(start['withheld'])}, which may have held a secret."
        )
    if start["harness"].get("dirty"):
        lines.append("That launch used a working copy of the harness, which is not restored.")
    return RestoredCode(
        launch=start["id"],
        folder=str(folder),
        written=list(changed),
        saved_as=saved_as,
        text="\n".join(lines),
    )


def _save(
    context: LaunchContext,
    restored: str,
    current: Mapping[str, bytes],
    changed: Mapping[str, bytes],
) -> str:
    """Enter today's files into the ledger, so that replacing them loses nothing."""
    note = f"The code as it was before {restored} was restored."
    recorder = Recorder(context, Selection(nodes=(), arguments=()), "restore", note)
    if at_risk := [name for name in recorder.start(current) if name in changed]:
        raise InputError(
            f"{at_risk[0]} holds a secret, so it cannot be saved before it is replaced. Take the "
            "secret out, or restore into another folder with --to."
        )
    return recorder.id
