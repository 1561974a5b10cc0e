"""Sweeping one GPU's clock over kernels or a command.

Each workload is run under a cap at each clock, and gives a row of its time and power there. The actuator sets
the caps, and notices if something else sets the clock too. The meter collects the readings. Timed runs are
kept so that the daemon's estimates of slowdown can be compared with the measured ones.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean, median, median_low

from msgspec import Struct

from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.owner import CLOCK_TOLERANCE, LOADED_BUSY_SHARE
from dvfsd.base.errors import DvfsdError
from dvfsd.base.ticks import ticks
from dvfsd.calibrate.command import Launch
from dvfsd.calibrate.comparison import Comparison, compare_cap
from dvfsd.calibrate.kernels.catalogue import IDLE, Kernel
from dvfsd.calibrate.measuring import poll_until_end, polls
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.occupancy import occupant
from dvfsd.calibrate.rig import Rig, Runner
from dvfsd.calibrate.sweep.rows import MEASURED, SIMULATED, SweepRow
from dvfsd.config.records import WorkClass
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import FULL_SPEED, Card, Setting
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import POLL_S

# A sweep starts at this share of the top clock. No measured workload used its least energy that low.
LOWEST_SHARE = 0.43
# A kernel warms up for this long, which also lets the actuator notice another owner of the clock.
WARM_UP_S = 5.0
SETTLE_S = 0.6  # In this time the clock follows a new cap, and the batch that spans the change ends.
# Each clock is measured for this long, which gives the estimator three whole seconds of readings.
MEASURE_S = 3.2
# The card has this long to empty between runs, since a process stays on its list while the driver tears its
# context down.
VACATE_S = 10.0
MIN_BUSY_SHARE = 0.05  # A command that keeps the GPU less busy than this did not work on it.
WORK_UNIT = 1e12  # A kernel's time is given for this many operations or bytes.


class TimedRun(Struct, frozen=True):
    workload: str
    cap_mhz: int | None
    time_s: float
    observations: Sequence[Observation]


def compare_runs(terms: Terms, runs: Sequence[TimedRun]) -> list[Comparison]:
    """Compare each capped run with its workload's run with no cap."""
    return [
        compare_cap(
            terms,
            run.workload,
            run.cap_mhz,
            run.time_s / uncapped.time_s - 1,
            uncapped.observations,
            run.observations,
        )
        for uncapped in runs
        if uncapped.cap_mhz is None
        for run in runs
        if run.cap_mhz and run.workload == uncapped.workload
    ]


def sweep_clocks(card: Card, count: int) -> list[int]:
    """Evenly spread supported clocks, ascending.

    Starting low shows at once if the driver refuses a cap. Also, any heat left from the warm-up then adds to
    the power at the low clocks, which understates the saving and does not inflate it.
    """
    top_mhz = card.clocks_mhz[-1]
    shares = (LOWEST_SHARE + (1 - LOWEST_SHARE) * step / (count - 1) for step in range(count))
    return sorted({min(card.clocks_mhz, key=lambda mhz: abs(mhz - share * top_mhz)) for share in shares})


def kernel_seconds(clocks: int) -> float:
    return WARM_UP_S + clocks * (SETTLE_S + MEASURE_S)


def await_empty(gpu: Gpu, rig: Rig) -> None:
    for _ in ticks(rig.now_s, rig.sleep, POLL_S, VACATE_S):
        if not (why := occupant(gpu)):
            return
    raise DvfsdError(f"GPU {gpu.card.index} is no longer free: {why}. Try again when it is.")


