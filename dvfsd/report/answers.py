"""A report's sentences: its summary, its answer to the reader's main question, and its notes.

Tuned work is that for which dvfsd chose the clock, in mode `control`. Observed work was left alone, and has a
predicted saving. A budget is the slowdown allowed, and its measure is what it is a share of: the GPU's busy
time, or the job's whole run time. An inference server has a latency target in place of a budget.
"""

import math
from collections.abc import Iterator

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.ranges import TOLERANCE, is_open
from dvfsd.report.figures import JUDGED_BUSY_S, Row
from dvfsd.report.outlook import ENOUGH_HOURS, PROVISIONAL_BUSY_S, WORTHWHILE_SHARE, Outcome, Outlook, Verdict
from dvfsd.report.records import Report
from dvfsd.report.wording import (
    duration,
    kwh,
    percent,
    ranged,
    saved_kwh,
    shown_saving,
    slowdown,
    which_work,
    worth_of,
)

BASELINE = (
    "The baseline is the energy that the same work would have used had dvfsd left the clocks alone. "
    "It cannot be metered, so dvfsd estimates it. The saving is the baseline less the energy used."
)
RANGES = (
    "An estimate is given as a range where the cards' counters cannot show how much a cap slowed the work. "
    "Money, CO2 and the column of busy time added follow the likeliest figure."
)

# A saving is only estimated to within a point or two, so a smaller shortfall does not refute a prediction.
NEAR_MISS_SHARE = 0.01
RUNS_NAMED = 3  # A job that is often preempted has hundreds of runs, so only the latest are named.

_VERDICTS = {
    Verdict.YES: "Yes. Turn it on for one node, and check the saving with `dvfsd verify`.",
    Verdict.LIKELY: "Probably. Try `dvfsd verify` on one node.",
    Verdict.MAYBE: "Only if the saving is near the high end of the range. `dvfsd verify` can tell.",
    Verdict.NO: f"No. Even the high end of the range is under {WORTHWHILE_SHARE:.0%}.",
}


def summary(report: Report) -> str:
    """The whole report in one sentence."""
    total = report.total
    opening = "In this simulation, dvfsd" if report.simulated else "dvfsd"
    if total.capped_seconds and total.estimated_saved_joules is not None:
        return (
            f"{opening} {_less_energy(total)} and took {_more_time(total)}, and that work used "
            f"{percent(total.tuned_energy_ratio)} of the GPUs' energy."
        )
    if total.capped_seconds:
        return f"{opening} capped GPUs that give no power reading, so it cannot say what that saved."
    if observed_j := total.observed_energy_joules:
        share = percent((total.predicted_saving_likely_joules or 0.0) / observed_j)
        return (
            f"{opening} changed nothing, and predicts that tuning would have saved about "
            f"{share} of the {kwh(observed_j)} kWh that it observed."
        )
    return f"{opening} set no cap, so nothing was saved and nothing was slowed."


def _less_energy(total: Row) -> str:
    saved_j, saving = total.totals.saved_j, total.totals.ranged_saving(tuned=True)
    if saving and not saving.is_known:
        verb, amount, share = "saved", saved_kwh(total), f"{ranged(saving)} less"
        if saving.low < 0:
            share = f"from {_change(saving.low)} to {_change(saving.high)}"
    else:
        verb, amount = "saved" if saved_j >= 0 else "cost", kwh(abs(saved_j))
        share = _change(saving.likely if saving else 0.0)
    return f"{verb} an estimated {amount} kWh: the work that it tuned used {share} energy"


def _change(saving: float) -> str:
    return f"{percent(abs(saving))} {'less' if saving >= 0 else 'more'}"


def _more_time(total: Row) -> str:
    """The tuned work's slowdown in words, such as "2.9% more busy time".

    Work with no budget can take that figure past every budget, so the words say if there was any.
    """
    main, *others = total.measures
    share = total.ranged_slowdown(main, tuned=True)
    text = f"{ranged(share)} more {main.words}" if share else "no more time"  # It was idle throughout.
    asides = []
    if main is SlowdownOf.BUSY_TIME and (budgeted := total.budgeted):
        # Some work had no budget. If the tuned time is all accounted for, that was only observed work.
        if not math.isclose(
            budgeted.tuned_s + total.tuned_run_time_busy_seconds, total.tuned_busy_seconds or 0
        ):
            its = ranged(budgeted.ranged())
            asides.append(f"{its} where it had a budget, but some had none, as under a latency target")
    elif total.lacks_budget(main):
        asides.append("some or all of it had no budget, as under a latency target")
    for measure in others:
        its = slowdown(total, measure, tuned=True)
        asides.append(f"and {its} more {measure.words}, for the work {which_work(total, measure)}")
    return f"{text} ({'; '.join(asides)})" if asides else text


