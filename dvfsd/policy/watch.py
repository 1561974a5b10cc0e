"""What every policy remembers of one GPU, whatever runs on it."""

import math

from msgspec import Struct

from dvfsd.policy.model import modelled_effect
from dvfsd.records import FULL_SPEED, Effect, Observation, Profile, WorkClass

SILENT_S = 2.0  # Ten missed polls: the worker is stuck, and its last word is too old to act on.


class Watch(Struct, frozen=True):
    latest: Observation
    first_seen_s: float
    class_since_s: float
    active_s: float  # When it was last seen doing anything, or could not be seen to be idle.
    progress_s: float = -math.inf  # When a progress signal was last strong enough to use.
    uncapped: Observation | None = None  # The last one with no setting in force.
    sees_starts: bool = False  # A job that appears now is new, not one that ran before the watch began.

    @property
    def idle_s(self) -> float:
        return self.latest.end_s - self.active_s


def watched(watch: Watch | None, observation: Observation, *, has_signal: bool) -> Watch:
    now_s = observation.end_s
    watch = watch or Watch(observation, now_s, now_s, now_s)
    # The class is smoothed, and so lags the start of new work. Utilization does not.
    idle = observation.work_class is WorkClass.IDLE and observation.busy_share == 0
    return Watch(
        observation,
        watch.first_seen_s,
        watch.class_since_s if observation.work_class is watch.latest.work_class else now_s,
        watch.active_s if idle else now_s,
        now_s if has_signal else watch.progress_s,
        observation if observation.setting == FULL_SPEED and observation.settled else watch.uncapped,
        watch.sees_starts or observation.jobs == () or now_s - watch.first_seen_s > SILENT_S,
    )


def effect_by_profile(profile: Profile, observation: Observation, uncapped_mhz: float | None) -> Effect:
    """The modelled effect of the setting in force, for work that has no reference."""
    setting, held_mhz = observation.setting, observation.sm_mhz
    if setting == FULL_SPEED or not held_mhz or not uncapped_mhz:
        return Effect()
    if setting.cap_mhz is not None and held_mhz < setting.cap_mhz:
        uncapped_mhz = held_mhz  # Something else holds the clock down, so the cap saves nothing.
    return modelled_effect(profile, observation.work_class, uncapped_mhz, held_mhz)
