"""What both ends of the control socket do with it."""

import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dvfsd.base.errors import DvfsdError

SOCKET_NAME = "control.sock"
# The kernel queues callers before the daemon can see who they are, and any user can fill that queue. So the
# daemon's owner has a second socket, which takes the same messages and which nobody else may open.
OWNER_SOCKET_NAME = "owner.sock"
# Members of the Unix group `dvfsd` can open this socket, and so read the status with its private parts, such
# as pods' names and servers' addresses. The kernel checks their groups, as for a file.
GROUP_SOCKET_NAME = "group.sock"
_CREDENTIALS = struct.Struct("iII")  # The kernel's struct ucred: pid, uid and gid.


class Peer(NamedTuple):
    pid: int
    uid: int
    in_group: bool = False  # It came through the group's socket.

    @property
    def trusted(self) -> bool:
        return self.uid in (0, os.geteuid())

    @property
    def may_read_private(self) -> bool:
        return self.trusted or self.in_group


def peer_of(connection: socket.socket) -> Peer:
    """Who is at the other end, on the kernel's word."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _gid = _CREDENTIALS.unpack(credentials)
    return Peer(pid, uid)


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for the socket that fits in an address's 108 bytes, however long its path."""
    descriptor = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)


def read_line(connection: socket.socket, max_bytes: int, deadline_s: float) -> bytes:
    """Read one message. One deadline covers the whole line, so a peer gains nothing by sending it slowly."""
    line = b""
    while not line.endswith(b"\n"):
        if (left_s := deadline_s - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(left_s)
        if not (chunk := connection.recv(max_bytes + 1)):
            break
        line += chunk
        if len(line) > max_bytes:
            raise DvfsdError(f"a control message may be {max_bytes} bytes at most.")
    return line
