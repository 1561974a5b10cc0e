"""Telling systemd how the daemon is doing, as sd_notify(3) describes. Outside systemd it does nothing."""

import os
import socket
from contextlib import suppress


def notify(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # A manager too busy to take the message must not stall the loop.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, address)
