"""The control socket: anyone on the node may ask for the status, and only its owner or root for more."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from dvfsd.daemon.control.protocol import Envelope, Request, StatusRequest, decode, encode
from dvfsd.daemon.control.wire import SOCKET_NAME, Peer, peer_of, read_line, socket_address
from dvfsd.errors import DvfsdError

MAX_REQUEST_BYTES = 65536  # A hold that names 64 GPUs by UUID takes 3 KiB.
CLIENT_DEADLINE_S = 2.0  # For sending a request, and again for taking the reply.
# Root has places of its own, so that no number of users can keep a prolog or a hold out.
TRUSTED_PLACES = 64
PUBLIC_PLACES = 16
ACCEPT_RETRY_S = 0.1  # Without a pause, a process that is out of file descriptors would spin.

Handler = Callable[[Request, Peer], Struct]


@contextmanager
def control_socket(directory: Path, handle: Handler) -> Iterator[None]:
    """Serve until the block ends. The caller has the instance lock, so an old socket is a dead one."""
    path = directory / SOCKET_NAME
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.unlink(missing_ok=True)
            with socket_address(directory) as address:
                listener.bind(address)
            path.chmod(0o666)
        except OSError as error:
            raise DvfsdError(f"cannot create {path}: {error.strerror}. Make {directory} writable.") from error
        listener.listen()
        threading.Thread(target=_accept, args=(listener, handle), name="socket", daemon=True).start()
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            listener.shutdown(socket.SHUT_RDWR)  # This ends an accept that is waiting; closing would not.


def _accept(listener: socket.socket, handle: Handler) -> None:
    places = {True: threading.Semaphore(TRUSTED_PLACES), False: threading.Semaphore(PUBLIC_PLACES)}
    while listener.fileno() >= 0:
        try:
            connection, _ = listener.accept()
        except OSError:
            time.sleep(ACCEPT_RETRY_S)
            continue
        peer = peer_of(connection)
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
        if (request := decode(line, Envelope[Request]).body) is None:
            raise DvfsdError("the control message has no body.")
        if not (peer.trusted or isinstance(request, StatusRequest)):
            raise DvfsdError("only root or the daemon's own user may change anything. Use sudo.")
        return handle(request, peer)
    except DvfsdError as error:
        return error
