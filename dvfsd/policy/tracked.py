"""All that the policy knows of one GPU, and what it concludes of each poll.

A poll is one reading of the GPU, and a window is about a second of polls. The baseline is the same work with
no cap.

The terms are the settings in force for the GPU, and the watch holds its recent readings. The estimator fits a
model of the work, and a curve is that model's time and power under each cap.
"""

import math

from msgspec.structs import replace

from dvfsd.config.records import Mode, PolicyName
from dvfsd.estimate.curve import Curve
from dvfsd.estimate.effect import Effects, Poll, with_limit
from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.ranges import Ranged
from dvfsd.estimate.records import Effect
from dvfsd.estimate.server_baseline import ServedPoll, ServerBaseline
from dvfsd.gpu.records import FULL_SPEED, Lever
from dvfsd.policy.deep_idle import DeepIdle
from dvfsd.policy.power.limits import controller_limit_w
from dvfsd.policy.records import Terms
from dvfsd.policy.watch import Watch, watched
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import REPORTED_CLOCK_MARGIN


class Tracked:
    def __init__(self, terms: Terms, first: Observation) -> None:
        self.terms = terms
        self.watch: Watch = watched(None, first, terms.lever)
        self.wake_debt_s = 0.0  # Delay from leaving the idle cap that the work since has not earned back.
        self.deep_idle = DeepIdle()
        self.failed = False  # The policy raised an exception on this job.
        self._estimator: Estimator | None = None
        self._window_curve: Curve | None = None
        self._effects = Effects()
        self._server = ServerBaseline()

    @property
    def estimator(self) -> Estimator:
        self._estimator = self._estimator or Estimator(self.terms)
        return self._estimator

    @property
    def job(self) -> str:
        """The key of the GPU's job. Work that has no known job stands alone, under the GPU's UUID."""
        return self.terms.team or self.terms.card.uuid

    def note(self, seen: Observation) -> None:
        """Take in one observation. If it shows a new job, forget all that was learned of the last one."""
        before, self.watch = self.watch, watched(self.watch, seen, self.terms.lever)
        if self.watch.job_since_s != before.job_since_s:
            self._estimator, self._effects, self.wake_debt_s, self.failed = None, Effects(), 0.0, False
            self.deep_idle, self._server = DeepIdle(), ServerBaseline()
        self.deep_idle.note(seen)

    @property
    def window_curve(self) -> Curve:
        """What each cap would do to the work of the last busy window."""
        curve, estimator = self._window_curve, self.estimator
        if not curve or curve.model is not estimator.model or curve.amounts is not estimator.latest:
            curve = self._window_curve = estimator.curve_for(estimator.latest)
        return curve

    def cap_in_force(self, seen: Observation) -> int | None:
        """The clock that the policy holds the card to, if it does."""
        if self._limits_for_clock(seen):
            # The present clock counts as the cap, unless the card names throttles and power is not one.
            return seen.sm_mhz if "power" in (seen.throttles or ("power",)) else None
        cap_mhz = seen.setting.cap_mhz
        held_mhz = seen.sm_mhz or cap_mhz
        # A clock above the cap shows that the cap has not taken effect.
        if cap_mhz is None or (held_mhz or 0) > cap_mhz * REPORTED_CLOCK_MARGIN:
            return None
        # An idle card that runs below its cap would do so without one.
        below = seen.busy_share == 0 and (held_mhz or 0) * REPORTED_CLOCK_MARGIN < cap_mhz and seen.settled
        return None if below else cap_mhz

    def effect(self, seen: Observation, job_busy_share: float, job_slowdown: Ranged) -> Effect:
        """What the setting in force did to this poll's time and energy.

        `job_busy_share` is this GPU's busy share or, if it waits for a busier GPU of its job, that one's.
        `job_slowdown` is the slowdown that the job's other GPUs cause.
        """
        if self.terms.mode is Mode.OBSERVE and seen.setting == FULL_SPEED:
            return Effect()
        curve, cap_mhz = self.window_curve, self.cap_in_force(seen)
        if seen.work and seen.work.busy_s:
            self._effects.close_window(curve, self.estimator.missed_s)
        served = self._served(seen, curve, cap_mhz, job_busy_share)
        effect, baseline_mhz = Effect(), curve.baseline_mhz
        # `baseline_mhz` is the clock that heat alone would impose. While heat binds, the cap changes nothing.
        held_by_heat = (
            baseline_mhz and baseline_mhz <= (cap_mhz or math.inf) and "thermal" in (seen.throttles or ())
        )
        if (cap_mhz or baseline_mhz) and not held_by_heat:
            poll = Poll(cap_mhz, seen.window_s, job_busy_share, job_slowdown, served)
            effect = self._effects.of(curve, poll, seen.energy_j or 0.0)
        before = self.watch.uncapped
        if cap_mhz and before and before.end_s > self.watch.active_s and before.power_w and seen.power_w:
            # It has been idle since a poll with no cap, so the saving is at most the measured fall in power.
            fallen = max(effect.energy_ratio, seen.power_w / before.power_w)
            return replace(effect, energy_ratio=min(fallen, 1.0))
        # A power budget's limit adds its own effect if it binds, unless a lower limit from outside dvfsd is
        # enforced. A cap may keep it from binding, so under a cap the last poll without one is the judge.
        limited = seen if seen.setting.cap_mhz is None else self.watch.uncapped
        budgeted = seen.setting.power_limit_w and seen.is_busy and not self._limits_for_clock(seen)
        if budgeted and limited and "power" in (limited.throttles or ()) and not controller_limit_w(limited):
            return with_limit(effect, limited, seen.work_class, self.terms)
        return effect

    def _served(self, seen: Observation, curve: Curve, cap_mhz: int | None, busy: float) -> ServedPoll | None:
        """Extra inputs to the baseline, only for an inference server whose clients do not wait for it."""
        serving = self.terms.serving
        if not (serving and self.terms.clock_floor and serving.traffic.keeps_pace):
            return None
        if seen.work and seen.setting.cap_mhz is None and not seen.setting.memory_mhz:
            self._server.note_uncapped(seen.work)
        return self._server.poll(curve, serving.traffic, serving.load, cap_mhz, seen.window_s, busy)

    def _limits_for_clock(self, seen: Observation) -> bool:
        """Whether a power limit stands in for a cap. Otherwise it is a power budget's."""
        terms = self.terms
        fixed = terms.policy is PolicyName.FIXED and terms.lever is Lever.POWER_LIMIT and not terms.hold
        return fixed and seen.setting.power_limit_w is not None
