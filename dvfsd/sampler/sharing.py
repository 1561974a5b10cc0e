"""Who did the work on a GPU that several jobs share, or that has graphics beside its compute work.

The driver can give each process's mean use since it was last asked. Asking costs 2 ms of CPU, so a GPU
is asked only while it is shared and busy.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean

from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Counter
from dvfsd.jobs.records import Job
from dvfsd.sampler.records import BUSY_SHARE

# Each process's use is read this often. The driver gives each 0.2 s wholly to one process, so one reading is
# rough, and only sums of them are accurate.
PERIOD_S = 2.0
GRAPHICS_READINGS = 10  # Graphics is judged over this many, so that one redrawn window does not lift a cap.
# Graphics counts only if it is at least this share of the GPU's work. A game beside a compute job takes turns
# with it, and a blinking cursor takes far less.
MIN_GRAPHICS_SHARE = 0.1


class Sharing:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._jobs: Mapping[int, Job] = {}  # By pid, as last listed.
        self._graphics_pids: tuple[int, ...] = ()
        self._due_s: float | None = None  # None while there is nothing to tell apart.
        # These three cover the time since the last reading.
        self._seen: dict[int, Job] = {}  # By pid, including processes that have since ended.
        self._busy_shares: list[float] = []
        self._jobs_changed = False
        self._last_use: dict[Job, float] = {}
        self._recent: deque[Mapping[int, float]] = deque(maxlen=GRAPHICS_READINGS)
        # The graphics processes that really work the card. None until that is known.
        self.drawing_pids: tuple[int, ...] | None = None

    @property
    def watching(self) -> bool:
        """Whether a later reading will cover this moment."""
        return self._due_s is not None

    def note_processes(self, jobs: Mapping[int, Job], graphics_pids: tuple[int, ...]) -> None:
        if self.watching:
            self._jobs_changed = set(jobs.values()) != set(self._jobs.values())
            self._seen.update(self._jobs)
        self._jobs, self._graphics_pids = jobs, graphics_pids
        if not graphics_pids:
            self._recent.clear()
            self.drawing_pids = None

    def poll(self, now_s: float, busy_share: float) -> Mapping[Job, float] | None:
        """Each job's use since the last reading, in percent, or None if no reading is due.

        The result is empty or all zeros if the GPU was idle, or the driver does not say who used it.
        """
        shared = bool(self._graphics_pids) or len(set(self._jobs.values())) > 1
        if self._due_s is None:
            if shared and Counter.PROCESS_USE in self._gpu.card.counters:
                self._due_s = now_s + PERIOD_S
            return None
        self._busy_shares.append(busy_share)
        if now_s < self._due_s and not self._jobs_changed:
            return None
        use_pct = self._read() if fmean(self._busy_shares) >= BUSY_SHARE else {}
        self._judge_graphics(use_pct)
        by_job = self._by_job(use_pct)
        self._due_s = now_s + PERIOD_S if shared else None
        self._seen, self._busy_shares, self._jobs_changed = {}, [], False
        return by_job

    def _by_job(self, use_pct: Mapping[int, float] | None) -> Mapping[Job, float]:
        """Add up the processes' use by job.

        If the driver names no process, as may happen once one has ended, the last result is repeated, but
        only once.
        """
        earlier, self._last_use = self._last_use, defaultdict(float)
        if use_pct is None:
            return earlier
        for pid, job in {**self._seen, **self._jobs}.items():
            self._last_use[job] += use_pct.get(pid, 0)
        return self._last_use

    def _read(self) -> Mapping[int, float] | None:
        """None if the driver does not say who did this work."""
        use_pct = self._gpu.read({Counter.PROCESS_USE}).use_pct or {}
        return {pid: pct for pid, pct in use_pct.items() if 0 < pct <= 100} or None

    def _judge_graphics(self, use_pct: Mapping[int, float] | None) -> None:
        """Set `drawing_pids` to the graphics processes that did work, if together they did enough."""
        if use_pct is None or not self._graphics_pids:
            self._recent.clear()
            self.drawing_pids = None
            return
        self._recent.append(use_pct)
        drawn = {pid: sum(each.get(pid, 0) for each in self._recent) for pid in self._graphics_pids}
        total = sum(sum(each.values()) for each in self._recent)
        significant = sum(drawn.values()) >= MIN_GRAPHICS_SHARE * total
        self.drawing_pids = tuple(pid for pid in drawn if significant and drawn[pid])
