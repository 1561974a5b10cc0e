"""Asking a running daemon for something."""

import math
import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import SYSTEM_RUNTIME_DIR, runtime_dir
from dvfsd.daemon.control.protocol import (
    Body,
    Done,
    Envelope,
    HoldRequest,
    Request,
    ResumeRequest,
    decode,
    encode,
)
from dvfsd.daemon.control.wire import (
    GROUP_SOCKET_NAME,
    OWNER_SOCKET_NAME,
    SOCKET_NAME,
    peer_of,
    read_line,
    socket_address,
)

# This is longer than the daemon waits for a GPU, so that its error on a slow GPU arrives before the timeout.
TIMEOUT_S = 10.0
MAX_REPLY_BYTES = 1 << 20  # The status of 64 GPUs takes about 50 KiB.


class NoDaemonError(DvfsdError):
    pass


class NoAnswerError(DvfsdError):
    pass


def request(
    message: Request, reply_type: type[Body], *, simulated: bool | None = None, timeout_s: float = TIMEOUT_S
) -> Body:
    """Ask the first daemon that runs: a real one before a simulated one, unless `simulated` chooses."""
    directories = runtime_dirs(simulated)
    for directory in directories:
        with suppress(NoDaemonError):
            return request_at(directory, message, reply_type, timeout_s)
    raise NoDaemonError(
        f"no daemon is running (looked in {', '.join(map(str, directories))}). "
        "Start one with `systemctl start dvfsd` or `dvfsd run`."
    )


def request_at(
    directory: Path, message: Request, reply_type: type[Body], timeout_s: float = TIMEOUT_S
) -> Body:
    try:
        line = _exchange(directory, encode(message), timeout_s)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError) as error:
        raise NoDaemonError(f"no daemon is running in {directory}.") from error
    except PermissionError as error:
        raise DvfsdError(f"no permission to reach the daemon in {directory}. Use sudo.") from error
    except (TimeoutError, BlockingIOError, ConnectionError) as error:
        raise NoAnswerError(
            f"the daemon in {directory} did not answer: it is busy, frozen or stopping. Try again."
        ) from error
    reply = decode(line, Envelope[reply_type])  # type: ignore[valid-type]
    if reply.body is None:
        raise (InputError if reply.exit_status == InputError.exit_status else DvfsdError)(reply.error)
    return reply.body


@contextmanager
def held(
    uuids: Iterable[str], reason: str, *, lend: bool = False, simulated: bool | None = None
) -> Iterator[bool]:
    """Keep these GPUs at full speed for the length of the block, and yield whether a daemon runs.

    The hold belongs to this process, and leaves the operator's holds as they are. It ends with this process,
    however that ends. With `lend`, the daemon also leaves the GPUs' settings and journal entries to this
    process, and afterwards undoes whatever is still journalled.
    """
    gpus = tuple(uuids)
    try:
        try:
            request(HoldRequest(gpus, reason=reason, own=True, lend=lend), Done, simulated=simulated)
            running = True
        except NoDaemonError:
            running = False
        yield running
    finally:
        # A daemon that is just starting may refuse this. With `lend` that is ignored, so that the caller does
        # not lose what it has measured.
        with suppress(DvfsdError if lend else NoDaemonError):
            request(ResumeRequest(gpus, own=True), Done, simulated=simulated)


def runtime_dirs(simulated: bool | None) -> list[Path]:
    """The directories where a daemon may be, in the order to try them. None asks for real and simulated."""
    found = [] if simulated else [runtime_dir()]
    if not simulated and not os.environ.get("DVFSD_RUNTIME_DIR"):
        found.insert(0, SYSTEM_RUNTIME_DIR)
    if simulated is not False:
        found.append(runtime_dir(simulated=True))
    return list(dict.fromkeys(found))


def _exchange(directory: Path, line: bytes, timeout_s: float) -> bytes:
    deadline_s = time.monotonic() + timeout_s
    with socket.socket(socket.AF_UNIX) as connection:
        # The daemon has a socket for its owner, one for its group and one for all. The first that opens is
        # used.
        for name in (OWNER_SOCKET_NAME, GROUP_SOCKET_NAME):
            # It may be closed to this user, or somebody removed it and the daemon has yet to make it again.
            with suppress(PermissionError, FileNotFoundError):
                _connect(connection, Path(directory, name), timeout_s)
                break
        else:
            _connect(connection, Path(directory, SOCKET_NAME), timeout_s)
        connection.settimeout(timeout_s)
        # Anyone can make a directory in /tmp under the name that this user's daemon would have.
        guessed = directory != SYSTEM_RUNTIME_DIR and not os.environ.get("DVFSD_RUNTIME_DIR")
        if guessed and not peer_of(connection).trusted:
            raise ConnectionRefusedError
        connection.sendall(line)
        if not (reply := read_line(connection, MAX_REPLY_BYTES, deadline_s)):
            raise ConnectionResetError
        return reply


def _connect(connection: socket.socket, path: Path, timeout_s: float) -> None:
    """Connect, and wait for room if the daemon's listen backlog is full.

    The timeout is set in the kernel, since under Python's `settimeout` a full backlog fails at once.
    """
    timeval = struct.pack("ll", *divmod(math.ceil(timeout_s * 1e6), 10**6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    with socket_address(path) as address:
        connection.connect(address)
