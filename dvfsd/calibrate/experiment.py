"""Changing cards for a while: how an experiment keeps the daemon off them, and how it is interrupted.

An experiment is a command, such as a sweep or the self-test, that sets clocks by itself. The journal records
each setting on disk so that it can be undone after a crash, and holds the locks that give a card one owner. A
rig is the node under test, with its driver and its source of time.
"""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from dvfsd.actuator.journal import Journal
from dvfsd.actuator.restore import restore_card
from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.rig import Rig
from dvfsd.daemon.control.client import held
from dvfsd.gpu.records import Card

# Ctrl-Z also stops an experiment, since a suspended sweep would keep its cap for as long as it slept.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


class Experiment:
    def __init__(self, rig: Rig, journal: Journal, *, simulated: bool) -> None:
        self.rig = rig
        self.journal = journal
        self.simulated = simulated
        self._borrowed: set[str] = set()

    @contextmanager
    def reserve(self, cards: Sequence[Card]) -> Iterator[None]:
        """Keep every other experiment off these cards."""
        with ExitStack() as stack:
            for card in cards:
                stack.enter_context(self.journal.reserve(card.uuid))
            yield

    @contextmanager
    def borrow(self, cards: Sequence[Card], reason: str) -> Iterator[None]:
        """Become these cards' only owner. A running daemon lends them, and a later one finds them claimed."""
        uuids = [card.uuid for card in cards]
        with self.reserve(cards), ExitStack() as stack:
            self._borrowed.update(uuids)
            if not self.simulated:
                stack.enter_context(held(uuids, reason, lend=True, simulated=False))
            for card in cards:
                stack.enter_context(self.journal.keeping(card.uuid))
                # A dead daemon's cap would pass for full speed.
                restore_card(self.journal, card.uuid, self.rig.driver.controls(card.index))
            yield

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