def question(report: Report) -> tuple[str, list[str]] | None:
    """The reader's main question and the sentences of its answer, the first of which is the verdict."""
    if report.job_id is not None:
        return "Did dvfsd slow this job?", _job_answer(report)
    if report.outcome:
        return "Did control save what was predicted?", _outcome_answer(report.total, report.outcome)
    if report.control:
        return "Is control worth turning on here?", list(_outlook_answer(report, report.control))
    return None


def jobs_sentence(report: Report) -> str:
    return (
        f"Jobs that ran: {report.jobs.count:,}. Over a budget by more than {TOLERANCE * 100:g} point: "
        f"{report.jobs.over_budget:,}. A job is not judged if it had no budget, as under a latency target, "
        f"or was busy for under {JUDGED_BUSY_S:g} s."
    )


def notes(report: Report) -> Iterator[str]:
    total, rates = report.total, report.rates
    where = " on every node" if report.fleet else ""
    if others := report.other_runs:
        names = " or ".join(others[-RUNS_NAMED:])
        yield f"This is one of {len(others) + 1:,} runs with that id. For another, give --job {names}."
    if total.capped_seconds and not rates.net_of_host:
        yield f"The host's power is not set{where} (host_watts_per_gpu), so the saving is of the GPUs alone."
    if any(map(_has_range, (total, *report.jobs.most_slowed))):
        yield RANGES
    if total.estimated_saved_from_profile_joules:
        yield (
            f"{kwh(total.estimated_saved_from_profile_joules)} kWh of the saving is modelled from a profile, "
            "not compared with uncapped windows of the same work."
        )
    if not report.control or report.outcome:  # Otherwise the answer already has this forecast.
        yield from _forecasts(total)
    yield from _deep_idle_forecast(total)
    if rates.price_per_kwh is None and rates.co2_grams_per_kwh is None:
        yield f"Set price_per_kwh and co2_grams_per_kwh{where} to see money and CO2."


def _has_range(row: Row) -> bool:
    slowdowns = (row.ranged_slowdown(measure, tuned=True) for measure in row.measures)
    return any(map(is_open, (row.totals.ranged_saving(tuned=True), *slowdowns)))


def _job_answer(report: Report) -> list[str]:
    total = report.total
    if not total.capped_seconds:
        return ["No. dvfsd never capped a GPU while this job was on it."]
    details = [f"Its GPUs were capped for {total.capped_seconds / total.gpu_seconds:.0%} of its time."]
    if limited := any(cap.cause == "power_budget" for cap in report.caps):
        details.append("A power budget limited them, and that outranks the slowdown budget.")
    share = total.ranged_slowdown(total.slowdown_of)
    if not total.estimated_delay_seconds and not is_open(share):
        return [
            "Perhaps, but dvfsd cannot say by how much." if limited else "Not that dvfsd could measure.",
            *details,
        ]
    first, *others = (_against_budget(report, measure) for measure in total.measures)
    other_part = [f"A part of it had the other measure, and was slowed {each}." for each in others]
    surely = not share or share.is_known or share.low > TOLERANCE
    return [f"{'Yes' if surely else 'Perhaps'}, {first}.", *other_part, *details]


def _against_budget(report: Report, measure: SlowdownOf) -> str:
    ratios = report.total.ratios(measure)
    if ratios.budget is not None:
        terms = f"its budget was {percent(ratios.budget)}"
    elif any(cap.cause == "latency_target" for cap in report.caps):
        terms = "it had a latency target in place of a budget"
    else:
        terms = "its budget was unlimited"
    where = " on its slowest node" if report.fleet and report.fleet.node_count > 1 else ""
    return f"by an estimated {slowdown(report.total, measure)} of its {measure.words}{where}; {terms}"


def _outcome_answer(total: Row, outcome: Outcome) -> list[str]:
    saving = total.estimated_tuned_saved_ratio
    low, high = outcome.predicted_low_ratio, outcome.predicted_high_ratio
    saved = f"Saved: an estimated {shown_saving(total, tuned=True)} on the work that was tuned."
    if low is None or high is None:
        unknown = "There is no prediction to compare with, since no work ran in mode observe."
        return [unknown] if saving is None else [unknown, saved]
    when = "in this period" if total.observed_energy_joules else "before this period"
    covered = f"{kwh(outcome.observed_energy_joules)} kWh that was only observed {when}"
    predicted = f"Predicted: {_prediction(outcome)} on {covered}."
    if saving is None:
        return ["Control is on, but has tuned no work.", predicted]
    if (busy_s := total.tuned_busy_seconds or 0.0) < PROVISIONAL_BUSY_S:
        early = f"Too early to say: dvfsd has tuned {duration(busy_s)} of GPU work, and it takes an hour."
        return [early, saved, predicted]
    caveat = "The two figures cover different jobs, so they can differ with the mix of work."
    return [_against_range(saving, low, high), saved, predicted, caveat]


