"""From a TCP address on this node to the process that listens on it."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

PROC = Path("/proc")
LISTEN = "0A"  # The state's code in /proc/net/tcp.

Address = IPv4Address | IPv6Address


def listening_pid(address: Address, port: int) -> int | None:
    """None if there is no such process, or its open files cannot be read."""
    sockets = list(_listening(port))
    exact = {inode for bound, inode in sockets if bound == address}
    wildcard = {inode for bound, inode in sockets if bound.is_unspecified}
    links = {f"socket:[{inode}]" for inode in exact or wildcard}
    pids = sorted(int(entry.name) for entry in PROC.iterdir() if entry.name.isdigit()) if links else []
    return next((pid for pid in pids if not links.isdisjoint(_open_files(pid))), None)


def _listening(port: int) -> Iterator[tuple[Address, str]]:
    """The address and inode of each socket that listens on the port."""
    for table in ("net/tcp", "net/tcp6"):
        with suppress(FileNotFoundError), (PROC / table).open() as rows:  # A kernel may lack IPv6.
            for _, local, _, state, _, _, _, _, _, inode, *_ in map(str.split, rows):
                if state == LISTEN and local.endswith(f":{port:04X}"):
                    yield _address(local.partition(":")[0]), inode


def _address(digits: str) -> Address:
    """The kernel prints an address as 32-bit words in the machine's own byte order."""
    words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    address = ip_address(b"".join(struct.pack("=I", word) for word in words))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(PROC / f"{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):  # It was closed meanwhile.
                yield os.readlink(descriptor)  # noqa: PTH115
