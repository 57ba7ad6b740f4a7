"""A map's function in its guarded process, which forks for each part so that no state carries over.

The pool's process reads the source, which may need the network, and sends the rows in batches.
"""

import ast
import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from pinfold.guard import children, guarding
from pinfold.guard.order import seed_generators
from pinfold.guard.policy import Policy
from pinfold.nodes.map.work.frames import Framer, batch_in
from pinfold.nodes.map.work.map_rows import mapped_lines
from pinfold.runner.calling import reporting_errors, require_no_children
from pinfold.runner.order import FunctionOrder
from pinfold.spec import python_source
from pinfold.spec.loading import load_function

_BUFFER_BYTES = 2**20


def map_parts(order: FunctionOrder, connection: Connection) -> None:
    policy: Policy = order.policy  # type: ignore[assignment]
    _import_libraries(Path(order.code))
    libraries_files = guarding.own_files(policy)
    while True:
        key, outputs, has_batches = connection.recv()
        # Python warns of our one other thread, which holds no lock.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            child = os.fork()
        if not child:
            _map_part(order, key, outputs, has_batches, connection)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        guarding.start_afresh(policy, libraries_files)
        connection.send(("ended", code))


def _import_libraries(code: Path) -> None:
    """Import the packages that the modules name, once for all parts, where a fork is then safe."""
    trees = {file.stem: ast.parse(file.read_bytes()) for file in code.glob("*.py")}
    # The lab's packages lie there too, and start afresh for each part as the modules do.
    own = {path.name.partition(".")[0] for path in code.iterdir()}
    # A module may set an environment variable for a library that it has yet to import.
    if sys.platform == "linux" and not any(map(python_source.sets_variables, trees.values())):
        for tree in trees.values():
            for name in python_source.imported_names(tree):
                if name.partition(".")[0] not in own:
                    with contextlib.suppress(Exception):  # It fails again where it is needed.
                        importlib.import_module(name)


def _map_part(
    order: FunctionOrder, key: str, outputs: list[str], has_batches: bool, connection: Connection
) -> NoReturn:
    lines, taken, read, written = io.BytesIO(), 0, 0, 0
    framer = Framer(outputs, has_batches) if outputs or has_batches else None

    def send(kind: str, **more: Any) -> None:
        connection.send((kind, {"lines": lines.getvalue(), "taken": taken, **more}))
        lines.seek(0)
        lines.truncate()

    def rows() -> Iterator[Any]:
        nonlocal taken, read
        while True:
            send("more")
            if not (batch := connection.recv()):
                return
            for item in map(batch_in, batch) if has_batches else batch:
                taken += 1
                read += item.num_rows if has_batches else 1
                yield item

    children.adopt_orphans()
    with reporting_errors(order, connection):
        try:
            seed_generators("0")
            function = load_function(order.call)
            seed_generators(key)
            returned = function(rows())
            for line in framer.frames(returned) if framer else mapped_lines(returned):
                lines.write(line)
                written += 1
                if lines.tell() > _BUFFER_BYTES:
                    send("lines")
            require_no_children()
        finally:
            facts = {"read": read, "rows": written, "guard": guarding.report()}
            send("lines", facts=facts | (framer.facts if framer else {}))
        connection.send(("done", None))
    os._exit(0)
