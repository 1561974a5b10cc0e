"""Poll, decide and apply on one thread, at times that the caller chooses.

This is the daemon less its threads and its clock, for whatever runs in simulated time.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.matching import lever_of
from dvfsd.engine.engine import Condition, Engine
from dvfsd.gpu.protocol import Controls, Gpu
from dvfsd.gpu.records import Setting
from dvfsd.jobs.records import Job
from dvfsd.policy.records import Decision
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import Sampler
from dvfsd.servers.records import ServerReading


class Applier(Protocol):
    """The part of an `Actuator` that stepping needs."""

    @property
    def setting(self) -> Setting: ...

    @property
    def other_owner(self) -> str: ...

    def watch(self, observation: Observation) -> None: ...

    def apply(self, setting: Setting) -> None: ...

    def close(self) -> None: ...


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
        self._samplers: dict[str, Sampler] = {}
        self._appliers: dict[str, Applier] = {}

    def add(self, gpu: Gpu, controls: Controls, journal: Journal) -> None:
        """Tune a GPU through a real actuator, with the lever that the configuration gives it."""
        self.attach(gpu, Actuator(gpu.card, controls, journal, lever_of(gpu.card, self.engine.config)))

    def attach(self, gpu: Gpu, applier: Applier) -> None:
        self.engine.add(gpu.card)
        self._samplers[gpu.card.uuid] = Sampler(gpu, self._identify)
        self._appliers[gpu.card.uuid] = applier

    def setting(self, uuid: str) -> Setting:
        """What is in force, which may differ from what was decided."""
        return self._appliers[uuid].setting

    def step(self, now: Instant, readings: Sequence[ServerReading] = ()) -> dict[str, Decision]:
        return self.act_on(self.poll(now.monotonic_s), now, readings)

    def poll(self, now_s: float, uuids: Iterable[str] | None = None) -> list[Observation]:
        """The first half of a step, for every GPU or only for these."""
        observations = []
        for uuid in self._samplers if uuids is None else uuids:
            applier = self._appliers[uuid]
            observation = self._samplers[uuid].poll(now_s, applier.setting)
            owner_before = applier.other_owner
            applier.watch(observation)
            if (owner := applier.other_owner) != owner_before:
                self.engine.set_condition(uuid, Condition(other_owner=owner))
            observations.append(observation)
        return observations

    def act_on(
        self, observations: Sequence[Observation], now: Instant, readings: Sequence[ServerReading] = ()
    ) -> dict[str, Decision]:
        """The second half of a step: decide for every GPU, and apply each decision."""
        decisions = self.engine.cycle(observations, now, readings)
        for uuid, decision in decisions.items():
            self._appliers[uuid].apply(decision.setting)
            if self._after_apply:
                self._after_apply(uuid, decision)
        return decisions

    def close(self) -> None:
        """Leave every GPU as it was found."""
        for applier in self._appliers.values():
            applier.close()
