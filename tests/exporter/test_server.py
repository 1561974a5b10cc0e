import socket
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.config.values import split_listen
from dvfsd.engine.snapshot import Health, Snapshot
from dvfsd.exporter import server as module
from dvfsd.exporter.metrics import render
from dvfsd.exporter.server import MAX_CLIENTS, MAX_REQUEST_BYTES, MetricsServer
from tests.support.ledger import full_snapshot

PATIENCE_S = 60


@pytest.fixture
def snapshots():
    return [full_snapshot()]


@pytest.fixture
def server(snapshots, monkeypatch):
    # Longer than any test waits, so that no test passes merely because a slow client timed out.
    monkeypatch.setattr(module, "CLIENT_DEADLINE_S", 10 * PATIENCE_S)
    with closing(MetricsServer("127.0.0.1:0", lambda: snapshots[-1])) as server:
        yield server


def fetch(server, path="/metrics", method="GET"):
    with closing(HTTPConnection(server.address, timeout=PATIENCE_S)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read()


def connect(server):
    return socket.create_connection(split_listen(server.address), PATIENCE_S)


def test_each_scrape_gets_the_latest_snapshot(server, snapshots):
    assert fetch(server) == (200, render(snapshots[0]))
    snapshots.append(Snapshot(1.0))
    assert fetch(server, "/metrics?name=x") == (200, render(snapshots[1]))


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/metrics", 405), ("DELETE", "/", 405), ("GET", "/other", 404), ("HEAD", "/metrics", 200)],
)
def test_it_only_reads(server, method, path, status):
    answer = fetch(server, path, method)
    assert answer[0] == status
    assert b"dvfsd_gpu" not in answer[1]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /metrics HTTP/1.0\n\n", b"200"),
        (b"\xff\r\n\r\n", b"400"),
        (b"x" * (MAX_REQUEST_BYTES + 1), b"431"),
    ],
    ids=["typed", "nonsense", "too long"],
)
def test_requests_sent_in_pieces(server, request_bytes, status):
    with connect(server) as client:
        client.sendall(request_bytes[:-1])
        assert fetch(server)[0] == 200
        client.sendall(request_bytes[-1:])
        assert client.recv(100).split()[1] == status


def test_idle_clients_neither_pile_up_nor_keep_a_scrape_out(server):
    threads = threading.active_count()
    with ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(MAX_CLIENTS + 30)]
        assert fetch(server)[0] == 200
        assert [client.recv(1) for client in idle[:30]] == [b""] * 30
        assert threading.active_count() <= threads


def test_a_client_that_does_not_read_holds_up_no_other(server, snapshots):
    snapshots.append(Snapshot(0.0, health=Health(schedule="more than a socket can buffer" * 400_000)))
    with connect(server) as stalled:
        stalled.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert fetch(server) == (200, render(snapshots[-1]))


def test_a_client_that_never_finishes_is_dropped(server, monkeypatch):
    monkeypatch.setattr(module, "CLIENT_DEADLINE_S", 0.05)
    with connect(server) as client:
        assert client.recv(1) == b""


def test_a_snapshot_that_cannot_be_rendered_costs_one_scrape(server, snapshots):
    snapshots.append(replace(snapshots[0], health=None))
    assert fetch(server)[0] == 500
    snapshots.pop()
    assert fetch(server)[0] == 200


def test_a_port_in_use_is_named_and_is_free_again_after_closing(server):
    fetch(server)
    with pytest.raises(DvfsdError, match=f"{server.address}: Address already in use. Stop the program"):
        MetricsServer(server.address, full_snapshot)
    server.close()
    with closing(MetricsServer(server.address, full_snapshot)) as again:
        assert fetch(again)[0] == 200


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with closing(MetricsServer("[::1]:0", full_snapshot)) as server:
        assert server.url.startswith("http://[::1]:")
        assert fetch(server)[0] == 200
