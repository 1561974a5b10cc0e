"""The two daemons that `verify` can check: the one that runs, and its engine stepped in simulated time.

`verify` times a job with and without the daemon's caps. It reaches either daemon through the same methods,
those of `verify.Tuner`. A hold keeps a GPU at full speed, and a GPU's totals are the energy and delay that
the daemon claims for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.calibrate.rig import Rig
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.daemon.control import client
from dvfsd.daemon.control.protocol import Status, StatusRequest
from dvfsd.engine.engine import Engine
from dvfsd.engine.holds import Hold
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Lever, Setting
from dvfsd.jobs.records import Job
from dvfsd.ledger.records import Totals
from dvfsd.policy.records import Decision
from dvfsd.sampler.sampler import POLL_S

HOLD_REASON = "dvfsd verify"
FIXED_CAUSE = "fixed"  # What the fixed policy gives as the cause of its decisions.


def _tunes(mode: Mode | None, lever: Lever | None) -> bool:
    return mode is Mode.CONTROL and lever is not Lever.NONE


class RunningTuner:
    def status(self) -> Status:
        return client.request(StatusRequest(), Status, simulated=False)

    def held(self, uuids: Sequence[str]) -> AbstractContextManager[object]:
        return client.held(uuids, HOLD_REASON, simulated=False)

    def controls(self, uuid: str) -> bool:
        status = self.status()
        # A hold on this GPU, or on the whole node, keeps the daemon from capping it.
        if any(hold.job_id is None and hold.uuid in (None, uuid) for hold in status.holds):
            return False
        return any(gpu.uuid == uuid and _tunes(gpu.mode, gpu.lever) for gpu in status.gpus)

    def fixed_settings(self) -> dict[str, Setting]:
        gpus = self.status().gpus
        return {gpu.uuid: Setting(gpu.clock_cap_mhz) for gpu in gpus if gpu.uuid and gpu.cause == FIXED_CAUSE}

    def totals(self) -> dict[str, Totals]:
        return {
            gpu.uuid: Totals(
                energy_j=gpu.energy_joules or 0.0,
                baseline_j=gpu.baseline_energy_joules or 0.0,
                delay_s=gpu.delay_seconds or 0.0,
                hidden_delay_s=gpu.hidden_delay_seconds or 0.0,
                delay_below_s=gpu.delay_below_seconds or 0.0,
                delay_above_s=gpu.delay_above_seconds or 0.0,
                saved_below_j=gpu.saved_below_joules or 0.0,
                saved_above_j=gpu.saved_above_joules or 0.0,
            )
            for gpu in self.status().gpus
            if gpu.uuid
        }


class SteppedTuner:
    """The daemon's engine in simulated time. It tunes its GPUs whenever `sleep` lets time pass."""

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
        self._stepper = Stepper(self._engine, identify)
        self._decisions: dict[str, Decision] = {}
        for gpu in gpus:
            self._stepper.add(gpu, rig.driver.controls(gpu.card.index), journal)
        self.sleep(POLL_S)

    def sleep(self, seconds: float) -> None:
        for _ in range(round(seconds / POLL_S)):
            self._rig.sleep(POLL_S)
            now_s = self._rig.now_s()
            self._decisions = self._stepper.step(Instant(now_s, now_s))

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

    def fixed_settings(self) -> dict[str, Setting]:
        decisions = self._decisions.items()
        return {uuid: Setting(each.setting.cap_mhz) for uuid, each in decisions if each.cause == FIXED_CAUSE}

    def totals(self) -> dict[str, Totals]:
        return {card.uuid: self._engine.ledger.totals(card.uuid) for card in self._engine.cards}

    def close(self) -> None:
        self._stepper.close()
