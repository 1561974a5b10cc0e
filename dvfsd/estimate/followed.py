"""Which kind of work the model follows, in a job whose kinds no one set of weights can fit.

A kernel that waits on latency moves few bytes in much time, so its weights are several times those of one
that streams. The model follows the common kind that loads the card most. The rest is opaque, and so follows
the clock.

Weights are the seconds that the model gives each byte or cycle. A window is about a second of readings, and
its rate is the work that the counters show in a busy second. Opaque work is that which no counter explains.

A cap's stretch is the uncapped clock over the capped one, less 1. GPM is NVML's set of fine counters.
"""

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.sampler.records import WorkDone
from dvfsd.sampler.work import DIP_DEPTH

# The rate of the followed kind is taken from this many windows.
WINDOWS = 12
# A kind is followed only if it has this share of those windows. A rarer one may be a false reading.
COMMON_SHARE = 0.3
# With GPM, two rates are of different kinds only if the lower is below this share of the higher. The limit
# can be so wide because the model gives each pipe a weight of its own, and so fits different mixes of them.
MIN_GPM_RATIO = 0.4
# Once this share of the recent windows are of another kind, the job has phases. A window that holds a little
# of the other kind would then pass for a slowdown, so its rate must be close to the kind's latest ones.
PHASED_SHARE = 0.1


class FollowedKind(Struct, frozen=True):
    top_rate: float = 0.0  # The followed kind's rate with no cap, or 0 until one is chosen.
    rates: tuple[float, ...] = ()  # The rates of the latest windows that ran with no cap.
    other_share: float = 0.0  # The share of the recent windows that were plainly of another kind.

    def with_reference(self, work: WorkDone) -> "FollowedKind":
        """Take in a window that ran with no cap, and choose again which kind of work to follow.

        The kind's rate moves until it rests on `WINDOWS` of them. If it stayed at that of a slow first one,
        the fastest references would pass for another kind, and every cap would seem cheaper than it is.
        From then on it holds, so that the work cannot turn into another kind by small steps.
        """
        rate, ratio = _rate(work)
        if not rate:
            return self
        rates = (*self.rates, rate)[-WINDOWS:]
        # An upper quantile: the highest rate that about `COMMON_SHARE` of the windows reach. It is never the
        # highest of several, so that one false reading cannot set it.
        top_rate = sorted(rates)[-max(round(COMMON_SHARE * len(rates)), 2) :][0]
        holds = len(self.rates) == WINDOWS and self._is_near(top_rate, ratio, 0.0)
        return replace(self, top_rate=self.top_rate if holds else top_rate, rates=rates)

    def is_left_for(self, after: "FollowedKind", work: WorkDone) -> bool:
        """Whether `after`, which took in this window, follows another kind, and not just a corrected rate."""
        _, ratio = _rate(work)
        return not self._is_near(after.top_rate, ratio, 0.0)

    def with_window(self, work: WorkDone, stretch: float) -> "FollowedKind":
        """Take in any busy window, to learn how common other kinds are."""
        is_other = not self._is_near(*_rate(work), stretch)
        # The share is an exponential moving average.
        return replace(self, other_share=self.other_share + (is_other - self.other_share) / (2 * WINDOWS))

    def follows(self, work: WorkDone, stretch: float) -> bool:
        """Whether this window is of the followed kind."""
        rate, ratio = _rate(work)
        if not self._is_near(rate, ratio, stretch):
            return False
        if self.other_share <= PHASED_SHARE or not rate:
            return True
        # The job has phases, so apply the stricter test that `PHASED_SHARE` describes.
        latest = [each for each in self.rates if self._is_near(each, ratio, 0.0)][-WINDOWS // 3 :]
        return rate >= max(latest, default=0.0) * (1 - DIP_DEPTH) / (1 + stretch)

    def _is_near(self, rate: float, ratio: float, stretch: float) -> bool:
        """Whether a rate is the followed kind's, to within `ratio`. An unknown rate passes.

        A cap cannot raise the rate, nor lower it by more than it stretches the clock.
        """
        top_rate = self.top_rate
        return not (rate and top_rate) or top_rate * ratio / (1 + stretch) <= rate <= top_rate / ratio


def _rate(work: WorkDone) -> tuple[float, float]:
    """The amounts in a busy second, and the ratio within which two such rates are of one kind."""
    if work.steady_rate is not None:
        return work.steady_rate, 1 - DIP_DEPTH
    return (sum(work.amounts) - work.amounts.opaque) / work.busy_s, MIN_GPM_RATIO
