"""From a TCP address on this node to the user and the process behind it."""

import os
import re
import socket
import struct
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import islice
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
LISTEN = "0A"  # The state's code in /proc/net/tcp.
# Every fdinfo file begins with this many lines. The rest depends on the kind of file, and may be long.
COMMON_LINES = 4

Address = IPv4Address | IPv6Address


class Port(NamedTuple):
    """What is at the far end of a connection to this node. It is empty if the kernel forwards the port."""

    inodes: frozenset[str] = frozenset()  # The inodes of the sockets that listen.
    listening_uids: frozenset[int] = frozenset()
    accepting_uids: frozenset[int] = frozenset()


def port_behind(address: Address, port: int, own_port: int) -> Port:
    """The sockets and the users behind a port that this process has just connected to from `own_port`.

    A listener may have gone by then, but the socket that it accepted has not.
    """
    exact, wildcard, accepting = {}, {}, set()
    for table in ("net/tcp", "net/tcp6"):
        with suppress(FileNotFoundError), (PROC / table).open() as rows:  # A kernel may lack IPv6.
            for row in filter(re.compile(rf" *\d+: \w+:{port:04X} ").match, rows):
                _, local, remote, state, _, _, _, uid, _, inode, *_ = row.split()
                bound = _address(local.partition(":")[0])
                if state == LISTEN and bound == address:
                    exact[inode] = int(uid)
                elif state == LISTEN and bound.is_unspecified:
                    wildcard[inode] = int(uid)
                # A socket that no process holds has no inode, and is listed as root's.
                elif bound == address and remote.endswith(f":{own_port:04X}") and inode != "0":
                    accepting.add(int(uid))
    listening = exact or wildcard
    return Port(frozenset(listening), frozenset(listening.values()), frozenset(accepting))


def holding_pid(inodes: Set[str]) -> int | None:
    """The first process that holds one of these sockets, or None if none can be seen to."""
    pids = sorted(int(entry.name) for entry in PROC.iterdir() if entry.name.isdigit()) if inodes else []
    return next((pid for pid in pids if not inodes.isdisjoint(_sockets_of(pid))), None)


def _address(digits: str) -> Address:
    """Parse an address in /proc/net/tcp, which has 32-bit words in the machine's own byte order."""
    words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    address = ip_address(b"".join(struct.pack("=I", word) for word in words))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _sockets_of(pid: int) -> Iterator[str]:
    """The inodes of a process's sockets.

    Another user's `fd` folder opens only to one who may read every file on the node. From Linux 5.14,
    `fdinfo` has the inode too and needs just CAP_SYS_PTRACE.
    """
    linked = os.access(PROC / f"{pid}/fd", os.R_OK)
    with suppress(OSError):
        for entry in (PROC / f"{pid}/{'fd' if linked else 'fdinfo'}").iterdir():
            with suppress(OSError):  # It was closed meanwhile.
                if linked:
                    yield from re.findall(r"^socket:\[(\d+)]$", str(entry.readlink()))
                elif (details := _details(entry)).get("mnt_id") == _mount_of_sockets():
                    yield details.get("ino", "")


def _details(fdinfo: Path) -> dict[str, str]:
    with fdinfo.open(errors="replace") as lines:
        return dict(re.findall(r"^(mnt_id|ino):\t(\d+)$", "".join(islice(lines, COMMON_LINES)), re.M))


@cache
def _mount_of_sockets() -> str:
    """The id of the mount that sockets are on. A file elsewhere may have a socket's inode number."""
    with socket.socket(socket.AF_UNIX) as own:
        return _details(PROC / f"self/fdinfo/{own.fileno()}").get("mnt_id", "")
