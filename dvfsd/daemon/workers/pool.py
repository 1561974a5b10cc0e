"""The thread that opens and closes the driver, and keeps a worker on each of its GPUs.

A worker is the thread that makes one GPU's calls. The pool is detached while it keeps the driver closed at
the operator's request. Deep idle locks an idle card's memory and SM clocks at their lowest.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dvfsd.actuator.journal import Journal
from dvfsd.base.deadline import each_in_time, join_all
from dvfsd.base.errors import DvfsdError, GpuError
from dvfsd.daemon.timing import Bell
from dvfsd.daemon.workers.exchange import Exchange
from dvfsd.daemon.workers.worker import Worker
from dvfsd.gpu.protocol import Driver
from dvfsd.jobs.records import Job

ROUND_S = 2.0  # How often a missing driver is tried, and the journal is checked for leftovers.
# A worker has this long to stop. A healthy one takes milliseconds, so most of this is for a busy node.
WORKER_STOP_S = 2.0
RESCUE_S = 1.0  # A write to a card whose worker hangs is given this long.


class WorkerPool:
    def __init__(
        self, driver: Driver, identify: Callable[[int], Job | None], journal: Journal, exchange: Exchange
    ) -> None:
        self.workers: tuple[Worker, ...] = ()  # They are in the order of their GPUs' indices.
        self.problem = ""  # Why the driver will not open.
        self.detached = False
        # A driver upgrade has replaced NVML, and only a new process can load the new one.
        self.library_replaced = False
        self.journal = journal
        self.exchange = exchange
        self._driver = driver
        self._identify = identify
        self._detach = False
        self._stopping = False
        self._bell = Bell()
        self._thread = threading.Thread(target=self._keep, name="driver", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def want_detached(self, detach: bool) -> None:
        self._detach = detach
        self._bell.ring()

    def stop(self) -> None:
        """Restore every card that answers."""
        self._stopping = True
        # Withdraw all orders, so that a worker which starts too late to be stopped below sets nothing.
        self.exchange.give({})
        self._bell.ring()
        # A worker that hangs in a read has not undone its cap, though a write may still get through.
        each_in_time([worker.step.restore for worker in self._stop_workers() if worker.step], RESCUE_S)

    def _keep(self) -> None:
        while not self._stopping:
            with suppress(DvfsdError):  # If the journal cannot be read, an actuator reports that.
                # An orphan is a card with journal entries that no live process answers for. A card that is
                # undone during one look seems to be one, so a second look must agree.
                self.exchange.note_orphans(self.journal.orphans() and self.journal.orphans())
            self._wake_silent_cards()
            if self._detach:
                self._let_go()
            elif not self.workers or not all(worker.thread.is_alive() for worker in self.workers):
                self._enumerate()
            self._bell.wait(ROUND_S)

    def _wake_silent_cards(self) -> None:
        """End deep idle on each card that gives no readings.

        A worker that hangs in a read cannot see work come to its card, and that work would crawl.
        """
        now_s = time.monotonic()
        steps = [worker.step for worker in self.workers if worker.step and worker.trouble(now_s)]
        each_in_time([step.wake for step in steps if step.setting.memory_mhz], RESCUE_S)

    def _enumerate(self) -> None:
        """Open the driver, and start a worker for each GPU that has no living one."""
        self.detached = False
        try:
            if not (count := self._driver.connect()):
                self._driver.close()  # NVML counts its GPUs only when it is opened.
                raise DvfsdError("the NVIDIA driver finds no GPU. Check `nvidia-smi -L`.")
        except DvfsdError as error:
            self.problem, self.library_replaced = str(error), _library_replaced()
            return
        living = {worker.index: worker for worker in self.workers if worker.thread.is_alive()}
        self.workers = tuple(living.get(index) or self._start_worker(index) for index in range(count))
        self.problem = ""

    def _start_worker(self, index: int) -> Worker:
        worker = Worker(index, self._driver, self._identify, self.journal, self.exchange)
        worker.thread.start()
        return worker

    def _let_go(self) -> None:
        """Stop the workers and close the driver, for `dvfsd hold --detach`.

        Closing it under a call that is in flight could crash the process, so it stays open until all have
        stopped.
        """
        if not self.detached and not self._stop_workers():
            with suppress(GpuError):  # A driver that will not close has already dropped this process.
                self._driver.close()
            self.workers, self.problem, self.detached = (), "", True

    def _stop_workers(self) -> list[Worker]:
        """Tell every worker to stop, and return those that did not do so in time."""
        workers = self.workers
        for worker in workers:
            worker.stop()
        join_all((worker.thread for worker in workers), WORKER_STOP_S)
        return [worker for worker in workers if worker.thread.is_alive()]


def _library_replaced() -> bool:
    """Whether a driver upgrade has replaced the NVML library that this process has loaded.

    pynvml never unloads NVML, so after an upgrade this process still maps the file that was removed.
    """
    mappings = Path("/proc/self/maps").read_bytes().splitlines()
    return any(b"/libnvidia-ml.so" in line and line.endswith(b" (deleted)") for line in mappings)
