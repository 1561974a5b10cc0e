"""The control socket's transport, with a handler that only says who asked for what."""

import json
import os
import socket
import threading
from contextlib import ExitStack, closing

import pytest

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.daemon.control import server
from dvfsd.daemon.control.client import NoDaemonError, held, request, request_at
from dvfsd.daemon.control.protocol import Done, HoldRequest, JobEndRequest, ResumeRequest, StatusRequest
from dvfsd.daemon.control.server import MAX_REQUEST_BYTES, PUBLIC_PLACES, control_socket
from dvfsd.daemon.control.wire import OWNER_SOCKET_NAME, SOCKET_NAME, Peer
from testbed.needs import need
from tests.support.users import NOBODY, as_user


def echo(message, peer):
    if getattr(message, "reason", "") == "bad":
        raise InputError("a bad reason")
    if getattr(message, "reason", "") == "bug":
        raise KeyError("a bug")
    return Done(f"{type(message).__name__} from {peer.pid}")


@pytest.fixture
def served(runtime_dir):
    with control_socket(runtime_dir, echo):
        yield runtime_dir


def connect(folder):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(folder / SOCKET_NAME))
    return connection


def error_for(folder, line):
    with connect(folder) as connection:
        connection.sendall(line)
        return json.loads(connection.makefile().readline())["error"]


def test_the_handler_learns_who_asks_and_its_errors_keep_their_kind(served):
    assert request(HoldRequest(), Done) == Done(f"HoldRequest from {os.getpid()}")
    with pytest.raises(InputError, match="a bad reason"):
        request(HoldRequest(reason="bad"), Done)
    with pytest.raises(DvfsdError, match=r"KeyError\('a bug'\)"):
        request(HoldRequest(reason="bug"), Done)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"hello\n", "cannot read"),
        (b'{"format":1,"body":{"command":"hold","reason":"\xff"}}\n', "cannot read"),
        (b'{"format":1,"body":{"command":"dance"}}\n', "cannot read"),
        (b'{"format":1,"body":{"command":"hold","gpu":["0"]}}\n', "unknown field"),
        (b'{"format":1}\n', "no body"),
        (b'{"format":2,"body":{"command":"status"}}\n', "different versions"),
        (b" " * (MAX_REQUEST_BYTES + 1), "at most"),
    ],
    ids=["text", "bytes", "command", "field", "empty", "newer", "long"],
)
def test_a_bad_message_gets_an_error_and_the_next_is_served(served, line, complaint):
    assert complaint in error_for(served, line)
    assert request(StatusRequest(), Done)


def test_a_client_that_says_nothing_is_dropped(served, monkeypatch):
    monkeypatch.setattr(server, "CLIENT_DEADLINE_S", 0.05)
    with connect(served) as connection:
        assert connection.recv(1) == b""


def test_idle_users_cannot_keep_root_out(served, monkeypatch):
    users = iter([Peer(1, NOBODY - 1)] * (PUBLIC_PLACES + 1) + [Peer(1, 0)])
    monkeypatch.setattr(server, "peer_of", lambda _: next(users))
    monkeypatch.setattr(server, "CLIENT_DEADLINE_S", 60)
    with ExitStack() as stack:
        idle = [stack.enter_context(closing(connect(served))) for _ in range(PUBLIC_PLACES + 1)]
        assert idle[-1].recv(1) == b""
        assert request(HoldRequest(), Done) == Done("HoldRequest from 1")


def test_root_does_not_wait_in_the_queue_that_users_can_fill(served, monkeypatch):
    """The thread that takes the users' first connection never comes back for another."""
    stuck, finished = threading.Event(), threading.Event()

    def peer_of(_):
        if not stuck.is_set():
            stuck.set()
            finished.wait()
        return Peer(1, 0)

    monkeypatch.setattr(server, "peer_of", peer_of)
    connect(served).close()
    stuck.wait()
    try:
        with pytest.raises(BlockingIOError):
            while True:
                connect(served).close()
        assert request(HoldRequest(), Done) == Done("HoldRequest from 1")
    finally:
        finished.set()
    assert (served / OWNER_SOCKET_NAME).stat().st_mode & 0o777 == 0o600


def test_root_may_still_change_things_through_the_public_socket(served):
    with connect(served) as connection:
        connection.sendall(b'{"format":1,"body":{"command":"hold"}}\n')
        assert "HoldRequest" in json.loads(connection.makefile().readline())["body"]["warning"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("message", [StatusRequest(), HoldRequest(), ResumeRequest(), JobEndRequest("1")])
def test_another_user_may_only_read_the_status(served, message, monkeypatch):
    need(os.geteuid() == 0, "needs root to become another user")
    served.chmod(0o755)
    monkeypatch.chdir(served)
    answer = as_user(lambda: request_at(".", message, Done).warning)
    assert answer.startswith("StatusRequest from" if message == StatusRequest() else "only root")


def test_a_directory_with_a_long_path_works(tmp_path):
    folder = tmp_path / ("deep" * 40)
    folder.mkdir()
    with control_socket(folder, echo):
        assert request_at(folder, StatusRequest(), Done)


def test_the_real_daemon_is_asked_before_the_simulated_one(runtime_dir):
    (runtime_dir / "simulated").mkdir()
    with control_socket(runtime_dir / "simulated", lambda *_: Done("simulated")):
        assert request(StatusRequest(), Done) == Done("simulated")
        with pytest.raises(NoDaemonError, match="systemctl start"):
            request(StatusRequest(), Done, simulated=False)
        with control_socket(runtime_dir, lambda *_: Done("real")):
            assert request(StatusRequest(), Done) == Done("real")
            assert request(StatusRequest(), Done, simulated=True) == Done("simulated")


def test_a_frozen_daemon_is_not_waited_for_and_a_dead_one_is_no_daemon(runtime_dir):
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(str(runtime_dir / SOCKET_NAME))
        frozen.listen()
        with pytest.raises(DvfsdError, match="did not answer"):
            request(StatusRequest(), Done, timeout_s=0.1)
    with held(["GPU-a"], "calibrating") as running:
        assert not running
