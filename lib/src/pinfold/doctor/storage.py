"""Checking that a store does what a run needs of it."""

import os
import time
import uuid

from pinfold.doctor.check import Figures, Setting, median_seconds, require
from pinfold.store.credentials import credentials_problem
from pinfold.store.runs import Store

_PROBE_BYTES = 2**26


def check_store(setting: Setting) -> Figures:
    url = setting.store or str(setting.scratch)
    require(not (problem := credentials_problem(url)), problem or "")
    store = Store.open(url)
    store.check_writable()
    folder, content = store.location / f".probe-{uuid.uuid4().hex}", os.urandom(_PROBE_BYTES)
    try:
        made = [(folder / "claim").create(word) for word in (b"first", b"second")]
        require(made == [True, False], "It lets two writers create one file, so claims would fail.")
        started = time.perf_counter()
        (folder / "large").write(content)
        written = time.perf_counter()
        require((folder / "large").read() == content, "A file came back changed.")
        read = time.perf_counter()
        require(folder.names() == ["claim", "large"], "A listing lacks what was just written.")
        return {
            "store": setting.store or "a temporary folder",
            "write_mb_per_second": round(_PROBE_BYTES / (written - started) / 1e6),
            "read_mb_per_second": round(_PROBE_BYTES / (read - written) / 1e6),
            "request_seconds": median_seconds((folder / "claim").read),
        }
    finally:
        folder.remove()