class Sweeper:
    def __init__(self, rig: Rig, gpu: Gpu, actuator: Actuator, clocks_mhz: Sequence[int]) -> None:
        self._rig = rig
        self._gpu = gpu
        self._card = gpu.card
        self._actuator = actuator
        self._clocks_mhz = clocks_mhz
        self._meter = Meter(gpu, rig)
        self.timed_runs: list[TimedRun] = []

    def over_kernels(self, runner: Runner, kernels: Sequence[Kernel]) -> Iterator[SweepRow]:
        for kernel in kernels:
            try:
                runner.start(kernel)
                self._run_alone(WARM_UP_S)
                for mhz in self._clocks_mhz:
                    yield self._measure_kernel(runner, kernel, mhz)
            finally:
                runner.stop()

    def over_command(self, launch: Launch, name: str) -> Iterator[SweepRow]:
        """Run a command once at each clock, and yield a row for each of those runs.

        One run with no cap comes first. It warms the caches and shows the class, which a cap would blur.
        """
        self._run_command(launch)
        classes = Counter(seen.work_class for seen in self._meter.observations if seen.busy_share)
        del classes[WorkClass.IDLE]
        if not classes or fmean(seen.busy_share or 0 for seen in self._meter.observations) < MIN_BUSY_SHARE:
            raise DvfsdError(
                f"{name!r} did next to no work on GPU {self._card.index}. "
                "Let it use the GPU that CUDA_VISIBLE_DEVICES names."
            )
        workload = f"{classes.most_common(1)[0][0].value}/{name}"
        for mhz in self._clocks_mhz:
            await_empty(self._gpu, self._rig)
            self._cap(mhz)
            seconds, energy_j = self._run_command(launch)
            self._keep_run(workload, mhz, seconds)
            yield self._row(workload, mhz, seconds, energy_j / seconds)

    def _measure_kernel(self, runner: Runner, kernel: Kernel, mhz: int) -> SweepRow:
        self._cap(mhz)
        self._run_alone(SETTLE_S)
        self._meter.start(when_fresh=True)
        first = runner.tally()
        self._run_alone(MEASURE_S)
        power_w = self._meter.power_w(when_fresh=True)
        last = runner.tally()
        workload = f"{(kernel.work_class or WorkClass.UNKNOWN).value}/{kernel.name}"
        if kernel == IDLE:
            time_s = 1.0  # It does no work, so only its power matters.
        elif last.work > first.work:
            time_s = WORK_UNIT * (last.at_s - first.at_s) / (last.work - first.work)
            self._keep_run(workload, mhz, time_s)
        else:
            raise DvfsdError(f"the kernel {kernel.name} stalled at {mhz} MHz. Check it with `dvfsd bench`.")
        return self._row(workload, mhz, time_s, power_w)

    def _run_alone(self, seconds: float) -> None:
        """Poll for this long, and raise an error if a second process appears on the GPU."""
        for _ in self._polls(seconds):
            if len(self._meter.observations[-1].jobs or ()) > 1:
                raise DvfsdError(
                    f"another process began to use GPU {self._card.index}. Try again when it ends."
                )

    def _run_command(self, launch: Launch) -> tuple[float, float]:
        """Run the command once, lift the cap, and return the run's seconds and joules."""
        self._meter.poll(self._actuator.setting)
        self._meter.start()
        start_s = self._rig.now_s()
        with launch([self._card]) as ended:
            try:
                end_s = poll_until_end(self._polls(), ended)
                return end_s - start_s, self._meter.energy_j(end_s)
            finally:
                # Lift the cap before waiting for a job that may be slow to stop.
                self._actuator.apply(FULL_SPEED)

    def _polls(self, seconds: float = math.inf) -> Iterator[None]:
        """Measure, and have the actuator look out for another owner of the clock."""
        for _ in polls(self._rig, [self._meter], seconds, lambda: {self._card.uuid: self._actuator.setting}):
            # A card that is winding down would look like one that someone else has locked. So the actuator
            # sees only a loaded card, and never the poll that finds a job ended, whose utilization lags.
            yield
            seen = self._meter.observations[-1]
            if (seen.busy_share or 0) >= LOADED_BUSY_SHARE:
                self._actuator.watch(seen)

    def _cap(self, mhz: int) -> None:
        self._actuator.apply(self._setting_for(mhz))

    def _setting_for(self, mhz: int) -> Setting:
        """The setting for one clock. The top clock gets no cap, since savings are counted against that."""
        return Setting(cap_mhz=mhz) if mhz < self._clocks_mhz[-1] else FULL_SPEED

    def _keep_run(self, workload: str, mhz: int, time_s: float) -> None:
        cap_mhz = self._setting_for(mhz).cap_mhz
        self.timed_runs.append(TimedRun(workload, cap_mhz, time_s, tuple(self._meter.observations)))

    def _row(self, workload: str, mhz: int, time_s: float, power_w: float) -> SweepRow:
        settled = [seen for seen in self._meter.observations if seen.settled]
        # A card that waits for a job to start has a low clock, whether or not the cap holds.
        working = [seen for seen in settled if seen.sm_mhz and seen.busy_share]
        held_mhz = [seen.sm_mhz for seen in working or settled if seen.sm_mhz]
        if self._actuator.other_owner:
            raise DvfsdError(
                f"GPU {self._card.index}: {self._actuator.other_owner}. Stop that, then try again."
            )
        if held_mhz and median(held_mhz) > mhz * (1 + CLOCK_TOLERANCE):
            raise DvfsdError(
                f"GPU {self._card.index} ran at {median(held_mhz):.0f} MHz under a cap of {mhz} MHz. "
                "Stop whatever else sets its clock, and check it with `dvfsd selftest`."
            )
        # Utilization lags, so the poll that finds the work ended shows a busy card at its idle clock. A clock
        # counts as a busy one only if the next poll finds the card busy too.
        busy_mhz = [
            seen.sm_mhz
            for seen, following in pairwise(settled)
            if seen.sm_mhz and seen.busy_share and following.busy_share
        ]
        # Curves go by the clock that the card holds, which a power limit or its boost keeps below the cap.
        if busy_mhz and fmean(busy_mhz) < mhz * (1 - CLOCK_TOLERANCE):
            mhz = round(fmean(busy_mhz))
        memory_mhz = [seen.mem_mhz for seen in settled if seen.mem_mhz]
        windows = [seen.work for seen in settled if seen.work]
        dram = [work.amounts.dram / work.seconds for work in windows if work.amounts and work.amounts.dram]
        return SweepRow(
            source=SIMULATED if self._card.simulated else MEASURED,
            card=self._card.name,
            workload=workload,
            sm_mhz=mhz,
            mem_mhz=median_low(memory_mhz) if memory_mhz else None,
            time_s=time_s,
            power_w=power_w,
            dram_util=fmean(dram) if dram else None,
        )
