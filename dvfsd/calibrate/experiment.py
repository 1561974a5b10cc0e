"""Changing cards for a while: keeping the daemon off them, and a safe way to be interrupted."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from msgspec.structs import replace

from dvfsd.actuator.journal import Journal
from dvfsd.calibrate.kernels.catalogue import Rig
from dvfsd.daemon.control.client import held
from dvfsd.errors import DvfsdError
from dvfsd.records import Card

# Ctrl-Z is among them, since a suspended sweep would keep its cap for as long as it slept.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


class Experiment:
    def __init__(self, rig: Rig, journal: Journal, *, simulated: bool) -> None:
        self.rig = rig
        self.journal = journal
        self.simulated = simulated
        self._borrowed: set[str] = set()

    def borrow(self, cards: Sequence[Card], reason: str) -> AbstractContextManager[object]:
        """Have a running daemon leave these cards' settings to us."""
        uuids = [card.uuid for card in cards]
        self._borrowed.update(uuids)
        return nullcontext() if self.simulated else held(uuids, reason, lend=True, simulated=False)

    def stranded(self) -> set[str]:
        """The borrowed cards whose settings could not be undone."""
        return self.journal.orphans() & self._borrowed if self._borrowed else set()


class Interrupted(DvfsdError):
    pass


@contextmanager
def interruptible(rig: Rig) -> Iterator[Rig]:
    """A signal stops the experiment at its next sleep, so it can never cut a write or a restore short."""
    caught: list[int] = []

    def sleep(seconds: float) -> None:
        rig.sleep(seconds)
        if caught:
            raise Interrupted(f"stopped by {signal.Signals(caught[0]).name}.")

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with ExitStack() as stack:
        for each in STOP_SIGNALS:
            if not (under_nohup and each == signal.SIGHUP):
                stack.callback(
                    signal.signal, each, signal.signal(each, lambda which, _: caught.append(which))
                )
        yield replace(rig, sleep=sleep)
