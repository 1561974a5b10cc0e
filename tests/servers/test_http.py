"""Every address here is that of a server which the test itself has started, on loopback."""

import errno
import gzip
import os
import re
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
import zlib
from ipaddress import ip_address
from unittest import mock

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Server
from dvfsd.jobs.records import Job, JobKind
from dvfsd.servers import http
from dvfsd.servers.http import HttpSource
from dvfsd.servers.listener import holding_pid, port_behind
from dvfsd.servers.owners import Owners
from dvfsd.servers.reader import Reader
from dvfsd.servers.records import Demand
from dvfsd.servers.scrapers import Pace, Scrapers
from testbed.daemon import CHECKOUT
from testbed.needs import need_program, need_root
from testbed.pages import answer, vllm, web_server

KEY = "s3cret-key"
PAGE = b"vllm:num_requests_running 2\n"


def source(url, key_file=None):
    return HttpSource(Server(url, {}, key_file), lambda pid: Job(f"pid-{pid}", JobKind.PROCESS), Owners())


def fetch(opened):
    return b"".join(opened.page())


def problem(respond, key_file=None):
    with web_server(respond) as url, pytest.raises(DvfsdError) as raised:
        fetch(source(url, key_file))
    return str(raised.value)


def test_the_page_comes_with_the_job_that_listens():
    with web_server(answer(b"page")) as url:
        opened = source(url)
        assert (fetch(opened), fetch(opened)) == (b"page", b"page")
        assert opened.listener().id == f"pid-{os.getpid()}"


def test_a_connection_is_kept_until_the_server_drops_it():
    ports, asked = [], []

    def drop_after_two(request):
        ports.append(request.client_address[1])
        answer(b"page")(request)
        request.close_connection = len(ports) == 2

    with web_server(drop_after_two, keep_alive=True) as url:
        opened = HttpSource(
            Server(url, {}), lambda pid: asked.append(pid) or Job("1", JobKind.SLURM), Owners()
        )
        assert [(fetch(opened), opened.listener().id) for _ in range(4)] == [(b"page", "1")] * 4
    assert ports[0] == ports[1] != ports[2] == ports[3]
    assert len(asked) == 2


def read(url):
    return Reader(Server(url, {}), source(url)).read(0.0, Demand())


def test_the_rest_of_a_refused_page_is_not_taken_for_the_next():
    bodies = [PAGE, PAGE * 100_000]
    with web_server(lambda request: answer(bodies.pop())(request), keep_alive=True) as url:
        reader = Reader(Server(url, {}), source(url))
        assert "limit of 512 KiB" in reader.read(0.0, Demand()).problem
        assert reader.read(0.5, Demand()).running == 2


def test_series_that_are_not_read_count_against_no_limit(monkeypatch):
    monkeypatch.setattr(http, "TIME_LIMIT_S", 60)
    adapters = b'vllm:lora_requests_info{running_lora_adapters="%b"} 1.0\n'
    body = adapters % b"a,b" * 200_000 + adapters % (b"a," * 2_000_000) + PAGE
    with web_server(answer(body)) as url:
        tracemalloc.start()
        reading = read(url)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (reading.problem, reading.running) == ("", 2)
    assert peak_bytes < len(body) / 3


@pytest.mark.parametrize(
    "respond",
    [
        answer(gzip.compress(b"#\n" * 100_000 + PAGE), **{"Content-Encoding": "gzip"}),
        answer(gzip.compress(b"#\n") + gzip.compress(PAGE)),
        answer(zlib.compress(PAGE), **{"Content-Encoding": "deflate"}),
    ],
)
def test_a_compressed_page_is_read(respond):
    with web_server(respond) as url:
        assert read(url).running == 2


def test_a_chunk_of_negative_size_is_not_read_without_end(monkeypatch):
    def endless(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n")
        while request.wfile.write(b"#" * 100_000):
            pass

    monkeypatch.setattr(http, "TIME_LIMIT_S", 0.3)
    with web_server(endless) as url:
        assert read(url).problem == http.TOO_SLOW


def test_a_server_that_never_answers_in_time_still_has_its_job_found(monkeypatch):
    monkeypatch.setattr(http, "TIME_LIMIT_S", 0.3)
    with web_server(lambda request: request.rfile.read()) as url:
        reading = read(url)
    assert (reading.problem, reading.listener.id) == (http.TOO_SLOW, f"pid-{os.getpid()}")


def test_a_socket_on_another_address_is_not_the_listener():
    with socket.create_server(("127.0.0.2", 0)) as listening:
        port = listening.getsockname()[1]
        assert holding_pid(port_behind(ip_address("127.0.0.2"), port, 0).inodes) == os.getpid()
        assert not port_behind(ip_address("127.0.0.3"), port, 0).inodes


def test_the_units_capabilities_suffice_to_find_another_users_listener():
    need_root()
    (kept,) = re.findall(
        r"^CapabilityBoundingSet=(.*)", (CHECKOUT / "systemd/dvfsd.service").read_text(), re.M
    )
    confined = [
        need_program("setpriv"),
        "--bounding-set=-all," + ",".join(kept.lower().replace("cap_", "+").split()),
    ]
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port = listening.getsockname()[1]
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[listening.fileno()], user=65534)
    inodes = f"port_behind(ip_address('127.0.0.1'), {port}, 0).inodes"
    search = f"from dvfsd.servers.listener import *; print(holding_pid({inodes}))"
    with holder:
        assert (
            subprocess.check_output([*confined, sys.executable, "-c", search], text=True) == f"{holder.pid}\n"
        )


