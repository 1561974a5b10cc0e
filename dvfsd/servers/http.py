"""Fetching a server's page. `http.client` follows no redirect and knows no proxy, which is why it is used.

The page is an inference server's Prometheus metrics. Any user can listen on a free local port, so the port's
owner is checked on each new connection, before the server's API key is sent.
"""

import io
import math
import socket
import time
import weakref
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from errno import EACCES
from functools import lru_cache, partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from ipaddress import ip_address
from itertools import chain
from pathlib import Path
from ssl import SSLError
from typing import Any, cast
from urllib.parse import parse_qs, urlsplit

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Server
from dvfsd.jobs.records import Job
from dvfsd.servers.engines import HOW_TO_ENABLE
from dvfsd.servers.family import family_among
from dvfsd.servers.listener import Port, holding_pid, port_behind
from dvfsd.servers.owners import Owners, names
from dvfsd.servers.reader import NotLoadedError

CHUNK_BYTES = 64 * 1024
GZIP_START = b"\x1f\x8b"
TIME_LIMIT_S = 2.0
MAX_KEY_BYTES = 4096
# The listening process is looked for at most this often, since a search reads every process's open files.
SEARCH_S = 10.0

TOO_SLOW = f"its page did not arrive within the limit of {TIME_LIMIT_S:g} s. See whether it is overloaded."
WITHHELD = "it asks for its key, which dvfsd has not sent, because"
NAME_THE_GPUS = "Name its GPUs with `match`."
UNSEEN = (
    "no process that dvfsd can see listens on its port. (Before Linux 5.14 the service sees only root's.) "
    + NAME_THE_GPUS
)


class HttpSource:
    """A server's page over HTTP.

    The connection is kept if it can be, as making one costs more than a page.
    """

    def __init__(self, server: Server, identify: Callable[[int], Job | None], owners: Owners) -> None:
        url = urlsplit(server.url)
        connection_type = HTTPSConnection if url.scheme == "https" else HTTPConnection
        self._connection = connection_type(url.netloc, timeout=TIME_LIMIT_S)
        self._connection.auto_open = False  # Every connection must pass through `_connect`.
        weakref.finalize(self, self._connection.close)
        self._target = f"{url.path}?{url.query}" if url.query else url.path
        if url.query and "autoload" not in parse_qs(url.query):
            # Without this, llama.cpp's router would load the model just for a scrape.
            self._target += "&autoload=false"
        self._server = server
        self._identify = identify
        self._owners = owners
        self.user_trusted = True
        # What is behind the last connection, or None if that left this node.
        self._port: Port | None = Port()
        self._withheld = ""  # Why the key may not be sent there.
        # The sockets that were last searched for, and when.
        self._search: tuple[frozenset[str], float] = (frozenset(), -math.inf)
        self._pid: int | None = None
        self._job: Job | None = None
        self._family_among = lru_cache(maxsize=1)(family_among)  # The processes on the GPUs seldom change.

    def page(self) -> Generator[bytes, None, None]:
        with self._in_time() as deadline_s, self._get(deadline_s) as response:
            if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and self._withheld:
                raise DvfsdError(self._withheld)
            if response.status != HTTPStatus.OK:
                raise _refusal(response)
            for chunk in _decoded(response):
                if time.monotonic() >= deadline_s:  # A short body may unpack to any length.
                    raise TimeoutError
                yield chunk
            # This is the part of Content-Length that has not arrived.
            if response.length:
                raise ConnectionError(0, "its page was cut short")

    def knock(self) -> None:
        """Connect and send nothing, which shows that the server is there without waking it."""
        with self._in_time():
            self._connect()
        self._connection.close()

    @contextmanager
    def _in_time(self) -> Iterator[float]:
        """Yields the deadline. After any failure, the rest of this answer must not be taken for the next."""
        deadline_s = time.monotonic() + TIME_LIMIT_S
        try:
            yield deadline_s
        except BaseException as error:
            self._connection.close()
            if isinstance(error, OSError | HTTPException | ValueError | zlib.error):
                raise DvfsdError(TOO_SLOW if time.monotonic() >= deadline_s else _failure(error)) from None
            raise

    def listener(self) -> Job:
        """The job whose process listens on the server's port."""
        self._job = self._job or self._find_listener()
        return self._job

    def family(self, pids: frozenset[int]) -> frozenset[int]:
        """Those of these processes that belong to the listening process."""
        return self._family_among(pids, self._pid) if self._pid else frozenset()

    def _find_listener(self) -> Job:
        if self._port is None:
            raise DvfsdError(f"its address is not this node's own. {NAME_THE_GPUS}")
        inodes, (searched, searched_s) = self._port.inodes, self._search
        job = self._identify(self._pid) if self._pid and inodes == searched else None
        if job is None and inodes and (inodes != searched or time.monotonic() - searched_s >= SEARCH_S):
            self._pid, self._search = holding_pid(inodes), (inodes, time.monotonic())
            job = self._identify(self._pid) if self._pid else None
        if job is None:
            raise DvfsdError(UNSEEN)
        return job

    def _get(self, deadline_s: float) -> HTTPResponse:
        if self._connection.sock:
            with suppress(ConnectionError, SSLError):  # The server may have closed it since the last scrape.
                return self._exchange(deadline_s)
        self._connect()
        return self._exchange(deadline_s)

    def _connect(self) -> None:
        """Connect, and find out who has answered before anything is sent."""
        connection = self._connection
        connection.close()
        self._port, self._job = Port(), None
        connection.connect()
        (own_host, own_port), peer_host = connection.sock.getsockname()[:2], connection.sock.getpeername()[0]
        peer = ip_address(peer_host)
        # Two kinds of server skip the owner check. One with a `job_id` is a Kubernetes pod, whose address no
        # other user can listen on. One on another node has users that cannot be seen from here.
        if self._server.job_id or not (peer.is_loopback or peer_host == own_host):
            self._port, self.user_trusted, self._withheld = None, True, ""
            return
        self._admit(port_behind(getattr(peer, "ipv4_mapped", None) or peer, connection.port, own_port))

    def _admit(self, port: Port) -> None:
        """Decide from who owns the port whether the server is trusted, and whether it is sent the key."""
        # The listening socket may have closed by now, but the one that accepted this connection has not.
        uids = port.listening_uids or port.accepting_uids
        if self._server.key_file:  # Root may listen for another user, who would be the one to read the key.
            uids |= port.accepting_uids
        self.user_trusted, self._withheld = self._owners.trusts(self._server, uids), ""
        self._port = port
        if self._server.key_file and not uids:
            self._withheld = f"{WITHHELD} nobody is seen to own its port. Give the container's own address."
        elif self._server.key_file and not self.user_trusted:
            self._withheld = f"{WITHHELD} its port belongs to {names(uids)}. If that is right, set `user`."

    def _exchange(self, deadline_s: float) -> HTTPResponse:
        connection, key_file = self._connection, None if self._withheld else self._server.key_file
        headers = {"Authorization": f"Bearer {_read_key(key_file)}"} if key_file else {}
        connection.response_class = cast(type[HTTPResponse], partial(_limited_response, deadline_s))
        connection.request("GET", self._target, headers=headers)
        return connection.getresponse()


