"""What every policy remembers of one GPU, whatever runs on it."""

import math

from msgspec import Struct

from dvfsd.policy.expected import modelled_effect
from dvfsd.records import Effect, Job, Lever, Observation, Terms, WorkClass

CLOCK_TOLERANCE = 1.01  # A card may report a step more or less than it was asked for.
SILENT_S = 2.0  # A GPU's latest reading is too old to act on after this, and its worker is likely stuck.


class Watch(Struct, frozen=True):
    latest: Observation
    first_seen_s: float
    class_since_s: float
    active_s: float  # When it was last seen doing anything, or could not be seen to be idle.
    trusted_s: float = -math.inf  # When its utilization could last be read and believed.
    busy_share: float = 0.0  # Of the last whole window.
    uncapped: Observation | None = None  # The last one with no setting in force.
    sees_starts: bool = False  # A job that appears now is new, not one that ran before the watch began.
    jobs: tuple[Job, ...] | None = None  # As last known.
    ignores_cap: bool = False  # It ran faster than its cap, when one had last had time to take effect.

    @property
    def idle_s(self) -> float:
        return self.latest.end_s - self.active_s


def _imposed(observation: Observation, lever: Lever) -> bool:
    """Whether the policy holds the card back. Beside a clock lever, a power limit is the power budget's."""
    setting = observation.setting
    return setting.cap_mhz is not None or (lever is Lever.POWER_LIMIT and setting.power_limit_w is not None)


def watched(watch: Watch | None, observation: Observation, lever: Lever) -> Watch:
    now_s = observation.end_s
    watch = watch or Watch(observation, now_s, now_s, now_s)
    sees_starts = watch.sees_starts or observation.jobs == () or now_s - watch.first_seen_s > SILENT_S
    jobs = watch.jobs if observation.jobs is None else observation.jobs
    if watch.jobs is not None and jobs != watch.jobs and set(jobs or ()).isdisjoint(watch.jobs):
        watch = Watch(observation, watch.first_seen_s, now_s, now_s)  # A new job inherits nothing.
    # The class is smoothed, and so lags the start of new work. Utilization does not.
    idle = observation.work_class is WorkClass.IDLE and observation.busy_share == 0
    return Watch(
        latest=observation,
        first_seen_s=watch.first_seen_s,
        class_since_s=watch.class_since_s if observation.work_class is watch.latest.work_class else now_s,
        active_s=watch.active_s if idle else now_s,
        trusted_s=watch.trusted_s if observation.doubt or observation.busy_share is None else now_s,
        busy_share=work.busy_s / work.seconds if (work := observation.work) else watch.busy_share,
        uncapped=observation if observation.settled and not _imposed(observation, lever) else watch.uncapped,
        sees_starts=sees_starts,
        jobs=jobs,
        ignores_cap=_ignores_cap(watch.ignores_cap, observation),
    )


def _ignores_cap(before: bool, observation: Observation) -> bool:
    cap_mhz = observation.setting.cap_mhz
    if cap_mhz is None or not observation.settled:
        return before
    return (observation.sm_mhz or 0) > cap_mhz * CLOCK_TOLERANCE


def effect_by_profile(terms: Terms, observation: Observation, uncapped_mhz: float | None) -> Effect:
    """The modelled effect of the setting in force, for work that has no reference."""
    cap_mhz, held_mhz = observation.setting.cap_mhz, observation.sm_mhz
    if not _imposed(observation, terms.lever) or not held_mhz or not uncapped_mhz:
        return Effect()
    if cap_mhz is not None and held_mhz * CLOCK_TOLERANCE < cap_mhz:
        uncapped_mhz = held_mhz  # Something else holds the clock down, so the cap saves nothing.
    return modelled_effect(terms.profile, observation.work_class, uncapped_mhz, held_mhz)
