"""A report's figures. Field names are those of the JSON output.

A figure is measured unless its name begins with `estimated` or `predicted`, or the report is simulated.
A slowdown and its budget are in one of two measures: a job's busy time, or its whole run time.

A cap is an upper limit on a GPU's clock, and delay is the time that caps added. The baseline is the energy
that the same work would have used with no cap. Tuned work is that for which dvfsd chose the clock. Observed
work was left alone, and has a predicted saving. It has no signal if no counter showed its progress. Deep idle
lowers the memory clock of a GPU that a process holds and does not use. A saving is from the profile if it
rests on the curves that are expected of the card's model, and not on a measurement of the job.
"""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from dvfsd.config.records import SlowdownOf
from dvfsd.config.schema import Config
from dvfsd.estimate.ranges import Ranged
from dvfsd.ledger.records import Slowdown, Totals
from dvfsd.ledger.store import Usage

JOULES_PER_KWH = 3.6e6

# The policy needs about a minute to settle, so a shorter job is not held against its budget.
JUDGED_BUSY_S = 60.0

# Reports are read back to be merged. No fleet comes near these bounds, and sums within them stay finite.
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Change = Annotated[float, Meta(ge=-1e30, le=1e30)]  # Unlike an Amount, this may be negative.


class Sums(Usage, frozen=True, gc=False):
    """The history's sums, with money and CO2. Those are sums too, since each node has its own rates."""

    cost: float = 0.0
    saved_cost: float = 0.0
    co2_g: float = 0.0
    saved_co2_g: float = 0.0
    # The last six are known only for whole nodes, and are zero in any other row.
    budgeted_tuned_s: float = 0.0  # The tuned busy time that had a finite budget of busy time.
    budgeted_delay_s: float = 0.0  # The estimated part of that which caps added.
    budgeted_below_s: float = 0.0  # How far below and above that the truth may lie.
    budgeted_above_s: float = 0.0
    target_observed_j: float = 0.0  # The part of observed_j that went to servers with a latency target.
    predicted_target_j: float = 0.0  # Their likely saving.


SUM_NAMES = Sums.__struct_fields__


class Ratios(NamedTuple):
    """The slowdowns and the budget of the work whose budget was in one measure."""

    slowdown: float | None = None
    tuned_slowdown: float | None = None
    budget: float | None = None  # None when it was unlimited, or there was no such work.


