"""The daemon without its threads and its clock, for whatever runs in simulated time.

A step polls each GPU, has the engine decide, and applies the decisions. The code is the same that the
daemon's worker threads run, but here it runs on one thread, and when the caller says so.
"""

from collections.abc import Callable, Iterable, Sequence

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.engine.engine import Condition, Engine
from dvfsd.engine.orders import HANDS_OFF, orders_for
from dvfsd.engine.step import GpuStep
from dvfsd.gpu.protocol import Controls, Gpu
from dvfsd.gpu.records import Setting
from dvfsd.jobs.records import Job
from dvfsd.policy.records import Decision
from dvfsd.sampler.records import Observation
from dvfsd.servers.records import ServerReading


class Stepper:
    def __init__(
        self,
        engine: Engine,
        identify: Callable[[int], Job | None],
        after_apply: Callable[[str, Decision], None] | None = None,
    ) -> None:
        """`after_apply` is called with each GPU's UUID and decision, before the next GPU is written."""
        self.engine = engine
        self._identify = identify
        self._after_apply = after_apply
        self._steps: dict[str, GpuStep] = {}
        self._now_s = 0.0

    def add(self, gpu: Gpu, controls: Controls, journal: Journal) -> None:
        self.engine.add(gpu.card)
        self._steps[gpu.card.uuid] = GpuStep(
            gpu, self._identify, lambda: controls, journal, lambda: self._now_s, Condition()
        )

    def setting(self, uuid: str) -> Setting:
        """What is in force, which may differ from what was decided."""
        return self._steps[uuid].setting

    def step(self, now: Instant, readings: Sequence[ServerReading] = ()) -> dict[str, Decision]:
        return self.act_on(self.poll(now.monotonic_s), now, readings)

    def poll(self, now_s: float, uuids: Iterable[str] | None = None) -> list[Observation]:
        """The first half of a step, for every GPU or only for these."""
        return [self._steps[uuid].poll(now_s) for uuid in (self._steps if uuids is None else uuids)]

    def act_on(
        self, observations: Sequence[Observation], now: Instant, readings: Sequence[ServerReading] = ()
    ) -> dict[str, Decision]:
        """The second half of a step: decide for every GPU, and apply each decision."""
        self._now_s = now.monotonic_s
        for uuid, step in self._steps.items():
            self.engine.set_condition(uuid, step.condition)
        decisions = self.engine.cycle(observations, now, readings)
        orders = orders_for(self.engine, decisions)
        for uuid, decision in decisions.items():
            self._steps[uuid].obey(orders.get(uuid, HANDS_OFF), now.monotonic_s)
            if self._after_apply:
                self._after_apply(uuid, decision)
        return decisions

    def close(self) -> None:
        """Leave every GPU as it was found."""
        for step in self._steps.values():
            step.close()
