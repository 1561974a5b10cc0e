"""An empty simulated node for the measuring commands, with the kernels and jobs that it can run.

A rig is a node to measure, with its driver, its source of time and its means of running kernels.
"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from random import Random

from dvfsd.base.errors import InputError
from dvfsd.calibrate.command import Ended, Launch
from dvfsd.calibrate.kernels.catalogue import IDLE, Kernel
from dvfsd.calibrate.rig import Rig, Tally
from dvfsd.config.values import number, quoted
from dvfsd.drivers import open_driver
from dvfsd.gpu.records import Card, Link
from dvfsd.sim import kernels as models
from dvfsd.sim.clock import SimulatedClock
from dvfsd.sim.jobs import Run, Step, rest
from dvfsd.sim.world import SimGpu, SimNode

JOB_S = 300.0
MAX_JOB_S = 3600
# The simulator's name for each kernel that it calls by another.
SIMULATED_AS = {"host-to-gpu": "host_transfer", "gpu-to-host": "host_transfer", "peer": "collective"}


def simulated_rig(name: str) -> Rig:
    """A rig that runs in simulated time, so that its `sleep` returns at once."""
    clock = SimulatedClock()
    node = open_driver(name, clock.now_s, empty=True)
    return Rig(node, partial(SimulatedRunner, node, clock), clock.now_s, clock.sleep)


def second_reader(node: SimNode, card: Card) -> SimGpu:
    """The GPU as another process sees it.

    GPM, NVML's set of fine counters, covers the time since a reader's last read. Two users of one reader
    would cut each other's windows short.
    """
    return SimGpu(node.world, node.cards[card.index], Random(f"{card.uuid} again"))


def simulated_job(node: SimNode, command: Sequence[str]) -> Launch:
    """A launcher for a simulated job. The command names a kind of work, and perhaps its seconds."""
    work, *more = command
    if work not in models.KERNELS or len(more) > 1:
        raise InputError(
            f"a simulated GPU cannot run {quoted(shlex.join(command))}. "
            f"Name its work, and then its seconds if you like. The choices: {', '.join(models.KERNELS)}."
        )
    step = Step(models.KERNELS[work], number(1, MAX_JOB_S, "s")(more[0]) if more else JOB_S)

    @contextmanager
    def launch(cards: Sequence[Card]) -> Iterator[Ended]:
        run = node.start([step], [card.index for card in cards] or [0])
        try:
            yield partial(node.finish_s, run)
        finally:
            node.stop(run)

    return launch


class SimulatedRunner:
    """Takes the place of CuPy. It reports only the work done and the time, as a real runner does."""

    def __init__(self, node: SimNode, clock: SimulatedClock, card: Card, peer: Card | None = None) -> None:
        self._node, self._clock, self._card, self._peer = node, clock, card, peer
        self._run: Run | None = None
        self._rate = self._origin_s = 0.0

    def offers(self, kernel: Kernel) -> bool:
        if kernel.name == "peer":
            return self._peer is not None and Link.NVLINK in self._card.link_capacity_bytes_s
        return kernel == IDLE or self._model(kernel)[1] > 0

    def start(self, kernel: Kernel) -> None:
        self.stop()
        step, self._rate = self._model(kernel)
        self._origin_s = self._node.truth(self._card.index).work_s
        self._run = self._node.start([step], [self._card.index])

    def tally(self) -> Tally:
        work_s = self._node.truth(self._card.index).work_s - self._origin_s
        return Tally(work_s * self._rate, self._clock.now_s())

    def stop(self) -> None:
        if self._run:
            self._node.stop(self._run)
            self._run = None

    def _model(self, kernel: Kernel) -> tuple[Step, float]:
        """The simulator's work for a kernel, and its rate at the boost clock."""
        if kernel == IDLE:
            return rest(), 0.0
        spec = self._node.cards[self._card.index].spec
        if kernel.intensity:
            model = models.ladder(spec, kernel.intensity)
        else:
            model = models.KERNELS[SIMULATED_AS.get(kernel.name, kernel.name)]
        return Step(model), model.flop_s(spec) if kernel.unit == "FLOP" else model.bytes_s(spec)
