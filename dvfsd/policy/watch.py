"""What every policy remembers of one GPU, whatever runs on it.

An observation is one poll of the GPU, and a window is about a second of polls. A class is a kind of work,
such as compute or memory. A lever is the driver's control that imposes a cap.
"""

import math
from collections.abc import Mapping

from msgspec import Struct

from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import Lever
from dvfsd.jobs.records import Job
from dvfsd.sampler.records import Observation

SILENT_S = 2.0  # A GPU's latest reading is too old to act on after this, and its worker is likely stuck.
CLASS_MEMORY_S = 300.0  # A class of work that was seen this recently may come back at any moment.
POWER_LEAP = 1.3  # From one poll to the next, an idle card's power rises by far less than this factor.


class Watch(Struct, frozen=True):
    latest: Observation
    first_seen_s: float
    job_since_s: float
    class_since_s: float
    active_s: float  # When it was last seen doing anything, or could not be seen to be idle.
    trusted_s: float = -math.inf  # When its utilization could last be read and believed.
    busy_share: float = 0.0  # The busy share of the last whole window.
    last_window_s: float = -math.inf  # When the last whole window ended.
    window_length_s: float = 0.0
    class_seen_s: Mapping[WorkClass, float] = {}  # When each class last ended a window.
    uncapped: Observation | None = None  # The last observation with no setting in force.
    sees_starts: bool = False  # A job that appears now is new, not one that ran before the watch began.
    jobs: tuple[Job, ...] | None = None  # As last known.

    @property
    def idle_s(self) -> float:
        return self.latest.end_s - self.active_s

    @property
    def classes(self) -> list[WorkClass]:
        """The classes of its recent work, or only `unknown` if none was named."""
        recent = (each for each, s in self.class_seen_s.items() if self.latest.end_s - s < CLASS_MEMORY_S)
        return [each for each in recent if each not in (WorkClass.IDLE, WorkClass.UNKNOWN)] or [
            WorkClass.UNKNOWN
        ]


def _imposed(observation: Observation, lever: Lever) -> bool:
    """Whether the policy holds the card back. Beside a clock lever, a power limit is the power budget's."""
    setting = observation.setting
    return setting.cap_mhz is not None or (lever is Lever.POWER_LIMIT and setting.power_limit_w is not None)


def _power_leapt(watch: Watch, observation: Observation) -> bool:
    """Whether new work shows in the power of a capped card. Its utilization may lag by a second."""
    before = watch.latest
    is_same_cap = before.settled and observation.setting == before.setting and before.setting.cap_mhz
    return bool(is_same_cap and before.power_w and (observation.power_w or 0) > POWER_LEAP * before.power_w)


def watched(watch: Watch | None, observation: Observation, lever: Lever) -> Watch:
    """What is remembered of a GPU after one more observation. `watch` is None for the first."""
    now_s = observation.end_s
    watch = watch or Watch(observation, now_s, now_s, now_s, now_s)
    # A job that predates the watch shows in its first moments. One that follows an empty GPU, or shows later,
    # is taken to be new.
    sees_starts = watch.sees_starts or observation.jobs == () or now_s - watch.first_seen_s > SILENT_S
    jobs = watch.jobs if observation.jobs is None else observation.jobs
    # The job counts as new only if none of the earlier jobs remains.
    if watch.jobs is not None and jobs != watch.jobs and set(jobs or ()).isdisjoint(watch.jobs):
        watch = Watch(observation, watch.first_seen_s, now_s, now_s, now_s)  # A new job inherits nothing.
    return Watch(
        latest=observation,
        first_seen_s=watch.first_seen_s,
        job_since_s=watch.job_since_s,
        class_since_s=watch.class_since_s if observation.work_class is watch.latest.work_class else now_s,
        active_s=watch.active_s if observation.is_idle and not _power_leapt(watch, observation) else now_s,
        trusted_s=watch.trusted_s if observation.doubt or observation.busy_share is None else now_s,
        busy_share=work.busy_s / work.seconds if (work := observation.work) else watch.busy_share,
        last_window_s=now_s if work else watch.last_window_s,
        window_length_s=work.seconds if work else watch.window_length_s,
        class_seen_s={**watch.class_seen_s, observation.work_class: now_s} if work else watch.class_seen_s,
        uncapped=observation if observation.settled and not _imposed(observation, lever) else watch.uncapped,
        sees_starts=sees_starts,
        jobs=jobs,
    )
