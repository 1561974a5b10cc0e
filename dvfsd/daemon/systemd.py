"""Telling systemd how the daemon is doing, as sd_notify(3) describes. Outside systemd it does nothing.

It is written out because the protocol is one datagram, and libsystemd's call can block the loop.
"""

import os
import socket
import threading
from contextlib import suppress

_STATES = ("READY", "RELOADING", "STOPPING")

_unsent: dict[str, str] = {}  # The latest message on each subject, oldest first.
_sending = threading.Lock()


def under_systemd() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def notify(assignment: str) -> None:
    """Send a message without waiting. If systemd is too busy for it, it goes with the next message."""
    if not under_systemd():
        return
    address = os.environ["NOTIFY_SOCKET"]
    if address.startswith("@"):  # It is in the abstract namespace, whose names begin with a zero byte.
        address = "\0" + address[1:]
    name = assignment.partition("=")[0]
    with _sending:
        _unsent["state" if name in _STATES else name] = assignment
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            for subject, message in list(_unsent.items()):
                channel.sendto(message.encode(), socket.MSG_DONTWAIT, address)
                del _unsent[subject]
