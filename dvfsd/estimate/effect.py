"""What the setting in force did to one poll's work, for the ledger.

A poll is one reading of a GPU, several times a second. A window is about a second of polls, which is the
least that shows what the work was. The baseline is the same work with no cap.

The ledger keeps each GPU's running totals of energy saved and delay caused, and to book a figure is to add it
to them. A curve predicts the time and power of one mix of work under any cap. The profile holds the curves
expected of the card's model.
"""

import math
from typing import NamedTuple

from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.estimate.curve import Curve
from dvfsd.estimate.prior import expected_ratios
from dvfsd.estimate.ranges import Ranged
from dvfsd.estimate.records import BaselineSource, Doubt, Effect, Subject
from dvfsd.estimate.server_baseline import ServedPoll
from dvfsd.sampler.records import Observation

# The search for a baseline clock goes down by this factor, which is finer than a profile is accurate.
CLOCK_STEP = 1.02
# One poll is booked with at most this share of its busy time as delay. Any more is left for the next ones.
MAX_DELAY_SHARE = 0.6
# Polls that are older than this many when a window ends were no part of its work.
MAX_OPEN_POLLS = 8


class Poll(NamedTuple):
    cap_mhz: int | None
    seconds: float
    busy: float  # The share of those seconds in which the job was busy.
    job_slowdown: Ranged  # The slowdown that the job's other GPUs cause. It counts if it is the larger.
    served: ServedPoll | None  # Only for an inference server whose requests come whatever its speed.


class Cost(NamedTuple):
    delay_s: float = 0.0
    saved_j: float = 0.0

    def plus(self, other: "Cost", weight: float = 1.0) -> "Cost":
        return Cost(self.delay_s + weight * other.delay_s, self.saved_j + weight * other.saved_j)


class Effects:
    """Books each poll's delay and saving, and corrects them later.

    A poll is booked before its window ends, and so by the work of the window before. When its own window
    ends, the difference is known. It is booked a window later still, since the class of new work is named
    about that late.
    """

    def __init__(self) -> None:
        self._open: list[tuple[Poll, Cost]] = []  # Each with the cost that was assumed.
        # The corrections that the last window found, and the earlier ones that are due to be booked.
        self._found = self._owed = Cost()
        self._missed_s = 0.0

    def close_window(self, curve: Curve, missed_s: float) -> None:
        """Work out the polls' costs again by the window that has just ended, and note the corrections.

        `missed_s` is all the delay so far that the estimator found only when the work changed.
        """
        self._owed, self._found = self._owed.plus(self._found), Cost(missed_s - self._missed_s)
        for poll, assumed in self._open:
            self._found = self._found.plus(_cost(curve, poll)).plus(assumed, -1)
        self._open, self._missed_s = [], missed_s

    def of(self, curve: Curve, poll: Poll, used_j: float) -> Effect:
        """The effect to book for one poll, with as much of the earlier corrections as fits in it.

        The saving is the model's, and not a difference from this poll's energy, since power lags work.
        """
        cost = _cost(curve, poll)
        busy_s = poll.busy * poll.seconds
        if cost.delay_s < 0:  # The ledger's sums only grow, so time that was gained comes off later delay.
            self._owed = self._owed.plus(Cost(cost.delay_s))
        elif busy_s and poll.cap_mhz:
            self._open = [*self._open[-MAX_OPEN_POLLS:], (poll, cost)]
            due = cost.plus(self._owed)
            delay_s = min(max(due.delay_s, 0.0), max(cost.delay_s, MAX_DELAY_SHARE * busy_s))
            # Corrections may bring the saving down to minus half of the energy used, or up to all of it. What
            # does not fit stays owed.
            cost = Cost(delay_s, min(max(due.saved_j, -used_j / 2), max(cost.saved_j, used_j)))
            self._owed = due.plus(cost, -1)
        slowdown = cost.delay_s / (busy_s - cost.delay_s) if cost.delay_s > 0 else 0.0
        # The energy used over the baseline's. However negative the saving, this is at most 2.
        ratio = used_j / max(used_j + cost.saved_j, used_j / 2) if used_j else 1.0
        # A server whose requests come whatever its speed runs no longer for its delay.
        overlap = 1.0 if poll.served else curve.at(poll.cap_mhz).overlap
        return Effect(slowdown, ratio, curve.source, overlap, *_doubts(curve, poll))


