"""A real `python -m dvfsd run`, with directories of its own and its metrics on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from dvfsd.daemon.control.client import request_at
from dvfsd.daemon.control.protocol import Status, StatusRequest

CHECKOUT = Path(__file__).parents[1]
DVFSD = (sys.executable, "-m", "dvfsd")
PATIENCE_S = 60


def wait_until(condition, timeout_s=PATIENCE_S, describe=str):
    """Return the condition's first true value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"still not true after {timeout_s} s\n{describe()}"
        time.sleep(0.1)
    return value


def series_in(page, name, /, **labels):
    """Only that name's lines are parsed, as a whole page costs more CPU than the daemon does."""
    lines = "".join(re.findall(rf"^{name}[{{ ].*\n", page, re.M))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return [sample for sample in samples if labels.items() <= sample.labels.items()]


class DaemonProcess:
    def __init__(self, folder, config="", args=(), env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.config_path = folder / "config.yaml"
        self.state_dir = folder / "state"
        self.env = {**os.environ, "DVFSD_RUNTIME_DIR": str(folder / "run"), **(env or {})}
        self.runtime_dir = Path(self.env["DVFSD_RUNTIME_DIR"], "simulated" if "--simulate" in args else "")
        self.configure(config)
        self._log_path = folder / f"daemon-{len(list(folder.glob('daemon-*.log')))}.log"
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*DVFSD, "run", "--config", str(self.config_path), *args],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=CHECKOUT,
            )

    def configure(self, config):
        defaults = {"listen": "127.0.0.1:0", "state_dir": self.state_dir}
        added = (f"{key}: {value}\n" for key, value in defaults.items() if f"{key}:" not in config)
        self.config_path.write_text("".join(added) + config)

    def reload(self, config):
        self.configure(config)
        self.process.send_signal(signal.SIGHUP)

    def log(self):
        return self._log_path.read_text()

    def wait_until(self, condition, timeout_s=PATIENCE_S):
        """As `wait_until`, but it shows the log on failure, and gives up once the daemon has exited."""

        def check():
            running = self.process.poll() is None
            value = condition()
            assert value or running, f"the daemon exited with {self.process.returncode}\n{self.log()}"
            return value

        return wait_until(check, timeout_s, self.log)

    def wait_for_log(self, text):
        self.wait_until(lambda: text in self.log())

    @property
    def url(self):
        return self.wait_until(lambda: re.findall(r"serving metrics at (\S+)\n", self.log()))[-1]

    @property
    def address(self):
        return self.url.split("/")[2]

    def scrape(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.url, timeout=PATIENCE_S) as response:
            return response.read().decode()

    def metrics(self, name, /, **labels):
        return series_in(self.scrape(), name, **labels)

    def metric(self, name, /, **labels):
        found = self.metrics(name, **labels)
        assert len(found) <= 1, f"{len(found)} series match {name} {labels}"
        return found[0].value if found else None

    def request(self, message, reply_type):
        return request_at(self.runtime_dir, message, reply_type, PATIENCE_S)

    def status(self):
        return self.request(StatusRequest(), Status)

    def cli(self, *args):
        return subprocess.run(
            [*DVFSD, *args], capture_output=True, text=True, env=self.env, cwd=CHECKOUT, timeout=PATIENCE_S
        )

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE_S)


@contextmanager
def running_daemon(folder, config="", args=(), env=None):
    """Yield a daemon that answers on its socket and its port. The same folder again is a restart."""
    daemon = DaemonProcess(folder, config, args, env)
    try:
        daemon.wait_for_log("serving metrics at ")
        yield daemon
    finally:
        daemon.kill()
