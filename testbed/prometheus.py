"""A real Prometheus on loopback, and promtool."""

import json
import re
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import TypeVar

import yaml

from testbed.needs import need_program

MONITORING = Path(__file__).parents[1] / "monitoring"
DEADLINE_S = 90.0

Found = TypeVar("Found")
Vector = list[tuple[dict[str, str], float]]


def promtool(*arguments: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    command = [need_program("promtool"), *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


@dataclass(frozen=True)
class Prometheus:
    url: str

    def api(self, path: str, **parameters: str) -> dict:
        address = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(address, timeout=DEADLINE_S) as response:
            return json.load(response)["data"]

    def query(self, expression: str, **parameters: str) -> Vector:
        results = self.api("query", query=expression, **parameters)["result"]
        return [(result["metric"], float(result["value"][1])) for result in results]

    def wait_for(self, expression: str) -> Vector:
        return _poll(lambda: self.query(expression), lambda: f"no data for {expression}")


@contextmanager
def running_prometheus(
    directory: Path, targets: Sequence[str] | Mapping[str, str], interval: str = "1s"
) -> Iterator[Prometheus]:
    """Run the shipped configuration and rules on these addresses, which may be keyed by instance name."""
    named = targets if isinstance(targets, Mapping) else {address: address for address in targets}
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"evaluation_interval": interval}
    config["scrape_configs"][0]["scrape_interval"] = interval
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [address], "labels": {"instance": name}} for name, address in named.items()
    ]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    log = directory / "prometheus.log"
    command = [
        need_program("prometheus"),
        f"--config.file={directory / 'prometheus.yml'}",
        f"--storage.tsdb.path={directory / 'tsdb'}",
        "--web.listen-address=127.0.0.1:0",
    ]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            _poll(lambda: "Server is ready" in log.read_text(), log.read_text)
            port = _poll(lambda: re.search(r"127\.0\.0\.1:([1-9]\d*)", log.read_text()), log.read_text)[1]
            yield Prometheus(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


@contextmanager
def relay(page: Callable[[], str | None]) -> Iterator[str]:
    """The address of a target that serves this page, and is down while there is none."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            text = page()
            self.send_response_only(200 if text else 503)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write((text or "").encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _poll(look: Callable[[], Found | None], explain: Callable[[], str]) -> Found:
    deadline_s = time.monotonic() + DEADLINE_S
    while not (found := look()):
        assert time.monotonic() < deadline_s, explain()
        time.sleep(0.2)
    return found