def _cost(curve: Curve, poll: Poll) -> Cost:
    """The delay and the saving of one poll, against the same work with no cap."""
    impact = curve.at(poll.cap_mhz)
    slowdown = max(impact.slowdown, poll.job_slowdown.likely)
    if curve.baseline_mhz and curve.baseline_mhz < (poll.cap_mhz or math.inf):
        # A card that has cooled under a cap runs faster, and draws more, than its baseline for a while.
        # Its slowdown is then negative, and is limited so that it counts as at most twice as fast.
        faster = curve.model.time.slowdown(curve.baseline_mhz, poll.cap_mhz, curve.amounts).mean
        slowdown = min(max(faster, -1 / 2), 0.0)
    return _cost_if(curve, poll, slowdown, impact.overlap)


def _doubts(curve: Curve, poll: Poll) -> tuple[Doubt, Doubt]:
    """What the counters leave open about the delay of each busy second, and about the watts saved."""
    impact, second = curve.at(poll.cap_mhz), poll._replace(seconds=1.0)
    slowdown = max(curve.ranged(poll.cap_mhz), poll.job_slowdown)
    if not poll.busy or (slowdown.low == slowdown.high and not impact.overlap_error):
        return Doubt(), Doubt()

    def outcome(share: float, overlap: float) -> Cost:
        """The cost, with its delay in the budget's measure. A budget of busy time has no overlap."""
        delay_s, saved_j = _cost_if(curve, second, share, overlap)
        return Cost(delay_s * (1 - overlap) / poll.busy, saved_j)

    likely = outcome(slowdown.likely, impact.overlap)
    best = outcome(slowdown.low, impact.most_overlap).plus(likely, -1)
    worst = outcome(slowdown.high, impact.least_overlap).plus(likely, -1)
    return Doubt(-best.delay_s, worst.delay_s), Doubt(-worst.saved_j, best.saved_j)


def _cost_if(curve: Curve, poll: Poll, slowdown: float, overlap: float) -> Cost:
    capped, base = curve.watts(poll.cap_mhz), curve.watts(curve.baseline_mhz)
    # `work` is the busy share that it would take with no cap.
    busy, work = poll.busy, poll.busy / (1 + slowdown)
    if poll.served:
        baseline_w = poll.served.baseline_w(curve, busy, slowdown)
    else:
        # With no cap, the GPU would have idled through the delay that overlaps the host's work.
        baseline_w = work * base.busy + (1 - busy + overlap * (busy - work)) * base.idle
    saved_w = baseline_w - busy * capped.busy - (1 - busy) * capped.idle
    return Cost((busy - work) * poll.seconds, saved_w * poll.seconds)


def with_limit(effect: Effect, limited: Observation, work_class: WorkClass, subject: Subject) -> Effect:
    """Add the effect of a power limit that dvfsd has set to keep a power budget.

    That limit is never lifted for a measurement, so only the profile can say what it costs. The baseline is
    the highest clock at which the work would fit the card's own limit.
    """
    card, held_mhz, limit_w = subject.card, limited.sm_mhz, limited.setting.power_limit_w
    if not (held_mhz and limit_w and card.default_power_limit_w):
        return effect
    free_mhz = float(card.boost_sm_mhz or card.default_sm_mhz or card.max_sm_mhz or held_mhz)
    while free_mhz > held_mhz:
        power, time = expected_ratios(subject.profile, work_class, free_mhz, held_mhz)
        if limit_w / power <= card.default_power_limit_w:
            slowdown, energy_ratio = (1 + effect.slowdown) * time - 1, effect.energy_ratio * power * time
            # The overlap was measured for the cap's delay alone, so none is claimed.
            return replace(
                effect,
                slowdown=slowdown,
                energy_ratio=energy_ratio,
                source=BaselineSource.PROFILE,
                overlap=0.0,
            )
        free_mhz /= CLOCK_STEP
    return effect
