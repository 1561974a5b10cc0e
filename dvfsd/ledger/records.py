"""The ledger's sums, and the figures that follow from them.

A cap is an upper limit on a GPU's clock, and delay is the time that caps added. The baseline is the energy
that the same work would have used with no cap. Observed work was left alone, and has a prediction of what
tuning would save. It has no signal if no counter showed its progress.

A budget is the slowdown allowed. Its measure is what it is a share of: the GPU's busy time, or the job's
whole run time. Deep idle lowers the memory clock of a GPU that a process holds and does not use.
"""

from collections.abc import Mapping
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.ranges import Ranged
from dvfsd.jobs.records import Job

# Doubts are summed apart from the figure, so an end of its range may leave nothing of the work's time or
# energy with no cap. It is then taken to leave this share of the likeliest amount.
LEAST_BASELINE_SHARE = 0.1


def _ranged(fractions: list[tuple[float, float]]) -> Ranged | None:
    """From the likeliest change and its two ends, each paired with the baseline that it implies."""
    least = LEAST_BASELINE_SHARE * fractions[0][1]
    return Ranged(*(change / max(baseline, least) for change, baseline in fractions)) if least > 0 else None


class Slowdown(Struct, frozen=True, gc=False):
    """The slowdown of the work whose budget was in one measure: busy time, or run time.

    Every time here is in that measure.
    """

    seconds: float
    tuned_s: float
    delay_s: float
    # How far below and above delay_s the truth may lie.
    below_s: float = 0.0
    above_s: float = 0.0

    @property
    def uncapped_s(self) -> float:
        return self.seconds - self.delay_s

    @property
    def ratio(self) -> float | None:
        return self.delay_s / self.uncapped_s if self.uncapped_s > 0 else None

    @property
    def tuned_ratio(self) -> float | None:
        uncapped_s = self.tuned_s - self.delay_s
        return self.delay_s / uncapped_s if uncapped_s > 0 else None

    @property
    def delay_ends_s(self) -> tuple[float, float]:
        return max(self.delay_s - self.below_s, 0.0), self.delay_s + self.above_s

    def ranged(self, *, tuned: bool = False) -> Ranged | None:
        """`ratio` or `tuned_ratio`, with its range."""
        seconds = self.tuned_s if tuned else self.seconds
        return _ranged([(each, seconds - each) for each in (self.delay_s, *self.delay_ends_s)])


