"""The samples and scores that a model has finished, kept in a store so that none is made twice."""

import contextlib
import hashlib
import json
import logging
import sqlite3
import threading
from typing import Any

from pinfold.store.location import Location

JOURNALS = "journals"
"""The folder of a store's cache that has the journals."""
_FLUSH_SECONDS = 10.0
"""The longest that a result waits for later ones. A worker that is killed loses what is waiting."""
_log = logging.getLogger(__name__)


class Journal:
    """Results by key, in a folder to which any number of workers add files.

    Each file is named by its content.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._waiting: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._found = self._added = 0
        # With no name, SQLite spills to a temporary file, so memory does not grow with the set.
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE results (key TEXT PRIMARY KEY, result TEXT)")
        for name in sorted(folder.names()):
            if name.endswith(".json"):
                rows = ((key, json.dumps(result)) for key, result in self._read(name).items())
                self._index.executemany("INSERT OR IGNORE INTO results VALUES (?, ?)", rows)

    def get(self, key: str) -> Any:
        """Return the result that was there when the journal was opened, or None."""
        row = self._index.execute("SELECT result FROM results WHERE key = ?", [key]).fetchone()
        self._found += bool(row)
        return row and json.loads(row[0])

    def add(self, key: str, result: Any) -> None:
        with self._lock:
            self._waiting[key] = result
            self._added += 1
            if not self._timer:  # The next result may be minutes away, so it cannot be awaited.
                self._timer = threading.Timer(_FLUSH_SECONDS, self._flush_if_possible)
                self._timer.daemon = True
                self._timer.start()

    def describe(self) -> str:
        return f"Samples or blocks of rows: {self._added:,} made, {self._found:,} made before"

    def flush(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            if self._waiting:
                content = json.dumps(self._waiting, separators=(",", ":")).encode()
                (self._folder / _name_of(content)).write(content)
            self._waiting = {}

    def _flush_if_possible(self) -> None:
        with contextlib.suppress(OSError):  # The results stay, for the caller's own last flush.
            self.flush()

    def _read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):  # `gc` may have removed it.
            if _name_of(content := (self._folder / name).read()) == name:
                return dict(json.loads(content))
            _log.warning("%s is damaged, so its rows are made again.", self._folder / name)
        return {}


def _name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.json"