class Row(Struct, gc=False):
    """A row has the sums behind each of its ratios, so that rows can be added up."""

    key: str  # A period, a node, a GPU's UUID, a class of work, a job's id or its label; empty for none.
    label: str
    gpu_seconds: Amount
    busy_seconds: Amount
    capped_seconds: Amount
    energy_joules: Amount | None = None
    cost: Amount | None = None
    co2_grams: Amount | None = None
    estimated_baseline_joules: Amount | None = None
    estimated_saved_joules: Change | None = None
    estimated_saved_ratio: float | None = None
    estimated_saved_from_profile_joules: Change | None = None
    estimated_net_saved_joules: Change | None = None
    estimated_saved_cost: Change | None = None
    estimated_saved_co2_grams: Change | None = None
    estimated_delay_seconds: Amount = 0.0
    estimated_slowdown_ratio: float | None = None
    slowdown_budget_ratio: Amount | None = None  # None when it was unlimited, or nothing ran.
    observed_energy_joules: Amount | None = None
    predicted_saving_low_joules: Amount | None = None
    predicted_saving_high_joules: Amount | None = None
    no_signal_ratio: Amount | None = None
    predicted_saving_likely_joules: Amount | None = None
    observed_busy_seconds: Amount | None = None
    # A history from format 1 gives these two as a total less its observed part, which may round to below 0.
    tuned_busy_seconds: Change | None = None
    tuned_energy_joules: Change | None = None
    tuned_energy_ratio: float | None = None
    estimated_tuned_saved_ratio: float | None = None
    estimated_tuned_slowdown_ratio: float | None = None
    # The measure of the three ratios of slowdown above.
    slowdown_of: SlowdownOf = SlowdownOf.BUSY_TIME
    # The same three for the work that had the other measure, if there was any.
    estimated_other_slowdown_ratio: float | None = None
    estimated_other_tuned_slowdown_ratio: float | None = None
    other_slowdown_budget_ratio: Amount | None = None
    # These six cover only the work whose budget was of run time. Hidden delay is that which overlapped the
    # host's work, and so added no run time.
    run_time_seconds: Amount = 0.0
    tuned_run_time_seconds: Amount = 0.0
    run_time_busy_seconds: Amount = 0.0
    tuned_run_time_busy_seconds: Amount = 0.0
    estimated_run_time_delay_seconds: Amount = 0.0
    estimated_hidden_delay_seconds: Amount = 0.0
    # The observed energy that has a prediction under each measure, and those two likely savings.
    compared_energy_joules: Amount | None = None
    predicted_busy_time_saving_joules: Amount | None = None
    predicted_run_time_saving_joules: Amount | None = None
    no_signal_seconds: Amount | None = None
    # The delay that the budgets in each measure allowed, or None if one of them was unlimited.
    allowed_delay_seconds: Amount | None = 0.0
    allowed_run_time_delay_seconds: Amount | None = 0.0
    estimated_host_delay_joules: Amount | None = None
    # The observed energy of GPUs that a process held idle, and what deep idle might add to the likely saving.
    held_idle_energy_joules: Amount | None = None
    predicted_deep_idle_saving_joules: Amount | None = None
    # How far below and above an estimate the truth may lie, where the counters leave it open. The first two
    # are of the work whose budget was of busy time.
    estimated_delay_below_seconds: Amount = 0.0
    estimated_delay_above_seconds: Amount = 0.0
    estimated_run_time_delay_below_seconds: Amount = 0.0
    estimated_run_time_delay_above_seconds: Amount = 0.0
    estimated_saved_below_joules: Amount | None = None
    estimated_saved_above_joules: Amount | None = None
    # Only a job that Slurm's prolog announced has these. They tell apart runs that have the same job id.
    cluster: str | None = None
    start_time: Amount | None = None
    # These are the last six fields of Sums. Only the row of a node, or the total of whole nodes, has them,
    # and only if there was such work.
    budgeted_tuned_busy_seconds: Amount | UnsetType = UNSET
    estimated_budgeted_delay_seconds: Amount | UnsetType = UNSET
    estimated_budgeted_delay_below_seconds: Amount | UnsetType = UNSET
    estimated_budgeted_delay_above_seconds: Amount | UnsetType = UNSET
    latency_target_observed_joules: Amount | UnsetType = UNSET
    predicted_latency_target_saving_joules: Amount | UnsetType = UNSET
    # Only a server's row has these. Being unset keeps them out of other reports. A request or token is judged
    # if it was timed against a latency target, and timely if it met that.
    tokens: Amount | UnsetType = UNSET
    token_energy_joules: Amount | UnsetType = UNSET
    judged_requests: Amount | UnsetType = UNSET
    timely_requests: Amount | UnsetType = UNSET
    judged_tokens: Amount | UnsetType = UNSET
    timely_tokens: Amount | UnsetType = UNSET
    joules_per_token: Amount | UnsetType | None = UNSET
    timely_requests_ratio: Amount | UnsetType | None = UNSET
    timely_tokens_ratio: Amount | UnsetType | None = UNSET

    def ratios(self, measure: SlowdownOf) -> Ratios:
        if measure is self.slowdown_of:
            return Ratios(
                self.estimated_slowdown_ratio, self.estimated_tuned_slowdown_ratio, self.slowdown_budget_ratio
            )
        return Ratios(
            self.estimated_other_slowdown_ratio,
            self.estimated_other_tuned_slowdown_ratio,
            self.other_slowdown_budget_ratio,
        )

    def set_ratios(self, measure: SlowdownOf, ratios: Ratios) -> None:
        if measure is self.slowdown_of:
            self.estimated_slowdown_ratio, self.estimated_tuned_slowdown_ratio = ratios[:2]
            self.slowdown_budget_ratio = ratios.budget
        else:
            self.estimated_other_slowdown_ratio, self.estimated_other_tuned_slowdown_ratio = ratios[:2]
            self.other_slowdown_budget_ratio = ratios.budget

    @property
    def totals(self) -> Totals:
        return Totals(**{name: getattr(self, field) or 0.0 for name, field in _FIELD_OF_TOTAL.items()})

    def ranged_slowdown(self, measure: SlowdownOf, *, tuned: bool = False) -> Ranged | None:
        """A slowdown with its range. A job has its slowest node's figure, and its nodes' mean doubt."""
        ratios, ranged = self.ratios(measure), self.totals.slowdown_in(measure).ranged(tuned=tuned)
        likely = ratios.tuned_slowdown if tuned else ratios.slowdown
        return None if likely is None else (ranged or Ranged()).around(likely)

    def forecast(self, measure: SlowdownOf) -> float | None:
        """The likely saving under a budget in this measure, as a share of `compared_energy_joules`."""
        if not self.compared_energy_joules:
            return None
        of_run_time = measure is SlowdownOf.RUN_TIME
        saved_j = (
            self.predicted_run_time_saving_joules if of_run_time else self.predicted_busy_time_saving_joules
        )
        return (saved_j or 0.0) / self.compared_energy_joules

    def lacks_budget(self, measure: SlowdownOf) -> bool:
        """Whether some or all of the work in this measure had a latency target or an unlimited budget."""
        ratios = self.ratios(measure)
        return ratios.slowdown is not None and ratios.budget is None

    @property
    def budgeted(self) -> Slowdown | None:
        """The tuned work with a finite budget of busy time, if the row mixes it with work that had none."""
        if not (self.budgeted_tuned_busy_seconds and self.lacks_budget(SlowdownOf.BUSY_TIME)):
            return None
        tuned_s = self.budgeted_tuned_busy_seconds
        return Slowdown(
            tuned_s,
            tuned_s,
            self.estimated_budgeted_delay_seconds or 0.0,
            self.estimated_budgeted_delay_below_seconds or 0.0,
            self.estimated_budgeted_delay_above_seconds or 0.0,
        )

    @property
    def measures(self) -> list[SlowdownOf]:
        """The measures that the row has a slowdown in, the main one first."""
        others = [] if self.estimated_other_tuned_slowdown_ratio is None else [self.slowdown_of.other]
        return [self.slowdown_of, *others]