class Totals(Struct, frozen=True):
    """Sums over some of one or more GPUs' time."""

    seconds: float = 0.0
    busy_s: float = 0.0
    delay_s: float = 0.0  # The estimated part of busy_s that caps added.
    capped_s: float = 0.0
    energy_j: float = 0.0  # Measured.
    baseline_j: float = 0.0  # Estimated.
    observed_j: float = 0.0  # The part of energy_j that has a prediction.
    predicted_low_j: float = 0.0
    predicted_high_j: float = 0.0
    no_signal_s: float = 0.0  # The part of observed_busy_s that had no usable signal.
    observed_busy_s: float = 0.0
    predicted_likely_j: float = 0.0
    # Tuned time is that in which dvfsd chose the clock, even if it chose full speed. It holds all of the
    # saving and the delay, and none of the observed time.
    tuned_j: float = 0.0
    tuned_busy_s: float = 0.0
    control_s: float = 0.0  # The time in mode control, whether tuned or held at full speed.
    host_delay_j: float = 0.0  # What the host drew during added_run_s, at the watts configured then.
    gap_s: float = 0.0  # Time with no readings, which is no part of `seconds`.
    # These six cover only the work whose budget was of run time.
    run_s: float = 0.0  # The jobs' time on the GPUs that they worked on, idle time included.
    tuned_run_s: float = 0.0
    run_delay_s: float = 0.0  # The estimated part of run_s that caps added.
    hidden_delay_s: float = 0.0  # Delay that overlapped the host's work, and so added no run time.
    run_busy_s: float = 0.0  # The part of busy_s that had a budget of run time.
    tuned_run_busy_s: float = 0.0
    # The part of observed_j that has a prediction under each measure, and the likely saving under each.
    compared_j: float = 0.0
    predicted_busy_time_j: float = 0.0
    predicted_run_time_j: float = 0.0
    # The part of observed_j that went to GPUs which a process held idle, and what deep idle might save of it
    # beyond predicted_likely_j.
    held_idle_j: float = 0.0
    predicted_deep_idle_j: float = 0.0
    # How far below and above an estimate the truth may lie, where the counters leave it open. The three
    # estimates are the delay of the work whose budget was of busy time, run_delay_s, and saved_j.
    delay_below_s: float = 0.0
    delay_above_s: float = 0.0
    run_delay_below_s: float = 0.0
    run_delay_above_s: float = 0.0
    saved_below_j: float = 0.0
    saved_above_j: float = 0.0

    def since(self, earlier: "Totals") -> "Totals":
        """What has been added to these sums since they were `earlier`."""
        return Totals(*map(sub, astuple(self), astuple(earlier)))

    @property
    def saved_j(self) -> float:
        return self.baseline_j - self.energy_j

    @property
    def added_run_s(self) -> float:
        """The run time that caps added to all of the work. Under `busy_time` it is an upper bound."""
        return self.delay_s - self.hidden_delay_s

    @property
    def added_run_below_s(self) -> float:
        return self.delay_below_s + self.run_delay_below_s

    @property
    def added_run_above_s(self) -> float:
        return self.delay_above_s + self.run_delay_above_s

    @property
    def slowdown_of(self) -> SlowdownOf:
        """The measure of most of the tuned work or, if there was none, of most of the work."""
        if self.tuned_busy_s > 0:
            mostly_run_time = 2 * self.tuned_run_busy_s > self.tuned_busy_s
        else:
            mostly_run_time = 2 * self.run_busy_s > self.busy_s
        return SlowdownOf.RUN_TIME if mostly_run_time else SlowdownOf.BUSY_TIME

    @property
    def slowdown(self) -> float:
        """The slowdown in the measure `slowdown_of`, of the work whose budget was in that measure."""
        return self.slowdown_in(self.slowdown_of).ratio or 0.0

    @property
    def tuned_saving(self) -> float | None:
        """The saving as a share of the tuned work's baseline."""
        baseline_j = self.tuned_j + self.saved_j
        return self.saved_j / baseline_j if self.tuned_j > 0 and baseline_j > 0 else None

    @property
    def saved_ends_j(self) -> tuple[float, float]:
        return self.saved_j - self.saved_below_j, self.saved_j + self.saved_above_j

    @property
    def net_saved_ends_j(self) -> tuple[float, float]:
        """The same less the host's energy, which is most where the delay is longest and the saving least."""
        host_w = self.host_delay_j / self.added_run_s if self.added_run_s > 0 else 0.0
        low_j, high_j = (each - self.host_delay_j for each in self.saved_ends_j)
        return (
            low_j - host_w * self.added_run_above_s,
            high_j + host_w * self.added_run_below_s,
        )

    def ranged_saving(self, *, tuned: bool = False) -> Ranged | None:
        """The saving as a share of the baseline of all work, or of the tuned work, with its range."""
        if (used_j := self.tuned_j if tuned else self.energy_j) <= 0:
            return None
        return _ranged([(each, used_j + each) for each in (self.saved_j, *self.saved_ends_j)])

    def slowdown_in(self, measure: SlowdownOf) -> Slowdown:
        """The work in this measure. That in busy time is what is left once that in run time is taken out."""
        if measure is SlowdownOf.RUN_TIME:
            return Slowdown(
                self.run_s, self.tuned_run_s, self.run_delay_s, self.run_delay_below_s, self.run_delay_above_s
            )
        tuned_s = self.tuned_busy_s - self.tuned_run_busy_s
        delay_s = self.delay_s - self.run_delay_s - self.hidden_delay_s
        if self.run_busy_s and (tuned_s <= 0 or delay_s < 0):  # All that is left of the delay is rounding.
            delay_s = 0.0
        return Slowdown(
            self.busy_s - self.run_busy_s, tuned_s, delay_s, self.delay_below_s, self.delay_above_s
        )


class Answers(Struct, frozen=True):
    """What an inference server delivered, in the time for which its metrics could be read."""

    tokens: float = 0.0  # The tokens that it generated.
    token_energy_joules: float = 0.0  # What its GPUs used in that time.
    # The requests that were judged against a target for the first token, and those of them that met it.
    judged_requests: float = 0.0
    timely_requests: float = 0.0
    # The tokens that were judged against a target for the time per token, and those of them that met it.
    judged_tokens: float = 0.0
    timely_tokens: float = 0.0

    def __add__(self, other: "Answers") -> "Answers":
        return Answers(*map(add, astuple(self), astuple(other)))


ANSWERS = Answers.__struct_fields__


def joined(earlier: Mapping[str, Answers], later: Mapping[str, Answers]) -> Mapping[str, Answers]:
    """Add up the answers by server. Both mappings must have the same servers."""
    return {name: answers + earlier[name] for name, answers in later.items()}


class JobSnapshot(Struct, frozen=True):
    job: Job
    uuids: tuple[str, ...]
    totals: Totals
    slowdown_budget: float | None  # JSON has no infinity, so an unlimited one reaches the epilog as None.
    slowdown_of: SlowdownOf = SlowdownOf.BUSY_TIME  # The measure of the job's latest budget.


class HistoryLosses(Struct, frozen=True):
    """What history has not kept, since the daemon's start."""

    lost_j: float = 0.0  # The energy that found no room while it waited to be written, or whose file is gone.
    pruned_j: float = 0.0  # The energy that was dropped for being older than history_days.
    merged_entries: int = 0  # Entries that lost their cap or job for lack of room, but kept their energy.

    def __add__(self, other: "HistoryLosses") -> "HistoryLosses":
        return HistoryLosses(
            self.lost_j + other.lost_j,
            self.pruned_j + other.pruned_j,
            self.merged_entries + other.merged_entries,
        )