def test_no_redirect_is_followed_and_no_proxy_is_used(monkeypatch):
    reached = []
    with web_server(reached.append) as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.removesuffix("/metrics"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert "redirect (307)" in problem(answer(b"", 307, Location=elsewhere))
    assert not reached


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (answer(b"", 404), "SGLang with --enable-metrics"),
        (answer(b"", 501), "llama.cpp with --metrics"),
        (answer(b"", 401), "key_file"),
        (answer(b"", 503), "loading"),
        (answer(b"", 500), "it has failed, or a proxy before it has. See its log."),
        (answer(b"page", **{"Content-Encoding": "zstd"}), "not with gzip or deflate"),
        (answer(gzip.compress(PAGE)[:-9]), "cannot be unpacked"),
        (answer(b"half", **{"Content-Length": "8"}), "cut short"),
        (lambda request: None, "hung up"),
    ],
)
def test_a_bad_answer_gets_its_cause_and_fix(respond, cause):
    assert cause in problem(respond)


def test_a_server_that_is_down():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(DvfsdError, match=r"Connection refused.*Start it"):
            fetch(source(f"http://127.0.0.1:{unlistening.getsockname()[1]}/metrics"))


@pytest.mark.parametrize("start", [b"", b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_an_answer_that_drips_for_ever_is_cut_off(monkeypatch, start):
    def drip(request):
        request.wfile.write(start)
        while request.wfile.write(b"#"):
            time.sleep(0.05)

    monkeypatch.setattr(http, "TIME_LIMIT_S", 0.3)
    assert problem(drip) == http.TOO_SLOW


@pytest.mark.parametrize("saved", [KEY, f"{KEY}\n", f"\ufeff{KEY} \r\n\r\n"])
def test_the_key_is_sent_however_its_file_was_saved(tmp_path, saved):
    (tmp_path / "key").write_text(saved, encoding="utf-8")
    with web_server(lambda request: answer(request.headers["Authorization"].encode())(request)) as url:
        assert fetch(source(url, tmp_path / "key")) == f"Bearer {KEY}".encode()


@pytest.mark.parametrize("saved", [KEY, f"{KEY}\n{KEY}", KEY * 1000], ids=["good", "two lines", "long"])
def test_no_message_holds_the_key(tmp_path, saved):
    (tmp_path / "key").write_text(saved)
    said = problem(lambda request: request.wfile.write(f"{KEY}\r\n".encode()), tmp_path / "key")
    assert KEY not in said
    assert ("not valid HTTP" if saved == KEY else "does not hold a key") in said


def test_a_key_that_permissions_close_gets_its_fix():
    closed = mock.Mock(**{"open.side_effect": PermissionError(errno.EACCES, "Permission denied")})
    assert "Let root own it" in problem(answer(b"page"), closed)


def test_a_server_that_hangs_delays_no_other():
    release, taken = threading.Event(), []

    def hang(server):
        release.wait()
        return source(server.url)

    with web_server(answer(vllm().render())) as url:
        well, hung = Server(url, {}), Server(f"{url}/hung", {})
        scrapers = Scrapers(lambda server: hang(server) if server is hung else source(server.url))
        scrapers.follow([hung, well], {url: Demand(urgent=True)})
        while len(taken := taken + scrapers.take()) < 2:
            time.sleep(0.05)
        scrapers.follow([], {})
        release.set()
        for thread in threading.enumerate():
            if thread.name == "scraper":
                thread.join()
    assert {(reading.url, reading.engine) for reading in taken + scrapers.take()} == {(url, "vLLM")}


@pytest.mark.parametrize(
    ("took_s", "urgent", "wait_s"),
    [(0.002, True, 0.5), (0.002, False, 2), (0.114, True, 11.5), (2, False, 30)],
)
def test_a_costly_page_is_asked_for_less_often_but_one_slow_answer_changes_nothing(took_s, urgent, wait_s):
    pace = Pace()
    assert [pace.wait_s(took_s, urgent) for _ in range(10)][-1] == wait_s
    assert pace.wait_s(2.0, urgent) == wait_s