# The field of a row that holds each sum. A merged report is built from these fields, and those below.
FIELD_OF_SUM = {
    "seconds": "gpu_seconds",
    "busy_s": "busy_seconds",
    "capped_s": "capped_seconds",
    "delay_s": "estimated_delay_seconds",
    "energy_j": "energy_joules",
    "baseline_j": "estimated_baseline_joules",
    "profile_saved_j": "estimated_saved_from_profile_joules",
    "host_delay_j": "estimated_host_delay_joules",
    "tuned_j": "tuned_energy_joules",
    "tuned_busy_s": "tuned_busy_seconds",
    "allowed_delay_s": "allowed_delay_seconds",
    "observed_j": "observed_energy_joules",
    "observed_busy_s": "observed_busy_seconds",
    "no_signal_s": "no_signal_seconds",
    "predicted_low_j": "predicted_saving_low_joules",
    "predicted_likely_j": "predicted_saving_likely_joules",
    "predicted_high_j": "predicted_saving_high_joules",
    "compared_j": "compared_energy_joules",
    "predicted_busy_time_j": "predicted_busy_time_saving_joules",
    "predicted_run_time_j": "predicted_run_time_saving_joules",
    "held_idle_j": "held_idle_energy_joules",
    "predicted_deep_idle_j": "predicted_deep_idle_saving_joules",
    "run_s": "run_time_seconds",
    "tuned_run_s": "tuned_run_time_seconds",
    "run_busy_s": "run_time_busy_seconds",
    "tuned_run_busy_s": "tuned_run_time_busy_seconds",
    "run_delay_s": "estimated_run_time_delay_seconds",
    "hidden_delay_s": "estimated_hidden_delay_seconds",
    "allowed_run_delay_s": "allowed_run_time_delay_seconds",
    "delay_below_s": "estimated_delay_below_seconds",
    "delay_above_s": "estimated_delay_above_seconds",
    "run_delay_below_s": "estimated_run_time_delay_below_seconds",
    "run_delay_above_s": "estimated_run_time_delay_above_seconds",
    "saved_below_j": "estimated_saved_below_joules",
    "saved_above_j": "estimated_saved_above_joules",
    "cost": "cost",
    "saved_cost": "estimated_saved_cost",
    "co2_g": "co2_grams",
    "saved_co2_g": "estimated_saved_co2_grams",
}
_FIELD_OF_TOTAL = {name: field for name, field in FIELD_OF_SUM.items() if name in Totals.__struct_fields__}
# The fields for the sums that only whole nodes have.
NODE_FIELD_OF_SUM = {
    "budgeted_tuned_s": "budgeted_tuned_busy_seconds",
    "budgeted_delay_s": "estimated_budgeted_delay_seconds",
    "budgeted_below_s": "estimated_budgeted_delay_below_seconds",
    "budgeted_above_s": "estimated_budgeted_delay_above_seconds",
    "target_observed_j": "latency_target_observed_joules",
    "predicted_target_j": "predicted_latency_target_saving_joules",
}


class Rates(Struct, frozen=True):
    """What turns joules into the figures that an operator is asked for."""

    price_per_kwh: Amount | None
    currency: str
    co2_grams_per_kwh: Amount | None
    host_watts_per_gpu: float  # This applies only to time that was recorded with no host power.
    # Whether the host's extra energy in longer runs is known, and so is taken off the saving.
    net_of_host: bool


def rates_for(config: Config, total: Usage) -> Rates:
    host_was_recorded = total.host_j > 0 and total.unhosted_delay_s == 0
    return Rates(
        config.price_per_kwh,
        config.currency,
        config.co2_grams_per_kwh,
        config.host_watts_per_gpu,
        net_of_host=host_was_recorded or config.host_watts_per_gpu > 0,
    )


def add_up(parts: Iterable[Sums]) -> Sums:
    return Sums(*map(sum, zip(*map(astuple, parts), strict=True)))
