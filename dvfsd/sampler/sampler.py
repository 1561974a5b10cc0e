"""From one GPU's counters to observations, reading each counter no more often than it is worth.

Cheap counters are read at every poll. Costly ones, such as GPM (the fine counters of Hopper and later cards),
are read once in a window of about a second.

A setting is the clock cap and power limit that dvfsd has applied. A class is a kind of work, such as compute
or memory. A gap is a time with no polls, as when the node was suspended.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Set
from functools import lru_cache
from statistics import median_low

from dvfsd.config.records import WorkClass
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import FULL_SPEED, Card, Counter, Gpm, Link, Sample, Setting, Traffic
from dvfsd.jobs.records import Job
from dvfsd.sampler import windows
from dvfsd.sampler.checks import plausible, power_ceiling_w
from dvfsd.sampler.classifier import Classifier
from dvfsd.sampler.energy import EnergyMeter
from dvfsd.sampler.gaps import GapDetector
from dvfsd.sampler.records import Gap, Observation, WorkDone
from dvfsd.sampler.sharing import Sharing
from dvfsd.sampler.windows import Reading
from dvfsd.sampler.work import work_done

POLL_S = 0.2  # Utilization has a new value this often.
SLOW_POLL_S = 0.5  # The longest interval at which a new class is still named within 3 s.

EVERY_POLL = frozenset({Counter.UTILIZATION, Counter.CLOCKS, Counter.POWER, Counter.EVENT_REASONS})
# Each reading of these ends one window and begins the next.
WINDOWED = frozenset({Counter.GPM, Counter.NVLINK, Counter.PCIE, Counter.TEMPERATURE})
WINDOW_S = 1.0  # A window lasts this long, since GPM and PCIe cost 2 to 4 ms of CPU a reading.
# A window lasts this long on an idle GPU, and on steady work that is only observed, since those have less to
# tell.
QUIET_WINDOW_S = 2.6
MIN_WINDOW_S = 0.1  # Over a shorter time, GPM reports success with zeros.
PERIODS_S = {
    Counter.PROCESSES: 0.8,  # At this period, a new job is seen within a second.
    Counter.POWER_LIMIT: 3.0,
    Counter.MEDIA: 5.0,  # It is read only at zero utilization, when it decides whether the GPU is idle.
    Counter.ENERGY: 10.0,  # It costs 4 to 7 ms of CPU, but at 30 s bursty work is out by over 1%.
}
ENERGY_RETRY_S = 1.0

# A card takes the first of these times to reach a new clock after a setter returns. Published delays run from
# 5 ms to 0.5 s, so the wait goes on, up to the second, while the reported clock has not followed.
CLOCK_DELAY_S, LONGEST_CLOCK_DELAY_S = 0.1, 0.7
# A card may report the supported clock just above or below its cap. This factor is about the size of that
# step, so a reported clock within it counts as the cap.
REPORTED_CLOCK_MARGIN = 1.01
# A utilization covers 200 ms, and may have been computed 200 ms before it is read.
UTILIZATION_SETTLE_S = CLOCK_DELAY_S + 0.4
MEAN_POWER_SETTLE_S = CLOCK_DELAY_S + 1.1
# On these, nvmlDeviceGetPowerUsage is itself instantaneous. On later cards it is a 1 s mean.
INSTANT_POWER_ARCHITECTURES = frozenset({"kepler", "maxwell", "pascal", "volta", "turing"})
INSTANT_POWER_NAMES = re.compile(r"\bA(100|800|30)X?\b")  # The GA100 chip, unlike the rest of Ampere.

# Counters must contradict each other for this many polls, since fewer can all fall into the gaps of bursty
# work.
CONTRADICTING_POLLS = 5
PCIE_READINGS = 3  # The class goes by the median of this many PCIe readings, since each sees only 20 ms.
MAX_PID = 2**22  # Linux allows no more.
# These are the bits of NVML's clock event reasons, by the cause that holds the clock down.
# "Reliability" (0x400) is left out: that is the voltage at which a healthy card stops boosting.
THROTTLE_BITS = {
    "power": 0x4,
    "thermal": 0x20 | 0x40,
    "hardware": 0x8 | 0x80,
    "sync_boost": 0x10,
    "board": 0x200,
}


class Sampler:
    def __init__(self, gpu: Gpu, identify: Callable[[int], Job | None]) -> None:
        self._gpu = gpu
        self._card = gpu.card
        self._identify = identify
        self._meter = EnergyMeter(power_ceiling_w(gpu.card))
        self._gaps = GapDetector()
        self._setting = FULL_SPEED
        self._old_cap_mhz: int | None = None
        self._set_s = self._changed_s = -math.inf  # When the setting was made, and when the card took it up.
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Forget all that a gap between polls makes stale."""
        self._classifier = Classifier()
        self._class = WorkClass.UNKNOWN
        self._polled_s: float | None = None
        self._busy = False
        self._jobs: tuple[Job, ...] | None = None
        self._pids: frozenset[int] = frozenset()
        self._graphics = False
        self._sharing = Sharing(self._gpu)
        self._may_idle = True  # False while video or a display may keep the card at work at zero utilization.
        self._due_s = dict.fromkeys(PERIODS_S, -math.inf)
        self._limits = Sample()  # The last one that read the power limit. A lost reading is no new limit.
        self._temp_c: float | None = None

        self._window_start_s = -math.inf
        self._window: list[Reading] = []
        self._recent: deque[Reading] = deque(maxlen=CONTRADICTING_POLLS)
        self._gpm: Gpm | None = None
        self._links: Mapping[Link, Traffic] = {}
        self._link_share: float | None = None
        self._pcie_shares: deque[float] = deque(maxlen=PCIE_READINGS)
        # These say why GPM, or a utilization of zero, cannot be believed, if other counters contradict it.
        self._gpm_doubt = self._zero_doubt = ""

    def poll(
        self, now_s: float, setting: Setting, set_at_s: float | None = None, suspended_s: float = 0.0
    ) -> Observation:
        """Observe the time since the last poll. The first observation, and one after a gap, has no length.

        A new `setting` is taken to have been applied straight after that poll, unless `set_at_s` says when.
        `suspended_s` is how long the node has slept since then, which the monotonic clock leaves out.
        """
        gap_s = 0.0 if self._polled_s is None else self._gaps.gap_s(now_s - self._polled_s + suspended_s)
        if gap_s:
            self._start_afresh()
        start_s = now_s if self._polled_s is None else self._polled_s
        if setting != self._setting:
            self._old_cap_mhz, self._setting = self._setting.cap_mhz, setting
            self._set_s = self._changed_s = start_s if set_at_s is None else set_at_s
            self._due_s[Counter.POWER_LIMIT] = now_s
        window_ends = self._window_ends(now_s)
        counters = self._due(now_s, window_ends)
        raw = self._gpu.read(counters)
        sample = plausible(raw, self._card)
        self._polled_s = now_s
        if now_s - self._set_s < LONGEST_CLOCK_DELAY_S and self._clock_lags(sample.sm_mhz):
            self._changed_s = now_s
        gap = Gap(gap_s, self._meter.cross_gap(gap_s, sample.energy_j)) if gap_s else None
        power_w = sample.power_instant_w or sample.power_w
        self._note_slow_counters(now_s, sample, counters)

        reading = self._reading(now_s, sample, power_w)
        self._window.append(reading)
        self._recent.append(reading)
        mean_power_w = None if _reads_instant_power(self._card) else sample.power_w
        work = self._end_window(now_s, sample, mean_power_w) if window_ends else None
        self._follow_processes(sample, counters)
        busy_share = None if sample.util_gpu_pct is None else sample.util_gpu_pct / 100
        use_by_job = self._sharing.poll(now_s, busy_share or 0.0)
        self._class = self._classifier.update(reading, self._gpm, self._link_share, may_idle=self._may_idle)
        settle_s = (
            MEAN_POWER_SETTLE_S if mean_power_w and not sample.power_instant_w else UTILIZATION_SETTLE_S
        )

        return Observation(
            uuid=self._card.uuid,
            start_s=start_s,
            end_s=now_s,
            setting=setting,
            work_class=self._class,
            settled=now_s - self._changed_s >= settle_s,
            jobs=self._jobs,
            use_by_job=use_by_job,
            awaits_use=self._sharing.watching,
            pids=self._pids,
            # `drawing_pids` is () once the graphics processes are known to do little, and None until judged.
            graphics=self._graphics and self._sharing.drawing_pids != (),
            busy_share=busy_share,
            work=work,
            doubt=self._doubt(raw, sample),
            energy_j=self._meter.add(
                now_s - start_s, power_w, None if gap else sample.energy_j, mean_power_w
            ),
            energy_from_counter=self._meter.from_counter,
            counter_ratio=self._meter.counter_ratio,
            power_w=power_w,
            mean_power_w=mean_power_w,
            power_limit_w=self._limits.power_limit_w,
            requested_limit_w=self._limits.requested_limit_w,
            power_features=self._limits.power_features,
            sm_mhz=sample.sm_mhz,
            mem_mhz=sample.mem_mhz,
            util_mem_pct=sample.util_mem_pct,
            temp_c=self._temp_c,
            throttles=reading.throttles,
            links=self._links,
            gap=gap,
        )

    def _clock_lags(self, sm_mhz: int | None) -> bool:
        """Whether the clock is still above a new cap, or still at an old one that was lifted."""
        cap_mhz, old_mhz = self._setting.cap_mhz or math.inf, self._old_cap_mhz or math.inf
        if sm_mhz is None:
            return False
        return sm_mhz > cap_mhz * REPORTED_CLOCK_MARGIN or sm_mhz == old_mhz < cap_mhz

    def _window_ends(self, now_s: float) -> bool:
        length_s = now_s - self._window_start_s
        # A window that spans a change measures nothing, so it is cut short once the clock has followed.
        spans_change = self._window_start_s < self._changed_s + CLOCK_DELAY_S <= now_s
        if spans_change:
            return length_s > MIN_WINDOW_S
        # A brief setting, as when the policy lifts a cap to measure the work, must get whole windows even if
        # the GPU is idle.
        quiet = now_s - self._changed_s > QUIET_WINDOW_S and self._is_quiet()
        return length_s >= (QUIET_WINDOW_S if quiet else WINDOW_S) - POLL_S / 2

    def _is_quiet(self) -> bool:
        """Whether long windows will do: the GPU is idle, or its work is steady and polled slowly.

        New work ends this, and with it a long window. A policy that times the work under trial caps needs
        short windows. It gets them because the engine then polls fast.
        """
        if self._class is WorkClass.IDLE:
            return True
        recent = self._recent
        # The last five polls span 0.8 s at `POLL_S`, and 2 s at `SLOW_POLL_S`.
        slow = len(recent) == recent.maxlen and recent[-1].at_s - recent[0].at_s > 1.5 * WINDOW_S
        # A transfer can begin or end with no change in the cheap counters.
        return slow and self._class in (WorkClass.COMPUTE, WorkClass.MEMORY) and windows.is_steady(recent)

    def _due(self, now_s: float, window_ends: bool) -> Set[Counter]:
        due = {counter for counter, due_s in self._due_s.items() if now_s >= due_s - POLL_S / 2}
        if window_ends:
            due |= WINDOWED
        if self._gpm and Link.PCIE in self._gpm.links:  # GPM already shows the PCIe traffic.
            due.discard(Counter.PCIE)
        if self._busy:
            due.discard(Counter.MEDIA)
        return (EVERY_POLL | due) & self._card.counters

    def _note_slow_counters(self, now_s: float, sample: Sample, counters: Set[Counter]) -> None:
        for counter in PERIODS_S.keys() & counters:
            self._due_s[counter] = now_s + PERIODS_S[counter]
        if Counter.POWER_LIMIT in counters and (sample.power_limit_w or not self._limits.power_limit_w):
            self._limits = sample
        if Counter.MEDIA in counters:
            self._may_idle = sample.media_active is False
        has_power = sample.power_w or sample.power_instant_w
        # Read the counter again soon if it gave nothing, or if it is the only source of energy.
        if Counter.ENERGY in counters and not (sample.energy_j and has_power):
            self._due_s[Counter.ENERGY] = now_s + ENERGY_RETRY_S

    def _reading(self, now_s: float, sample: Sample, power_w: float | None) -> Reading:
        top_mhz = self._card.max_sm_mhz
        limit_w = self._card.default_power_limit_w or self._limits.power_limit_w
        return Reading(
            at_s=now_s,
            util_gpu_pct=sample.util_gpu_pct,
            util_mem_pct=sample.util_mem_pct,
            sm_mhz=sample.sm_mhz,
            power_w=power_w,
            throttles=None if sample.event_reasons is None else _throttles(sample.event_reasons),
            clock_share=sample.sm_mhz / top_mhz if sample.sm_mhz and top_mhz else None,
            power_share=power_w / limit_w if power_w and limit_w else None,
            capped=self._setting != FULL_SPEED,
            settled=now_s - self._changed_s >= UTILIZATION_SETTLE_S,
        )

    def _end_window(self, now_s: float, sample: Sample, mean_power_w: float | None) -> WorkDone | None:
        """Begin a new window, and return the last one's work, or None if that cannot be measured."""
        readings, start_s = self._window, self._window_start_s
        self._window, self._window_start_s, self._temp_c = [], now_s, sample.temp_c
        began = math.isfinite(start_s)
        self._gpm = gpm = sample.gpm if began else None
        # A window cut short is too brief to hold one counter against another, so the last verdict stands.
        if len(self._recent) == CONTRADICTING_POLLS and now_s - start_s >= WINDOW_S - POLL_S / 2:
            self._gpm_doubt = windows.gpm_contradiction(gpm, self._recent, self._card) if gpm else ""
            self._zero_doubt = windows.utilization_contradiction(gpm, self._recent)
        if self._gpm_doubt:
            self._gpm = gpm = None
        self._note_links(sample, gpm)
        if not began or start_s < self._changed_s + CLOCK_DELAY_S or self._zero_doubt:
            return None
        # The work goes by this window's own traffic. The smoothed `_link_share` is only for the class.
        link_share = windows.link_share(self._links, self._card) or 0.0
        return work_done(now_s - start_s, readings, gpm, link_share, mean_power_w, self._class)

    def _note_links(self, sample: Sample, gpm: Gpm | None) -> None:
        links = {Link.NVLINK: sample.nvlink} if sample.nvlink else {}
        links.update(gpm.links if gpm else {})
        self._link_share = windows.link_share(links, self._card)
        # Without GPM's figure, PCIe traffic comes from brief samples, which are smoothed.
        if sample.pcie and Link.PCIE not in links:
            links[Link.PCIE] = sample.pcie
            self._pcie_shares.append(windows.link_share({Link.PCIE: sample.pcie}, self._card) or 0)
            self._link_share = max(self._link_share or 0, median_low(self._pcie_shares))
        self._links = links

    def _follow_processes(self, sample: Sample, counters: Set[Counter]) -> None:
        """Find the jobs on the GPU. When work begins, the processes are read at once, even if not due."""
        work_began = bool(sample.util_gpu_pct) and not self._busy
        self._busy = bool(sample.util_gpu_pct)
        if Counter.PROCESSES not in counters:
            if not (work_began and Counter.PROCESSES in self._card.counters):
                return
            sample = self._gpu.read({Counter.PROCESSES})
        pids = sample.pids
        # A graphics process counts as a job only if it does a real share of the work.
        drawing = (pid for pid in self._sharing.drawing_pids or () if pid in sample.graphics_pids)
        working = (*(pids or ()), *drawing)
        by_pid = {pid: job for pid in working if 0 < pid <= MAX_PID and (job := self._identify(pid))}
        if pids is not None:
            self._pids, self._graphics = frozenset(pids), sample.graphics
            self._sharing.note_processes(by_pid, sample.graphics_pids)
        jobs = set(by_pid.values())
        # A busy GPU that lists no process has one that is hidden from us, as from inside a container.
        empty = pids == () and not self._busy
        found = tuple(sorted(jobs, key=lambda job: job.id)) if jobs or empty else None
        if found != self._jobs and Counter.MEDIA not in counters:
            self._due_s[Counter.MEDIA] = -math.inf  # Video comes and goes with its process.
        self._jobs = found

    def _doubt(self, raw: Sample, sample: Sample) -> str:
        if (raw.util_gpu_pct, raw.util_mem_pct) != (sample.util_gpu_pct, sample.util_mem_pct):
            return "utilization reads outside 0 to 100%"
        return self._gpm_doubt or self._zero_doubt


def _reads_instant_power(card: Card) -> bool:
    return card.architecture in INSTANT_POWER_ARCHITECTURES or bool(INSTANT_POWER_NAMES.search(card.name))


@lru_cache(maxsize=64)
def _throttles(event_reasons: int) -> frozenset[str]:
    return frozenset(name for name, bits in THROTTLE_BITS.items() if event_reasons & bits)
