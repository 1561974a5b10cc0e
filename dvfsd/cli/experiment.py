"""What `calibrate`, `selftest` and `verify` share: a node, its journal, and a safe way to be interrupted."""

import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.actuator.journal import Journal
from dvfsd.calibrate.command import Ended, Launch, run_command
from dvfsd.calibrate.kernels import Rig
from dvfsd.cli.rig import build_rig
from dvfsd.config.values import number, quoted
from dvfsd.daemon.client import held
from dvfsd.errors import DvfsdError, InputError
from dvfsd.paths import runtime_dir
from dvfsd.records import Card
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import DEFAULT_NODE, NODES
from dvfsd.sim.world import SimNode

SIMULATED_JOB_S = "300"
SIMULATED_NOTICE = "Simulated: these figures come from a model, not from a GPU."
# Ctrl-Z is among them, since a suspended sweep would keep its cap for as long as it slept.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


class Experiment(Struct, frozen=True):
    rig: Rig
    journal: Journal
    command: Sequence[str]
    node: SimNode | None  # If it is simulated.

    @contextmanager
    def borrow(self, cards: Sequence[Card], reason: str) -> Iterator[None]:
        """Have a running daemon leave these cards' settings to us, and own up to any that are not undone."""
        uuids = [card.uuid for card in cards]
        try:
            with nullcontext() if self.node else held(uuids, reason, lend=True, simulated=False):
                yield
        finally:
            for uuid in self.journal.orphans().intersection(uuids):
                print(f"{uuid} is not yet as it was found. Run `dvfsd restore`.", file=sys.stderr)

    def launcher(self) -> Launch:
        if self.node is None:
            return partial(run_command, self.command)
        work, *rest = self.command
        if work not in KERNELS or len(rest) > 1:
            raise InputError(
                f"a simulated GPU cannot run {quoted(shlex.join(self.command))}. "
                f"Name its work, and then its seconds if you like. The choices: {', '.join(KERNELS)}."
            )
        seconds = number(1, 3600, "s")(rest[0] if rest else SIMULATED_JOB_S)
        return partial(_run_simulated, self.node, Step(KERNELS[work], seconds))


@contextmanager
def open_experiment(simulate: bool, words: Sequence[str]) -> Iterator[Experiment]:
    """`words` are the command to run, after the simulated node's name if there is one."""
    name = DEFAULT_NODE if simulate else None
    if simulate and words and words[0] in NODES:
        name, *words = words
    rig = build_rig(name)
    node = rig.driver if isinstance(rig.driver, SimNode) else None
    with ExitStack() as stack:
        # This node dies with the process, so its entries must not reach a simulated daemon's journal.
        directory = Path(stack.enter_context(TemporaryDirectory())) if node else runtime_dir()
        stack.callback(rig.driver.close)
        yield Experiment(rig, Journal(directory), words, node)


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


@contextmanager
def _run_simulated(node: SimNode, step: Step, cards: Sequence[Card]) -> Iterator[Ended]:
    run = node.start([step], [card.index for card in cards] or [0])
    try:
        yield partial(node.finish_s, run)
    finally:
        node.stop(run)
