"""Measuring a test kernel's speed and power on several GPUs at once, without changing any setting.

A rig is the node under test, with its driver and its source of time. A runner runs kernels on one GPU, and a
tally is the work that it has finished so far.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import mode

from msgspec import Struct, field

from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.kernels.catalogue import Kernel
from dvfsd.calibrate.measuring import polls
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.rig import Rig, Runner, Tally
from dvfsd.config.records import WorkClass
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Setting
from dvfsd.sampler.windows import mean

WARM_UP_S = 2.0  # In this time the power limiter settles and the work is classified.


class Station(Struct, frozen=True):
    """A GPU, with the runner of its kernels."""

    gpu: Gpu
    runner: Runner


class Measurement(Struct, frozen=True):
    """One kernel on one GPU, over one interval of its run. The names are those of the JSON output."""

    kernel: str
    gpu: int
    uuid: str
    start_seconds: float  # The time since the end of the warm-up.
    unit: str
    work_per_second: float
    power_watts: float | None
    work_per_joule: float | None
    sm_clock_mhz: float | None
    temperature_celsius: float | None  # The highest.
    throttled_ratio: float | None  # The share of the time that it was throttled for any reason.
    thermal_ratio: float | None  # The share of the time that it was throttled for heat.
    built_for: WorkClass | None  # The class of work that the kernel is meant to be.
    work_class: WorkClass = field(name="class")  # The class that dvfsd most often took it for.


class Failure(Struct, frozen=True):
    kernel: str
    gpu: int
    problem: str


class Loss(Struct, frozen=True):
    """How much slower a kernel ran at the end of a sustained run than at its start."""

    kernel: str
    gpu: int
    rate_lost_ratio: float


class _Trial(Meter):
    """One GPU's part in a run. A failure ends that part, and leaves the other GPUs running."""

    def __init__(self, rig: Rig, kernel: Kernel, station: Station) -> None:
        super().__init__(station.gpu, rig)
        self.kernel, self.runner = kernel, station.runner
        self.failure: Failure | None = None
        self.tallies: list[Tally] = []  # One from before the interval, and one for each of its polls.

    def start_kernel(self) -> None:
        with self._noting_failure():
            self.runner.start(self.kernel)

    def begin_interval(self) -> None:
        self.observations, self.tallies = [], self.tallies[-1:]

    def poll(self, setting: Setting) -> None:
        if not self.failure:
            with self._noting_failure():
                super().poll(setting)
                self.tallies.append(self.runner.tally())

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except DvfsdError as error:
            self.failure = Failure(self.kernel.name, self.card.index, str(error))


def stations_for(rig: Rig, gpus: Sequence[Gpu]) -> list[Station]:
    """Give each GPU a runner. For the `peer` kernel, each GPU sends to the next, in a ring."""
    peers = [gpu.card for gpu in (*gpus[1:], gpus[0])] if len(gpus) > 1 else [None]
    return [Station(gpu, rig.runner(gpu.card, peer)) for gpu, peer in zip(gpus, peers, strict=True)]


def measure(
    rig: Rig, stations: Sequence[Station], kernel: Kernel, seconds: float, intervals: int = 1
) -> Iterator[Measurement | Failure]:
    """Run a kernel on every GPU that offers it, and report each equal interval of the run as it ends."""
    trials = [_Trial(rig, kernel, station) for station in stations if station.runner.offers(kernel)]
    if not trials:
        return
    try:
        with ThreadPoolExecutor(len(trials)) as pool:  # The GPUs build and check their kernels at once.
            list(pool.map(_Trial.start_kernel, trials))
        _watch(rig, trials, WARM_UP_S)
        for interval in range(intervals):
            for trial in trials:
                trial.begin_interval()
            _watch(rig, trials, seconds / intervals)
            start_s = interval * seconds / intervals
            yield from (_summary(trial, start_s) for trial in trials if not trial.failure)
    finally:
        for trial in trials:
            trial.runner.stop()
    yield from (trial.failure for trial in trials if trial.failure)


def _watch(rig: Rig, trials: Sequence[_Trial], seconds: float) -> None:
    for _ in polls(rig, trials, seconds):
        if all(trial.failure for trial in trials):
            return


def _summary(trial: _Trial, start_s: float) -> Measurement:
    first, last, seen = trial.tallies[0], trial.tallies[-1], trial.observations
    rate = (last.work - first.work) / (last.at_s - first.at_s) if last.work > first.work else 0.0
    # The sampler's first observation, and one after a gap in the polling, has no length to divide by.
    power_w = mean(
        each.energy_j / each.window_s for each in seen if each.energy_j is not None and each.window_s
    )
    throttles = [each.throttles for each in seen if each.throttles is not None]
    return Measurement(
        kernel=trial.kernel.name,
        gpu=trial.card.index,
        uuid=trial.card.uuid,
        start_seconds=start_s,
        unit=trial.kernel.unit,
        work_per_second=rate,
        power_watts=power_w,
        work_per_joule=rate / power_w if power_w else None,
        sm_clock_mhz=mean(each.sm_mhz for each in seen),
        temperature_celsius=max((each.temp_c for each in seen if each.temp_c is not None), default=None),
        throttled_ratio=mean(bool(reasons) for reasons in throttles),
        thermal_ratio=mean("thermal" in reasons for reasons in throttles),
        built_for=trial.kernel.work_class,
        work_class=mode(each.work_class for each in seen),
    )


def power_spreads(results: Sequence[Measurement]) -> dict[str, float]:
    """By kernel, how much more the hungriest of several GPUs drew than the leanest, in the last interval."""
    watts: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for each in results:
        if each.power_watts:
            watts[each.kernel][each.gpu] = each.power_watts
    return {
        kernel: max(by_gpu.values()) / min(by_gpu.values()) - 1
        for kernel, by_gpu in watts.items()
        if len(by_gpu) > 1
    }


def rates_lost(results: Sequence[Measurement]) -> list[Loss]:
    """For each run of several intervals, the share of its first rate that it had lost by the end."""
    rates = defaultdict(list)
    for each in results:
        rates[each.kernel, each.gpu].append(each.work_per_second)
    return [
        Loss(kernel, gpu, 1 - run[-1] / run[0])
        for (kernel, gpu), run in rates.items()
        if len(run) > 1 and run[0]
    ]
