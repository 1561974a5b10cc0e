"""One GPU's energy and behaviour over an interval."""

from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.rig import Rig
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Counter, Setting
from dvfsd.jobs.records import Job, JobKind
from dvfsd.sampler.checks import power_ceiling_w
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import Sampler

COUNTER_POLL_S = 0.005  # The energy counter is polled this often, which is about as long as a reading takes.
COUNTER_WAIT_S = 0.3  # The counter moves every 100 ms, so one that stands for this long is stuck.
MIN_RUN_S = 1.0  # In a shorter run, one step of the energy counter is more than a tenth of the job's energy.


def _each_process(pid: int) -> Job:
    """Make each process a job of its own, since a meter only counts who uses its GPU."""
    return Job(str(pid), JobKind.PROCESS)


class Meter:
    """Reads the card's energy counter, and integrates its power in case there is no counter to believe."""

    def __init__(self, gpu: Gpu, rig: Rig) -> None:
        self.card = gpu.card
        self.observations: list[Observation] = []  # Since the start of the interval.
        self._gpu = gpu
        self._rig = rig
        self._sampler = Sampler(gpu, _each_process)
        # The time and the energy counter at the start of the interval.
        self._start: tuple[float, float | None] = (rig.now_s(), None)

    def poll(self, setting: Setting) -> None:
        self.observations.append(self._sampler.poll(self._rig.now_s(), setting))

    def start(self, *, when_fresh: bool = False) -> None:
        self.observations = []
        self._start = self._read_counter(when_fresh)

    def energy_j(self, end_s: float) -> float:
        """The energy used from the start until a moment just past, such as the end of a job."""
        if (seconds := end_s - self._start[0]) < MIN_RUN_S:
            raise DvfsdError(f"the job ended after {seconds:.1f} s, too soon to measure. Give it more work.")
        last_w = next((seen.power_w for seen in reversed(self.observations) if seen.power_w), 0.0)
        power_w = self.power_w()
        now_s = self._rig.now_s()
        # The counter can be read only now, so take off what was used since `end_s`, at the latest power.
        return power_w * (now_s - self._start[0]) - last_w * (now_s - end_s)

    def power_w(self, *, when_fresh: bool = False) -> float:
        """The mean power since the start."""
        (start_s, start_j), (end_s, end_j) = self._start, self._read_counter(when_fresh)
        if start_j is not None and end_j is not None:
            counted_w = (end_j - start_j) / (end_s - start_s)
            if 0 < counted_w <= power_ceiling_w(self.card):
                return counted_w
        readings = [
            (seen.power_w, seen.window_s) for seen in self.observations if seen.power_w and seen.window_s
        ]
        if not readings:
            raise DvfsdError(f"GPU {self.card.index} reports neither energy nor power. See `dvfsd doctor`.")
        return sum(watts * seconds for watts, seconds in readings) / sum(seconds for _, seconds in readings)

    def _read_counter(self, when_fresh: bool) -> tuple[float, float | None]:
        """The time and the counter. That may be 100 ms old, so `when_fresh` waits for it to move."""
        first_j = counter_j = self._gpu.read({Counter.ENERGY}).energy_j
        deadline_s = self._rig.now_s() + COUNTER_WAIT_S
        while when_fresh and first_j is not None and counter_j == first_j and self._rig.now_s() < deadline_s:
            self._rig.sleep(COUNTER_POLL_S)
            counter_j = self._gpu.read({Counter.ENERGY}).energy_j
        return self._rig.now_s(), counter_j
