"""The read-only HTTP server for metrics.

The standard library's servers give each client a thread and let it send megabytes of headers, so idle
clients could exhaust a root daemon. Here one thread serves them all, and never waits for any of them.
"""

import errno
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.config.values import split_listen
from dvfsd.engine.snapshot import Snapshot
from dvfsd.exporter.metrics import render

# A newcomer displaces the oldest client, so those who only hold a connection cannot keep a scraper out.
MAX_CLIENTS = 64
# A client is dropped after this long, which is when Prometheus gives up by default.
CLIENT_DEADLINE_S = 10.0
# A scrape's request is some 300 bytes; this leaves room for a browser's cookies and a proxy's token.
MAX_REQUEST_BYTES = 16384
# Without a pause, a process that is out of file descriptors would spin on the waiting connection.
ACCEPT_RETRY_S = 0.1

_BIND_FIXES = {
    errno.EADDRINUSE: "Stop the program that uses that port (another dvfsd?), or set `listen` to a free one.",
    errno.EACCES: "Set `listen` to a port above 1023.",
}

log = logging.getLogger(__name__)


class _Client(Struct):
    deadline_s: float
    request: bytes = b""
    unsent: memoryview | None = None


class MetricsServer:
    def __init__(self, listen: str, latest: Callable[[], Snapshot]) -> None:
        self._latest = latest
        self._rendered: tuple[Snapshot, bytes] | None = None
        self._clients: dict[socket.socket, _Client] = {}  # The oldest is first.
        self._listener = _bind(listen)
        host, port = self._listener.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.url = f"http://{self.address}/metrics"
        # Closing `_stop` makes `_stopped` readable, which wakes the thread and ends it.
        self._stopped, self._stop = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.close()
        self._thread.join()

    def _serve(self) -> None:
        with self._selector, self._listener, self._stopped:
            while self._stopped not in (ready := self._wait()):
                for connection in [each for each in self._clients if each in ready]:
                    self._attend(connection)
                if self._listener in ready:
                    self._accept()
            for connection in list(self._clients):
                self._drop(connection)

    def _wait(self) -> set[object]:
        now_s = time.monotonic()
        for connection in [each for each, client in self._clients.items() if client.deadline_s <= now_s]:
            self._drop(connection)
        timeout_s = min((client.deadline_s - now_s for client in self._clients.values()), default=None)
        return {key.fileobj for key, _ in self._selector.select(timeout_s)}

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(ACCEPT_RETRY_S)
            return
        if len(self._clients) >= MAX_CLIENTS:
            self._drop(next(iter(self._clients)))
        connection.setblocking(False)
        self._clients[connection] = _Client(time.monotonic() + CLIENT_DEADLINE_S)
        self._selector.register(connection, selectors.EVENT_READ)

    def _attend(self, connection: socket.socket) -> None:
        client = self._clients[connection]
        try:
            if client.unsent is None:
                finished = not self._receive(connection, client)
            else:
                client.unsent = client.unsent[connection.send(client.unsent) :]
                finished = not client.unsent
        except OSError:
            finished = True
        if finished:
            self._drop(connection)

    def _receive(self, connection: socket.socket, client: _Client) -> bool:
        """Take more of a request, and prepare the answer once it is whole. False if the client has left."""
        received = connection.recv(MAX_REQUEST_BYTES)
        client.request += received
        # A blank line ends the headers. Any body is ignored.
        if b"\n\n" in client.request.replace(b"\r", b""):
            client.unsent = memoryview(self._answer(client.request))
        elif len(client.request) > MAX_REQUEST_BYTES:
            client.unsent = memoryview(_response(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE))
        if client.unsent:
            self._selector.modify(connection, selectors.EVENT_WRITE)
        return bool(received)

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._clients[connection]
        connection.close()

    def _answer(self, request: bytes) -> bytes:
        match request.partition(b"\n")[0].split():
            case [b"GET" | b"HEAD" as method, target, _]:
                return self._page(target.partition(b"?")[0], head_only=method == b"HEAD")
            case [_, _, _]:
                return _response(HTTPStatus.METHOD_NOT_ALLOWED)
            case _:
                return _response(HTTPStatus.BAD_REQUEST)

    def _page(self, path: bytes, *, head_only: bool) -> bytes:
        if path == b"/healthz":
            # A liveness probe restarts the daemon if this fails. That mends no card, driver or configuration,
            # so only a stalled loop counts.
            if self._latest().health.stalled:
                return _response(
                    HTTPStatus.SERVICE_UNAVAILABLE, b"the loop has stalled\n", head_only=head_only
                )
            return _response(HTTPStatus.OK, b"ok\n", head_only=head_only)
        if path != b"/metrics":
            status = HTTPStatus.OK if path == b"/" else HTTPStatus.NOT_FOUND
            return _response(status, b"# dvfsd serves its metrics at /metrics\n", head_only=head_only)
        try:
            snapshot = self._latest()
            if self._rendered is None or self._rendered[0] is not snapshot:
                self._rendered = (snapshot, render(snapshot))
        except Exception:  # One bad snapshot must not end the thread, and monitoring with it.
            log.exception("cannot render the metrics")
            return _response(HTTPStatus.INTERNAL_SERVER_ERROR, head_only=head_only)
        return _response(HTTPStatus.OK, self._rendered[1], head_only=head_only)


def _response(status: HTTPStatus, body: bytes = b"", *, head_only: bool = False) -> bytes:
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\n"
        "X-Content-Type-Options: nosniff\r\n"
        "Allow: GET, HEAD\r\n"
        "Connection: close\r\n\r\n"
    )
    return head.encode() + (b"" if head_only else body)


def _bind(listen: str) -> socket.socket:
    host, port = split_listen(listen)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        fix = _BIND_FIXES.get(error.errno or 0, "Set `listen` to an address of this node.")
        # `create_server` appends " (while attempting to bind on address ...)", which the message has already.
        cause = str(error.strerror).partition(" (while")[0]
        raise DvfsdError(f"cannot serve metrics at {listen}: {cause}. {fix}") from error
    listener.setblocking(False)
    return listener
