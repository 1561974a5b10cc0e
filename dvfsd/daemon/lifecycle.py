"""The daemon from start to stop.

The loop makes the decisions, and the pool has a worker thread for each GPU that carries them out. The journal
is the record on disk of each setting in force, so that a start can undo what a crash left.
"""

import logging
import os
import shutil
import signal
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

from msgspec import Struct

from dvfsd import __version__
from dvfsd.actuator.journal import Journal
from dvfsd.actuator.lock import instance_lock
from dvfsd.actuator.restore import restore_journal
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.paths import runtime_dir
from dvfsd.config.matching import modes_here
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode, Server
from dvfsd.config.schema import Config
from dvfsd.config.unmatched import unmatched
from dvfsd.daemon.control.commands import Commands
from dvfsd.daemon.control.server import control_socket
from dvfsd.daemon.kubernetes import ConfigMap
from dvfsd.daemon.loop import Loop
from dvfsd.daemon.services import Services
from dvfsd.daemon.systemd import notify
from dvfsd.daemon.terminal import Terminal
from dvfsd.daemon.timing import Bell
from dvfsd.daemon.upkeep import Upkeep
from dvfsd.daemon.workers.exchange import Exchange
from dvfsd.daemon.workers.pool import WorkerPool
from dvfsd.engine.engine import Engine
from dvfsd.gpu.protocol import Driver
from dvfsd.jobs.records import Job
from dvfsd.policy.power.budgets import check_power_budgets
from dvfsd.servers.reader import Source
from dvfsd.servers.scrapers import Scrapers

log = logging.getLogger(__name__)

FIRST_ANSWERS_S = 10.0  # How long readiness waits for a driver that is slow to open.


class Node(Struct, frozen=True):
    driver: Driver
    identify: Callable[[int], Job | None]
    open_source: Callable[[Server], Source]  # Opens an inference server's metrics.
    simulation: str = ""  # The simulated node's name.


class Signals:
    """A signal only sets a flag, which is read between cycles."""

    def __init__(self, bell: Bell) -> None:
        self.stop = False
        self._reload = False
        self._bell = bell
        # Ctrl-Z stops it too, since a suspended daemon would keep its caps, and keep `restore` out.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGHUP):
            signal.signal(number, self._note)

    def take_reload(self) -> bool:
        """Whether a reload was asked for since the last call."""
        # The flag is cleared only if it was set, or a signal between the read and the write would be lost.
        if asked := self._reload:
            self._reload = False
        return asked

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self._reload = True
        else:
            self.stop = True
        self._bell.ring()


def run_daemon(
    node: Node, read_config: Callable[[], Config], config_map: ConfigMap, *, terminal: Terminal | None
) -> bool:
    """Run until told to stop. Returns True if the process must be replaced to load a new driver library.

    A person at a `terminal` would rather be told of a missing driver than wait for one.
    """
    simulated, exchange = bool(node.simulation), Exchange(Bell())
    signals = Signals(exchange.loop_bell)
    directory = runtime_dir(simulated=simulated)
    journal = Journal(directory)

    with instance_lock(directory) as lock:
        _undo_earlier_run(node, journal)  # This comes first, so that no other fault can prevent it.
        config = read_config()
        pool = WorkerPool(node.driver, node.identify, journal, exchange)
        loop = Loop(Engine(config, load_profiles(config)), pool, Scrapers(node.open_source))
        with ExitStack() as stack:
            services = stack.enter_context(closing(Services(loop, read_config, simulated=simulated)))
            commands = Commands(loop, directory, services, simulated=simulated)
            sockets = stack.enter_context(control_socket(directory, commands.handle))
            # Listen before reading the saved holds and jobs, or a job that starts in between is missed.
            commands.load_state()
            try:
                _log_start(node, config)
                pool.start()
                upkeep = Upkeep(lock, sockets, commands)
                _serve(loop, services, upkeep, signals, config_map, terminal)
            finally:
                restart = pool.library_replaced and not signals.stop
                notify("RELOADING=1" if restart else "STOPPING=1")
                pool.stop()
        if restart:
            log.info("the driver's library was replaced; starting again to load the new one")
        else:
            _confirm_restored(pool)
    return restart