def _decoded(response: HTTPResponse) -> Iterator[bytes]:
    """The body in pieces, unpacked if need be. dvfsd asks for no compression, but some servers use it."""
    chunks = iter(partial(response.read1, CHUNK_BYTES), b"")
    first = next(chunks, b"")
    encoding = response.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding in ("gzip", "x-gzip", "deflate") or first.startswith(GZIP_START):
        return _unpacked(chain([first], chunks))
    if encoding != "identity":
        raise DvfsdError("its page is compressed, and not with gzip or deflate. Turn that off for this path.")
    return chain([first], chunks)


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With this bit, it takes either kind of header.
    for chunk in chunks:
        while chunk:
            if unpacker.eof:  # A gzip stream may have several members.
                unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield unpacker.decompress(chunk, CHUNK_BYTES)
            chunk = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
    yield unpacker.flush()
    if not unpacker.eof:
        raise zlib.error


def _limited_response(deadline_s: float, connected: socket.socket, method: str) -> HTTPResponse:
    return HTTPResponse(cast(socket.socket, _LimitedSocket(connected, deadline_s)), method=method)


class _LimitedSocket(io.RawIOBase):
    """A time limit on a whole answer.

    A socket's own timeout is for each read, so a server that sends a byte at a time would never reach it.
    """

    def __init__(self, connected: socket.socket, deadline_s: float) -> None:
        self._connected = connected
        self._stream = connected.makefile("rb", buffering=0)  # The socket stays open as long as this does.
        self._deadline_s = deadline_s

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left_s := self._deadline_s - time.monotonic()) <= 0:
            raise TimeoutError
        self._connected.settimeout(left_s)
        return self._stream.readinto(buffer) or 0

    def close(self) -> None:
        self._stream.close()
        super().close()


def _read_key(file: Path) -> str:
    """Read the API key. This is done for each scrape, so that a key can be replaced with no reload."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_KEY_BYTES + 1)
    except OSError as error:
        fix = (
            "Let root own it, in a folder that root may enter" if error.errno == EACCES else "Check key_file"
        )
        raise DvfsdError(f"cannot read {file}: {error.strerror}. {fix}.") from None
    key = data.decode("utf-8-sig", errors="replace").strip()
    if not (key and key.isascii() and key.isprintable() and len(data) <= MAX_KEY_BYTES):
        raise DvfsdError(f"{file} does not hold a key. Write only the key there, as one line of ASCII.")
    return key


def _failure(error: Exception) -> str:
    """A sentence on a failed scrape.

    It quotes only the system, since a server's reply could repeat the key.
    """
    if isinstance(error, zlib.error):
        return "its page is compressed, and cannot be unpacked. Turn compression off for this path."
    if isinstance(error, OSError):
        return f"it does not answer ({error.strerror or 'it hung up'}). Start it, or correct the url."
    return "its answer is not valid HTTP. Check the url's scheme and port."


def _refusal(response: HTTPResponse) -> DvfsdError:
    """The error for a status other than OK.

    llama.cpp's router refuses with one status, and tells its reasons apart only in words.
    """
    said = response.read1(CHUNK_BYTES) if response.status == HTTPStatus.BAD_REQUEST else b""
    if b"model is not loaded" in said:
        return NotLoadedError()
    if b"model name is missing" in said:
        return DvfsdError("it is llama.cpp in router mode. End the url with ?model=NAME, one entry for each.")
    if b"model '" in said and b"not found" in said:
        return DvfsdError("its router has no such model. Correct the url: the router lists them at /models.")
    return DvfsdError(_status_problem(response.status))


def _status_problem(status: int) -> str:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"it answers with status {status}. Put its API key in a file, and name that in key_file."
    if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
        return f"it answers with a redirect ({status}), which dvfsd never follows. Give the final url."
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        return f"it answers with status {status}. It may still be loading its model: see its log."
    # llama.cpp answers "not implemented" when it was started without its metrics.
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED:
        return f"it answers with status {status}, so it has failed, or a proxy before it has. See its log."
    return f"it answers with status {status}. {HOW_TO_ENABLE}"
