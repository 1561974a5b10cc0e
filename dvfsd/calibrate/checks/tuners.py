"""The two daemons that `verify` can check: the one that runs, and its engine stepped in simulated time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.calibrate.kernels.catalogue import Rig
from dvfsd.config.matching import lever_of
from dvfsd.config.profiles import load_profiles
from dvfsd.config.schema import Config
from dvfsd.daemon.control import client
from dvfsd.daemon.control.protocol import Status, StatusRequest
from dvfsd.engine.engine import Engine
from dvfsd.engine.holds import Hold
from dvfsd.gpu.protocol import Gpu
from dvfsd.records import Instant, Job, Lever, Mode, Totals
from dvfsd.sampler.sampler import POLL_S, Sampler

HOLD_REASON = "dvfsd verify"


def _tunes(mode: Mode | None, lever: Lever | None) -> bool:
    return mode is Mode.CONTROL and lever is not Lever.NONE


class RunningTuner:
    def status(self) -> Status:
        return client.request(StatusRequest(), Status, simulated=False)

    def held(self, uuids: Sequence[str]) -> AbstractContextManager[object]:
        return client.held(uuids, HOLD_REASON, simulated=False)

    def controls(self, uuid: str) -> bool:
        status = self.status()
        if any(hold.job_id is None and hold.uuid in (None, uuid) for hold in status.holds):
            return False
        return any(gpu.uuid == uuid and _tunes(gpu.mode, gpu.lever) for gpu in status.gpus)

    def totals(self) -> dict[str, Totals]:
        return {
            gpu.uuid: Totals(
                energy_j=gpu.energy_joules or 0.0,
                baseline_j=gpu.baseline_energy_joules or 0.0,
                delay_s=gpu.delay_seconds or 0.0,
            )
            for gpu in self.status().gpus
            if gpu.uuid
        }


class SteppedTuner:
    """It tunes these GPUs whenever its `sleep` lets time pass."""

    def __init__(
        self,
        rig: Rig,
        gpus: Sequence[Gpu],
        identify: Callable[[int], Job | None],
        journal: Journal,
        config: Config,
    ) -> None:
        self._rig = rig
        self._engine = Engine(config, load_profiles(config))
        self._workers: dict[str, tuple[Sampler, Actuator]] = {}
        for gpu in gpus:
            card = gpu.card
            actuator = Actuator(card, rig.driver.controls(card.index), journal, lever_of(card, config))
            self._workers[card.uuid] = Sampler(gpu, identify), actuator
            self._engine.add(card)
        self.sleep(POLL_S)

    def sleep(self, seconds: float) -> None:
        for _ in range(round(seconds / POLL_S)):
            self._rig.sleep(POLL_S)
            now_s = self._rig.now_s()
            seen = [sampler.poll(now_s, actuator.setting) for sampler, actuator in self._workers.values()]
            for uuid, decision in self._engine.cycle(seen, Instant(now_s, now_s)).items():
                self._workers[uuid][1].apply(decision.setting)

    @contextmanager
    def held(self, uuids: Sequence[str]) -> Iterator[None]:
        self._engine.set_holds([Hold(uuid=uuid, reason=HOLD_REASON) for uuid in uuids])
        try:
            yield
        finally:
            self._engine.set_holds([])

    def controls(self, uuid: str) -> bool:
        terms = self._engine.terms[uuid]
        return _tunes(terms.mode, terms.lever)

    def totals(self) -> dict[str, Totals]:
        return {uuid: self._engine.ledger.totals(uuid) for uuid in self._workers}

    def close(self) -> None:
        for _, actuator in self._workers.values():
            actuator.close()
