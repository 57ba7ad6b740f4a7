"""A way for a guarded function to leave a note in a test's folder, which it may not write."""

import json
import os
import socket
import sys
import threading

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


def listen(network=None):
    """Take notes from our own network namespace, or from the one that this file stands for."""
    threading.Thread(target=_serve, args=(network,), daemon=True).start()


def _serve(network):
    if network:
        with open(network) as namespace:
            os.setns(namespace, os.CLONE_NEWNET)  # For this thread alone.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(_ADDRESS)
    while True:
        message, sender = listener.recvfrom(2**16)
        file, line = json.loads(message)
        try:
            with open(file, "a") as out:
                print(line, file=out)
            listener.sendto(b".", sender)
        except OSError:  # Its test has ended, or has killed it.
            pass


if sys.platform == "linux":
    listen()