def _serve(
    loop: Loop,
    services: Services,
    upkeep: Upkeep,
    signals: Signals,
    config_map: ConfigMap,
    terminal: Terminal | None,
) -> None:
    """Wait for the GPUs' first answers, tell systemd that the daemon is ready, and loop until it stops."""
    deadline_s = time.monotonic() + FIRST_ANSWERS_S
    while not (signals.stop or _all_answered(loop) or time.monotonic() > deadline_s):
        loop.turn()
    if loop.pool.problem and terminal and not loop.pool.library_replaced:
        raise DvfsdError(loop.pool.problem)
    check_power_budgets(loop.engine.config, loop.engine.cards)
    loop.start()
    services.do_chores()
    cards, warned = loop.engine.cards, _warn_of_mismatches(loop.engine, ())
    services.announce()
    notify("READY=1")

    while not (signals.stop or loop.pool.library_replaced):
        if signals.take_reload() or config_map.changed():
            services.start_reload()
        loop.turn()
        services.do_chores()
        upkeep.check(loop.now.monotonic_s)
        if loop.engine.cards is not cards:  # A card has come or gone, or the configuration is new.
            cards, warned = loop.engine.cards, _warn_of_mismatches(loop.engine, warned)
        if terminal and terminal.has_gone(loop.now.monotonic_s):
            log.info("stopping, since its terminal has gone. Under nohup it would have carried on.")
            signals.stop = True


def _all_answered(loop: Loop) -> bool:
    """Whether the snapshot has each GPU's first sample or its problem, or the reason why there are none."""
    snapshot, pool = loop.publish(), loop.pool
    health = snapshot.health
    if not pool.workers:  # The driver may have failed, or be closed for `dvfsd hold --detach`.
        return health.detached or bool(pool.problem and pool.problem == health.driver_problem)
    answered = sum(gpu.up or bool(gpu.problem) for gpu in snapshot.gpus) + len(health.unopened_gpus)
    return answered >= len(pool.workers)


def _warn_of_mismatches(engine: Engine, warned: Collection[str]) -> Collection[str]:
    """Log each new mismatch between the configuration and the cards, and return all the present ones."""
    notes = unmatched(engine.config, engine.cards)
    levels = {note: logging.WARNING if likely_slip else logging.INFO for note, likely_slip in notes.items()}
    try:
        check_power_budgets(engine.config, engine.cards)
    except InputError as error:  # A card that turns up late must not stop the daemon.
        levels[str(error)] = logging.ERROR
    for note, level in levels.items():
        if note not in warned:
            log.log(level, "%s", note)
    return levels.keys()


def _undo_earlier_run(node: Node, journal: Journal) -> None:
    if node.simulation:  # Simulated cards ended with their process, settings and all.
        shutil.rmtree(journal.folder, ignore_errors=True)
        return
    outcome = restore_journal(node.driver, journal)
    for uuid in outcome.restored:
        log.info("%s: undid the settings of an earlier run", uuid)
    for uuid, why in outcome.failed.items():
        log.warning(
            "%s: the settings of an earlier run are not undone yet, and will be retried: %s", uuid, why
        )


def _log_start(node: Node, config: Config) -> None:
    modes = modes_here(config)
    log.info("dvfsd %s: mode %s", __version__, " or ".join(sorted(mode.value for mode in modes)))
    if node.simulation:
        verb = "tuning" if Mode.CONTROL in modes else "observing"
        log.info(
            "%s the simulated node %s: no real GPU is touched, and no figure is measured",
            verb,
            node.simulation,
        )
    elif os.geteuid() != 0 and Mode.CONTROL in modes:
        log.warning("an ordinary user has no permission to set clocks. Run as root, or in mode observe.")


def _confirm_restored(pool: WorkerPool) -> None:
    """Raise an error if the journal still lists a setting of this daemon's or of a process that has died.

    Any other entry belongs to a running `calibrate` or `selftest`, which will undo it.
    """
    journalled = {entry.uuid for entry in pool.journal.entries()}
    hung = {worker.card.uuid for worker in pool.workers if worker.card and worker.thread.is_alive()}
    if left := pool.journal.orphans() | (journalled & hung):
        raise DvfsdError(
            f"stopped, but could not restore {', '.join(sorted(left))}. "
            "The journal keeps them: run `dvfsd restore` once they answer."
        )
    log.info("stopped; no setting of dvfsd's is left on any GPU")
