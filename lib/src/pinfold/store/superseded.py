"""Which artifacts nothing needs any more, since a later one has taken their place."""

import contextlib
import datetime
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from pinfold.nodes.registry import class_of_stored
from pinfold.spec.walking import sections_in
from pinfold.store.documents import UnreadableError, digest, read_document, write_document
from pinfold.store.location import Location
from pinfold.store.needs import stored_inputs
from pinfold.store.records import Record
from pinfold.store.runs import Store, is_artifact


def note_current(store: Store, launch: Sequence[object], ids: Mapping[str, str]) -> None:
    """Note the id that a launch has found for each name. After an undo, it is not the newest.

    A later launch replaces these ids only if it has the same description in `launch`.
    """
    file = store.location / "current" / f"{digest(launch)[:32]}.json"
    with contextlib.suppress(OSError, UnreadableError):  # The store may be read-only.
        if ids and not ids.items() <= (noted := _noted_in(file)).items():
            write_document(file, {"ids": noted | dict(ids)})


def current_ids(store: Store) -> set[str]:
    files = (store.location / "current" / name for name in (store.location / "current").names())
    return {node_id for file in files for node_id in _noted_in(file).values()}


def _noted_in(file: Location) -> dict[str, str]:
    document = read_document(file, ["ids"]) if file.name.endswith(".json") else None
    return dict(document["ids"]) if document else {}


def superseded(records: Collection[Record], kept: Collection[str], days: float) -> set[str]:
    """Return the ids of the artifacts that were replaced over `days` ago, and that no node needs.

    An artifact is replaced by a later one with the same experiment, scale and name that comes from
    the same runs. Those in `kept` stay, and so does all that a node which stays has read.
    """
    needs = {r["id"]: {path.id for path in stored_inputs(r).values()} for r in records}
    runs = {record["id"] for record in records if not is_artifact(record)}
    alike: dict[str, list[Record]] = {}
    for record in filter(_can_be_made_again, records):
        origin = sorted(set(_with_ancestors([record["id"]], needs)) & runs)
        key = digest([record.get("experiment"), record.get("scale"), record["name"], origin])
        alike.setdefault(key, []).append(record)
    replaced = set()
    for group in alike.values():
        old = [_ended(record) for record in group if _ended(record) <= time.time() - days * 86_400]
        newest = max(old, default=0)
        replaced |= {record["id"] for record in group if _ended(record) < newest}
    replaced -= set(kept)
    return replaced - set(_with_ancestors(needs.keys() - replaced, needs))


def opens_network(record: Record) -> bool:
    sections = sections_in(class_of_stored(record), record["spec"])
    return any(section.values.get("network") for section in sections)


def _can_be_made_again(record: Record) -> bool:
    """Return whether a node's output may go. Scores are results, and the network may change."""
    is_finished = is_artifact(record) and record["state"] == "done"
    return is_finished and "scored" not in record and not opens_network(record)


def _ended(record: Record) -> float:
    ended = record["attempts"][-1].get("ended") if record["attempts"] else None
    return datetime.datetime.fromisoformat(ended).timestamp() if ended else time.time()


def _with_ancestors(ids: Iterable[str], needs: Mapping[str, set[str]]) -> Iterator[str]:
    waiting, seen = list(ids), set()
    while waiting:
        if (node_id := waiting.pop()) not in seen:
            seen.add(node_id)
            waiting += needs.get(node_id, ())
            yield node_id
