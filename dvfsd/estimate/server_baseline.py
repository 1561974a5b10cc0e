"""What an inference server would draw with no cap, if its requests come whatever its speed.

Such a server may be capped so deeply that the work model's one fit of power to all clocks goes astray at the
top. So the power of its work is fitted here, to nothing but the windows that ran with no cap.

A step is one pass of the language model, which gives a token to each request that is decoding. A window is
about a second of readings, and a poll is one reading. `Curve` holds the work model's predictions of time and
power.
"""

from collections import deque
from typing import NamedTuple

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.power_model import ASSUMED_SCATTER, blur_s
from dvfsd.estimate.records import Load, Traffic
from dvfsd.estimate.regression import Case, Normal, regress
from dvfsd.estimate.traffic import ExtraSteps
from dvfsd.sampler.records import WorkDone

# The fit is to this many windows, which the rare moments with no cap renew in about four hours.
WINDOWS = 100
# These two priors are shares of the card's power limit. Steps alone draw well under that limit, and Tensor
# Cores at their peak rate add about the rest.
STEP_POWER, TENSOR_POWER = Normal(0.7, 0.4), Normal(0.4, 0.2)


class WorkPower(NamedTuple):
    """The power of a server's work with no cap."""

    steps_w: float  # What the card draws while it is busy with steps alone.
    tensor_w: float  # What Tensor Cores at their peak rate add. Prompts use them, and steps hardly do.


class ServedPoll(NamedTuple):
    """What one poll's baseline rests on, beside the work model."""

    power: WorkPower | None  # Without it, the work model's power is used.
    # The share of the delay in which an uncapped server would still have been busy. Its replies would overlap
    # less, and so share fewer steps.
    refilled: float

    def baseline_w(self, curve: Curve, busy: float, slowdown: float) -> float:
        """The mean power with no cap, given the busy share and the slowdown under the cap."""
        base, work = curve.watts(curve.baseline_mhz), busy / (1 + slowdown)
        uncapped_busy = work + self.refilled * (busy - work)
        # `baseline_mhz` is set if heat would slow the card with no cap. The fitted power is then for too high
        # a clock, so the work model's is used.
        if not self.power or curve.baseline_mhz:
            return uncapped_busy * base.busy + (1 - uncapped_busy) * base.idle
        work_s = curve.model.time.response.value(None, curve.amounts)
        tensor = work * min(curve.amounts.tensor / work_s, 1.0) if work_s > 0 else 0.0
        busy_w = uncapped_busy * self.power.steps_w + tensor * self.power.tensor_w
        return busy_w + (1 - uncapped_busy) * base.idle


class ServerBaseline:
    """Follows one GPU of a server."""

    def __init__(self) -> None:
        self._steps = ExtraSteps()
        self._uncapped: deque[WorkDone] = deque(maxlen=WINDOWS)
        self._power: WorkPower | None = None  # It is fitted when a cap next needs it.

    def note_uncapped(self, work: WorkDone) -> None:
        if work.is_busy:
            self._uncapped.append(work)
            self._power = None

    def poll(
        self, curve: Curve, traffic: Traffic, load: Load, cap_mhz: int | None, seconds: float, busy: float
    ) -> ServedPoll:
        """Take in one poll. It must be given every poll, with a cap or without."""
        # A server that only reads prompts takes no steps and is not capped deeply, so the work model will do.
        if traffic is Traffic.PROMPTS:
            return ServedPoll(None, 0.0)
        if cap_mhz and self._uncapped and not self._power:
            self._power = self._fitted(curve)
        return ServedPoll(self._power, self._steps.refilled(load, seconds, busy, curve.at(cap_mhz).slowdown))

    def _fitted(self, curve: Curve) -> WorkPower:
        limit_w = curve.model.expected.card.default_power_limit_w or max(w.power_w for w in self._uncapped)
        (busy_w, idle_w), scatter_j = curve.watts(None), ASSUMED_SCATTER * limit_w
        cases = [
            Case(
                terms=(work.busy_s, work.amounts.tensor),
                target=work.energy_j - idle_w * (work.seconds - work.busy_s),
                size=work.seconds
                + blur_s(work.busy_s, max(work.seconds - work.busy_s, 0.0), busy_w - idle_w, scatter_j),
            )
            for work in self._uncapped
        ]
        priors = [Normal(limit_w * each.mean, limit_w * each.sd) for each in (STEP_POWER, TENSOR_POWER)]
        return WorkPower(*regress(cases, priors, scatter_j).weights)
