"""What a fork server and its clients say to each other, over Unix sockets.

A client sends a request with five descriptors: a socket for the replies, then the new process's
standard input, output and error, and its channel. The server replies with the process's id, and
later with its exit code.
"""

import os
import socket
import struct
import sys

CHANNEL_VARIABLE = "PINFOLD_CHANNEL"
"""The environment variable that names the descriptor from which a new process reads its work."""
SERVER_VARIABLE = "PINFOLD_FORK_SERVER"
"""The environment variable that makes a program a fork server. It holds `Settings` as JSON."""
DESCRIPTORS = 5
"""The most file descriptors that a request to a fork server can carry."""
MOST_BYTES = 2**16
"""The size of the largest request. A process that needs more is started without the server."""
NUMBER = struct.Struct("=i")
ADDRESS_PREFIX = "\0pinfold-fork-server-"
"""The address prefix, in Linux's abstract namespace, of a server that outlives its client."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return connected sockets that keep messages apart, where the platform has such sockets."""
    kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM
    return socket.socketpair(socket.AF_UNIX, kind)


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer runs as this user. An abstract address has no permissions."""
    if sys.platform != "linux":
        return False
    credentials = struct.Struct("=iII")
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(peer)[1] == os.geteuid())