def _against_range(saving: float, low: float, high: float) -> str:
    if saving > high:
        return "Yes, and more than the predicted range."
    if saving >= low:
        return "Yes, within the predicted range."
    if saving >= low - NEAR_MISS_SHARE:
        return "Nearly: it is within a point of the predicted range."
    return "No, less than the predicted range."


def _outlook_answer(report: Report, outlook: Outlook) -> Iterator[str]:
    total = report.total
    seen = f"{duration(total.observed_busy_seconds or 0.0)} of GPU work"
    if outlook.provisional_verdict:
        yield f"Provisional answer: {_VERDICTS[outlook.provisional_verdict]}"
        yield (
            f"dvfsd has seen only {seen}, in {outlook.observed_hours} of the {ENOUGH_HOURS} hours that it "
            "takes to see a week's mix of jobs."
        )
    elif outlook.verdict is Verdict.TOO_EARLY:
        yield f"Too early to say: dvfsd has seen {seen}, and a provisional answer takes an hour of it."
    else:
        yield _VERDICTS[outlook.verdict]
    yield f"Control is predicted to save {_prediction(outlook)} of the GPU energy that was only observed."
    yield from _forecasts(total)
    if outlook.verdict is not Verdict.TOO_EARLY:
        yearly_j = outlook.predicted_likely_joules_per_year or 0.0
        value = worth_of(report, yearly_j)
        yield f"A year like this: about {kwh(yearly_j)} kWh{f', {value}' if value else ''}."
    if (host := outlook.predicted_host_ratio) is None:
        yield "Longer runs keep the host on too; set host_watts_per_gpu to count that."
    else:
        saving = outlook.predicted_likely_ratio or 0.0
        yield (
            f"Longer runs keep the host on, which could cut a saving of {percent(saving)} "
            f"to {percent(saving - host)}."
        )
    if total.no_signal_ratio is not None:
        yield f"{total.no_signal_ratio:.0%} of the busy time had no usable signal of progress."


def _forecasts(total: Row) -> Iterator[str]:
    """The predicted saving of the servers with a latency target, and then that of the work with a budget."""
    if target_j := total.latency_target_observed_joules or 0.0:
        share = percent((total.predicted_latency_target_saving_joules or 0.0) / target_j)
        used = f"{kwh(target_j)} kWh that servers used"
        yield f"Predicted saving on the {used}: {share} under a latency target."
    yield from _run_time_forecast(total, target_j)


def _run_time_forecast(total: Row, target_j: float) -> Iterator[str]:
    """The sentences that set the predicted saving with a budget of busy time beside that with run time.

    The history does not say which of the two is set now, so the sentences must hold for either.
    """
    if not (compared_j := total.compared_energy_joules):
        return
    busy_time, run_time = (
        percent(total.forecast(each)) for each in (SlowdownOf.BUSY_TIME, SlowdownOf.RUN_TIME)
    )
    opening = "Predicted saving"
    if not math.isclose(compared_j + target_j, total.observed_energy_joules or 0.0):
        opening += f", on the {kwh(compared_j)} kWh that has both predictions"
    elif target_j:
        opening += f" on the other {kwh(compared_j)} kWh"
    if busy_time == run_time:
        yield f"{opening}: {busy_time}, whether the budget is of busy time or of run time."
        return
    yield f"{opening}: {busy_time} with a budget of busy time, {run_time} with one of run time."
    yield (
        "`slowdown_of: run_time` suits only jobs that run to an end, and not servers or notebooks, "
        "whose latency it hides."
    )


def _deep_idle_forecast(total: Row) -> Iterator[str]:
    if not (held_j := total.held_idle_energy_joules) or not total.observed_energy_joules:
        return
    share = percent(held_j / total.observed_energy_joules)
    held = f"{kwh(held_j)} kWh, or {share} of the observed energy, went to GPUs that a process held idle."
    if saving_j := total.predicted_deep_idle_saving_joules:
        yield (
            f"{held} Deep idle (deep_idle_after) might save {kwh(saving_j)} kWh beyond the prediction, "
            "if these cards behave as an L40S does."
        )
    else:
        yield f"{held} Deep idle would not have applied: they cannot use it, or were idle too briefly."


def _prediction(shares: Outlook | Outcome) -> str:
    ends = f"{percent(shares.predicted_low_ratio)} to {percent(shares.predicted_high_ratio)}"
    return f"{percent(shares.predicted_likely_ratio)} ({ends})"
