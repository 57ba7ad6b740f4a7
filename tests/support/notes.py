"""A way for a guarded function to leave a note in a test's folder, which it may not write."""

import json
import os
import socket
import sys
import threading

_LISTENER = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
# The guard leaves open the sockets that have no path, which only Linux has.
_ADDRESS = f"\0pinfold-tests-{os.getpid()}"
NOTE = f"""
def note(file, line=""):
    import json, socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
        out.bind("")
        out.sendto(json.dumps([str(file), line]).encode(), {_ADDRESS!r})
        out.recv(1)
"""
"""The source of a function that adds a line to a file, and returns once it is there."""


def _serve():
    while True:
        message, sender = _LISTENER.recvfrom(2**16)
        file, line = json.loads(message)
        try:
            with open(file, "a") as out:
                print(line, file=out)
            _LISTENER.sendto(b".", sender)
        except OSError:  # Its test has ended, or has killed it.
            pass


if sys.platform == "linux":
    _LISTENER.bind(_ADDRESS)
    threading.Thread(target=_serve, daemon=True).start()
