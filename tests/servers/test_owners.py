"""Another user takes a server's port. Both servers are the test's own, on loopback."""

import os
import socket
import threading
from urllib.parse import urlsplit

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Server
from dvfsd.jobs.records import Job, JobKind
from dvfsd.servers import http
from dvfsd.servers.http import HttpSource
from dvfsd.servers.listener import port_behind
from dvfsd.servers.owners import Owners
from testbed.needs import need_root
from testbed.pages import answer, web_server

KEY, OWNER, STRANGER = "s3cret-key", 61001, 61002


@pytest.fixture
def source(tmp_path):
    need_root()
    (tmp_path / "key").write_text(KEY)
    owners = Owners()

    def source(url, user="", key_file=tmp_path / "key"):
        server = Server(url, {}, key_file, user=str(user))
        return HttpSource(server, lambda pid: Job("1", JobKind.PROCESS), owners)

    return source


def guarded(request):
    answer(b"page", 200 if request.headers["Authorization"] == f"Bearer {KEY}" else 401)(request)


@pytest.mark.parametrize(("uid", "user"), [(0, ""), (OWNER, OWNER)])
def test_a_stranger_on_the_port_is_sent_nothing_and_the_server_may_return(source, uid, user):
    with web_server(guarded, uid=uid) as url:
        opened, port, asked = source(url, user), urlsplit(url).port, []
        assert b"".join(opened.page()) == b"page"
    with web_server(asked.append, port=port, uid=STRANGER):
        for each in (opened, source(url, user)):  # The second is what a reload makes.
            with pytest.raises(DvfsdError, match=f"to the user {STRANGER}"):
                b"".join(each.page())
            with pytest.raises(DvfsdError):
                each.listener()
    assert not asked
    with web_server(guarded, port=port, uid=uid):
        assert b"".join(opened.page()) == b"page"


def test_the_first_user_to_be_seen_is_read_but_never_sent_the_key(source):
    keys = []
    with web_server(
        lambda each: keys.append(each.headers["Authorization"]) or guarded(each), uid=OWNER
    ) as url:
        opened = source(url)
        with pytest.raises(DvfsdError, match=f"has not sent.*the user {OWNER}.*set `user`"):
            b"".join(opened.page())
    assert (keys, opened.user_trusted) == ([None], False)
    with (
        web_server(guarded, port=urlsplit(url).port, uid=STRANGER),
        pytest.raises(DvfsdError, match="passed"),
    ):
        b"".join(source(url, key_file=None).page())


def test_a_stranger_who_stops_listening_once_connected_is_still_seen(source, monkeypatch):
    listening, accepted, closed = socket.create_server(("127.0.0.1", 0)), [], threading.Event()
    url = f"http://127.0.0.1:{listening.getsockname()[1]}/metrics"

    def accept_and_close():
        with listening:
            accepted.append(listening.accept()[0])
        os.fchown(accepted[0].fileno(), STRANGER, -1)
        closed.set()

    threading.Thread(target=accept_and_close).start()
    monkeypatch.setattr(http, "port_behind", lambda *address: closed.wait() and port_behind(*address))
    with pytest.raises(DvfsdError, match=f"belongs to the user {STRANGER}"):
        b"".join(source(url, OWNER).page())
    with accepted[0] as connection:
        assert connection.recv(1) == b""


def test_a_user_that_the_node_lacks_is_named(source):
    with web_server(guarded) as url, pytest.raises(DvfsdError, match="has no user nobody-at-all"):
        b"".join(source(url, "nobody-at-all").page())
