"""The daemon's work on stand-in cards, through the real NVML binding but in simulated time.

It answers as a `DaemonProcess` does. Time passes only while a test waits, so a busy machine changes nothing.
"""

import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.load import load_config
from dvfsd.config.profiles import load_profiles
from dvfsd.daemon.control.status import node_status
from dvfsd.daemon.narrator import Narrator
from dvfsd.drivers import open_driver
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.exporter.metrics import render
from dvfsd.gpu.nvml import power_features, processes, rates
from dvfsd.jobs.identify import Identifier
from testbed.daemon import PATIENCE_S, series_in

START_S = 1000.0
START_WALL_S = 1.8e9


class SteppedDaemon:
    def __init__(self, standin, folder, log):
        """Cards are added to the stand-in after this, and before `start`."""
        self.log = log
        self.now_s = START_S
        self._standin, self._folder = standin, folder
        self._narrator = Narrator()
        standin.set_time(self.now_s)

    def start(self, config):
        file = self._folder / "config.yaml"
        file.write_text(f"state_dir: {self._folder}\n{config}")
        settings, driver = load_config(file), open_driver()
        self._engine = Engine(settings, load_profiles(settings))
        self._stepper, journal = Stepper(self._engine, Identifier()), Journal(self._folder)
        for index in range(driver.connect()):
            self._stepper.add(driver.open(index), driver.controls(index), journal)
        self._step()

    def run(self, seconds):
        end_s = self.now_s + seconds
        self.wait_until(lambda: self.now_s >= end_s)

    def wait_until(self, condition):
        deadline_s = self.now_s + PATIENCE_S
        while not (value := condition()):
            assert self.now_s < deadline_s, f"still not true after {PATIENCE_S} simulated s\n{self.log()}"
            self._step()
        return value

    def scrape(self):
        return render(self._engine.snapshot()).decode()

    def metrics(self, name, /, **labels):
        return series_in(self.scrape(), name, **labels)

    def metric(self, name, /, **labels):
        [found] = self.metrics(name, **labels) or [None]
        return found and found.value

    def status(self):
        return node_status(self._engine.snapshot(), (), "", self.now_s, simulated=False)

    def _step(self):
        self.now_s += self._engine.poll_s
        self._standin.set_time(self.now_s)
        self._stepper.step(Instant(self.now_s, START_WALL_S + self.now_s))
        self._narrator.review(self._engine.snapshot(), self.now_s)


@contextmanager
def stepped_daemon(standin, folder, log):
    """`log` returns what has been logged so far."""
    with ExitStack() as stack:
        stack.callback(standin.set_time, None)
        daemon = SteppedDaemon(standin, folder, log)
        clock = SimpleNamespace(monotonic=lambda: daemon.now_s, time=time.time)
        for module in (power_features, processes, rates):  # These time their own readings.
            stack.enter_context(patch.object(module, "time", clock))
        yield daemon
