"""What runs beside the loop and follows the configuration: metrics, history, pods and the calendar.

The ledger holds the sums of energy and time in memory, and the history keeps them on disk.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from dvfsd.base.errors import DvfsdError, InputError, reportable
from dvfsd.base.instant import Instant
from dvfsd.config.load import config_hash
from dvfsd.config.profiles import load_profiles
from dvfsd.config.schema import Config
from dvfsd.daemon.calendar import Calendar
from dvfsd.daemon.control.status import summary
from dvfsd.daemon.kubernetes import Pods, check_client
from dvfsd.daemon.loop import Loop
from dvfsd.daemon.narrator import Narrator
from dvfsd.daemon.systemd import notify
from dvfsd.engine.engine import Engine
from dvfsd.exporter.server import MetricsServer
from dvfsd.gpu.records import Card
from dvfsd.jobs.records import Job, Run
from dvfsd.ledger.history import FLUSH_S, History, history_path
from dvfsd.ledger.records import JobSnapshot
from dvfsd.policy.power.budgets import check_power_budgets

log = logging.getLogger(__name__)

# Chores run this often, which is enough for the log and the watchdog. A round costs about as much CPU as a
# cycle. It is just under two seconds, so that they do not slip to the cycle after.
CHORES_S = 1.95
# At a stop, the history's last write may take this long, since its disk may be busy with a job's checkpoint.
# The wait is safe, as the GPUs are already restored, and a daemon in a pod has 20 s to stop.
HISTORY_CLOSE_S = 10.0
# A read of the history may take this long, which is well within the time that an epilog's command waits.
HISTORY_READ_S = 5.0


class Services:
    def __init__(self, loop: Loop, read_config: Callable[[], Config], *, simulated: bool) -> None:
        config = loop.engine.config
        check_client(config.kubernetes)
        self._loop = loop
        self._read_config = read_config
        self._simulated = simulated
        self._listen = config.listen
        self._metrics = MetricsServer(config.listen, loop.latest_for_scrape)
        self._history = History(history_path(config, simulated=simulated), config.history_days)
        self._calendar = Calendar(
            config, partial(loop.post, loop.engine.invalidate), partial(loop.post, self._history.prune)
        )
        self._pods = Pods(loop)
        self._pods.follow(config.kubernetes)
        self._narrator = Narrator()
        self._reloading = threading.Lock()
        self._reload_due = threading.Event()
        self._summary = ""
        self._chores_due_s = loop.now.monotonic_s
        self._flush_due_s = loop.now.monotonic_s + FLUSH_S
        threading.Thread(target=self._reload_when_due, name="reload", daemon=True).start()

    def announce(self) -> None:
        log.info("serving metrics at %s", self._metrics.url)

    def do_chores(self) -> None:
        """Every two seconds, log changes, feed systemd's watchdog and pass the ledger on to the history.

        This runs on the loop's thread, so that the watchdog is fed only while the loop turns.
        """
        loop, now_s = self._loop, self._loop.now.monotonic_s
        if now_s < self._chores_due_s:
            return
        self._chores_due_s = now_s + CHORES_S
        snapshot = loop.publish()
        self._narrator.review(snapshot, now_s)
        notify("WATCHDOG=1")
        if (line := summary(snapshot)) != self._summary:
            self._summary = line
            notify(f"STATUS={line}{' (simulated)' if self._simulated else ''}")
        self._calendar.check(loop.now)
        loop.note_history(self._history.problem, self._history.losses)
        loop.note_pods(self._pods.problem)
        if now_s >= self._flush_due_s:
            self._flush_due_s = now_s + FLUSH_S
            self._history.submit(loop.engine.ledger.drain())

    def stored_job(self, job: Job, run: Run | None) -> JobSnapshot | None:
        """The history's sums for this run of a job, after the ledger's latest have been added to it.

        Call it on any thread but the loop's.
        """
        self._loop.ask(lambda: self._history.submit(self._loop.engine.ledger.drain()))
        return self._history.job(job, run, HISTORY_READ_S)

    def start_reload(self) -> None:
        """Ask for a reload without waiting. However many calls come during one reload, one more follows."""
        self._reload_due.set()

    def reload(self) -> None:
        """Read the configuration again and apply it, on any thread but the loop's.

        Any failure is a DvfsdError, and the daemon runs on.
        """
        with self._reloading:
            notify("RELOADING=1")
            try:
                self._apply_config(self._read_config())
            except Exception as error:
                refusal = reportable(error)
                self._loop.post(partial(self._loop.note_refused_reload, str(refusal)))
                log.error("keeping the old configuration: %s", refusal)
                kind = InputError if isinstance(refusal, InputError) else DvfsdError
                raise kind(f"the daemon keeps its old configuration: {refusal}") from error
            finally:
                notify("READY=1")

    def close(self) -> None:
        self._calendar.close()
        self._pods.close()
        self._history.submit(self._loop.engine.ledger.drain())
        self._history.close(HISTORY_CLOSE_S)
        self._metrics.close()

    def _reload_when_due(self) -> None:
        while self._reload_due.wait():
            self._reload_due.clear()
            with suppress(DvfsdError):  # No caller waits for this. The log and the status show the error.
                self.reload()

    def _apply_config(self, config: Config) -> None:
        """Do all that can fail or block here, and only then change the loop, in one step."""
        loop, profiles, digest = self._loop, load_profiles(config), config_hash(config)
        cards, now = loop.ask(lambda: (loop.engine.cards, loop.now), timeout_s=None)
        check_power_budgets(config, cards)
        check_client(config.kubernetes)
        _dry_run(Engine(config, profiles), cards, now)
        history_file = history_path(config, simulated=self._simulated)
        if config.listen != self._listen:
            self._move_metrics(config.listen)
        # This comes first, or a pod that opted out could be capped for a moment.
        self._pods.follow(config.kubernetes)

        def adopt() -> None:
            self._history.follow(history_file, config.history_days)
            loop.adopt(config, profiles, digest)

        # There is no timeout, since a slow loop would still adopt the configuration after one.
        loop.change(adopt, timeout_s=None)
        self._calendar.follow(config)
        log.info("reloaded the configuration (%s)", digest)

    def _move_metrics(self, listen: str) -> None:
        """Serve the metrics at a new address. The old server goes first, since the two may overlap."""
        self._metrics.close()
        try:
            self._metrics = MetricsServer(listen, self._loop.latest_for_scrape)
        except Exception:
            self._metrics = MetricsServer(self._metrics.address, self._loop.latest_for_scrape)
            raise
        self._listen = listen
        self.announce()


def _dry_run(engine: Engine, cards: Iterable[Card], now: Instant) -> None:
    """Run one cycle on a spare engine, so that a configuration which breaks it cannot end the real loop."""
    for card in cards:
        engine.add(card)
    engine.cycle([], now)
