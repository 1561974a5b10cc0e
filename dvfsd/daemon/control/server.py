"""The control socket: anyone on the node may ask for the status, and only its owner or root for more.

There are three sockets, which take the same messages. One is public. One is for the group that may read the
private parts of the status. One is for the daemon's owner alone, so that other users cannot fill its queue.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from dvfsd.base.access import restrict
from dvfsd.base.errors import DvfsdError, reportable
from dvfsd.base.paths import is_still
from dvfsd.daemon.control.protocol import Envelope, Request, StatusRequest, decode, encode
from dvfsd.daemon.control.wire import (
    GROUP_SOCKET_NAME,
    OWNER_SOCKET_NAME,
    SOCKET_NAME,
    Peer,
    peer_of,
    read_line,
    socket_address,
)

MAX_REQUEST_BYTES = 65536  # A hold that names 64 GPUs by UUID takes 3 KiB.
CLIENT_DEADLINE_S = 2.0  # A client has this long to send its request, and as long again to take the reply.
# The group's socket starts private, and `restrict` then opens it to the group.
MODES = {OWNER_SOCKET_NAME: 0o600, GROUP_SOCKET_NAME: 0o600, SOCKET_NAME: 0o666}
# Each socket serves this many connections at once from root and the daemon's user. They have these places on
# the public socket too, so that other users cannot take them all from a program that knows only that socket.
TRUSTED_PLACES = 64
PUBLIC_PLACES = 16  # Each socket serves this many connections at once from all other users.
ACCEPT_RETRY_S = 0.1  # Without a pause, a process that is out of file descriptors would spin.

Handler = Callable[[Request, Peer], Struct]


class ControlSockets:
    """The caller has the instance lock, so any other socket in the directory is a dead one."""

    def __init__(self, directory: Path, handle: Handler) -> None:
        self._directory = directory
        self._modes = {directory / name: mode for name, mode in MODES.items()}
        self._handle = handle
        self._listeners: dict[Path, tuple[socket.socket, os.stat_result]] = {}

    def serve(self) -> bool:
        """Create each socket that is not there, or no longer. Returns whether any was missing."""
        missing = [path for path in self._modes if not self._is_ours(path)]
        for path in missing:
            self._close(path)
            try:
                self._listen(path, self._modes[path])
            except OSError as error:
                raise DvfsdError(
                    f"cannot create {path}: {error.strerror}. Make {self._directory} writable."
                ) from error
        return bool(missing)

    def close(self) -> None:
        for path in list(self._listeners):
            self._close(path)

    def _is_ours(self, path: Path) -> bool:
        return path in self._listeners and is_still(path, self._listeners[path][1])

    def _listen(self, path: Path, mode: int) -> None:
        for_group = path.name == GROUP_SOCKET_NAME
        with ExitStack() as on_failure, socket_address(path) as address:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            path.unlink(missing_ok=True)
            listener.bind(address)
            path.chmod(mode)
            if for_group:
                restrict(path)
            listener.listen(socket.SOMAXCONN)
            self._listeners[path] = listener, path.lstat()
            on_failure.pop_all()
        threading.Thread(
            target=_accept, args=(listener, self._handle, for_group), name="socket", daemon=True
        ).start()

    def _close(self, path: Path) -> None:
        if self._is_ours(path):
            with suppress(OSError):  # In a read-only directory it stays, and refuses every caller.
                path.unlink()
        if path in self._listeners:
            with self._listeners.pop(path)[0] as listener:
                listener.shutdown(socket.SHUT_RDWR)  # This ends an accept that is waiting; closing would not.


@contextmanager
def control_socket(directory: Path, handle: Handler) -> Iterator[ControlSockets]:
    with closing(ControlSockets(directory, handle)) as sockets:
        sockets.serve()
        yield sockets


def _accept(listener: socket.socket, handle: Handler, for_group: bool) -> None:
    # These count the free connections, keyed by whether the peer is root or the daemon's own user.
    places = {True: threading.Semaphore(TRUSTED_PLACES), False: threading.Semaphore(PUBLIC_PLACES)}
    while listener.fileno() >= 0:
        try:
            connection, _ = listener.accept()
        except OSError:
            time.sleep(ACCEPT_RETRY_S)
            continue
        peer = peer_of(connection)._replace(in_group=for_group)
        if (place := places[peer.trusted]).acquire(blocking=False):
            threading.Thread(target=_attend, args=(connection, peer, handle, place), daemon=True).start()
        else:
            connection.close()


def _attend(connection: socket.socket, peer: Peer, handle: Handler, place: threading.Semaphore) -> None:
    try:
        with connection, suppress(OSError):  # A client that stalls or leaves is owed nothing.
            reply = encode(_answer(connection, peer, handle))
            connection.settimeout(CLIENT_DEADLINE_S)
            connection.sendall(reply)
    finally:
        place.release()


def _answer(connection: socket.socket, peer: Peer, handle: Handler) -> Struct | DvfsdError:
    try:
        line = read_line(connection, MAX_REQUEST_BYTES, time.monotonic() + CLIENT_DEADLINE_S)
    except DvfsdError as error:
        return error
    try:
        if (request := decode(line, Envelope[Request]).body) is None:
            raise DvfsdError("the control message has no body.")
        if not (peer.trusted or isinstance(request, StatusRequest)):
            raise DvfsdError("only root or the daemon's own user may change anything. Use sudo.")
        return handle(request, peer)
    except Exception as error:
        return reportable(error)
