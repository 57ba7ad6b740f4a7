"""A relay in front of a real S3 server, which sees each request's first lines."""

import contextlib
import re
import socket
import threading

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n(.*?)\r\n\r\n", re.DOTALL)


class Relay:
    def __init__(self, target_port):
        self.requests = []
        """Method, host and path."""
        self.before = lambda method, path: None
        """Called for each request. If it returns bytes, they are the answer."""
        self._target = target_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._server.accept()[0]:
                try:
                    server = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_request):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if is_request and (match := _REQUEST.match(data)):
                    host = re.search(rb"(?im)^host: (\S+)", match[3])[1].decode()
                    self.requests.append((match[1].decode(), host, match[2].decode()))
                    if answer := self.before(match[1].decode(), match[2].decode()):
                        source.sendall(answer)
                        break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
