"""A file that grows while a run lasts, on stores that cannot append too."""

import os
import tempfile
from pathlib import Path

from pinfold.store.location import Location


class AppendLog:
    """Append to `path`, and call `publish` to make what is there durable in the store."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._published = -1
        if location.local:
            self.path = location.local
            self.path.parent.mkdir(parents=True, exist_ok=True)
        else:
            self._spool = tempfile.TemporaryDirectory(prefix="pinfold-")
            self.path = Path(self._spool.name, location.name)
            if location.exists():
                self.path.write_bytes(location.read())
        self.path.touch()

    def publish(self) -> None:
        with self.path.open("rb") as file:
            if self._location.local:
                os.fsync(file.fileno())
            elif self.path.stat().st_size != self._published:
                content = file.read()
                self._location.write(content)
                self._published = len(content)
