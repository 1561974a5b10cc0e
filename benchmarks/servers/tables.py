"""The cases' figures, beside their targets."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from benchmarks.savings.tables import Table
from benchmarks.servers.cases import Case
from testbed.figures import POINT, Row, at_least, at_most, holds, percent, points

SOURCE = "A modelled H100 server, on others' measured curves and real arrivals."
KEPT_SHARE = 0.95  # Of the cases.
SHARE_OF_HINDSIGHT, BURSTY_SHARE_OF_HINDSIGHT = 0.9, 0.75
MEANS_SHARE_OF_HINDSIGHT = 0.85
REPORT_ERROR = 2 * POINT
FORECAST_FACTOR, FORECAST_SHARE = 1.5, 0.8


def tables(cases: Sequence[Case]) -> Iterator[Table]:
    yield Table("Every case", SOURCE, [_detail(case) for case in cases])
    for title, of_mean in (("Targets for p99", False), ("Targets for the mean", True)):
        if group := [case for case in cases if case.plan.of_mean == of_mean]:
            kinds = dict.fromkeys(case.plan.kind for case in group)
            rows = [_summary(kind, [case for case in group if case.plan.kind == kind]) for kind in kinds]
            yield Table(title, SOURCE, [*rows, _summary("all", group)])


def _detail(case: Case) -> Row:
    plan = case.plan
    return {
        "Seed": str(plan.seed),
        "Server": plan.kind,
        "Load": plan.load,
        "Target": f"{plan.multiple:g}x {'mean' if plan.of_mean else 'p99'}",
        "Saving": percent(case.saving),
        "Reported": percent(case.reported_saving),
        "Forecast": percent(case.forecast_saving),
        "Hindsight": f"{percent(case.hindsight_saving)} at {case.hindsight_mhz} MHz",
        "Late, or minutes missed": f"{case.missed:.2%} of {case.most_missed:.2%}",
    }


def _summary(kind: str, cases: Sequence[Case]) -> Row:
    own, hindsight = fmean(case.saving for case in cases), fmean(case.hindsight_saving for case in cases)
    share, of_mean = own / hindsight, cases[0].plan.of_mean
    kept = fmean(case.missed <= case.most_missed for case in cases)
    foreseen = fmean(map(_is_foreseen, cases))
    errors = [abs(case.reported_saving - case.saving) for case in cases]
    row = {
        "Server": kind,
        "Cases": str(len(cases)),
        "Targets kept": percent(kept),
        "Saving": percent(own),
        "Hindsight": percent(hindsight),
        "Share": percent(share),
        "Mean error of the report": points(fmean(errors)),
        "Reports within 2 points": percent(fmean(error <= REPORT_ERROR for error in errors)),
        "Worst": at_most(max(errors), REPORT_ERROR, points),
        "Forecasts within a factor of 1.5": percent(foreseen),
    }
    if kind == "all":
        row["Targets kept"] = at_least(kept, 1.0 if of_mean else KEPT_SHARE)
        row["Share"] = at_least(share, MEANS_SHARE_OF_HINDSIGHT if of_mean else SHARE_OF_HINDSIGHT)
        row["Forecasts within a factor of 1.5"] = at_least(foreseen, FORECAST_SHARE)
    elif not of_mean:
        row["Share"] = at_least(share, BURSTY_SHARE_OF_HINDSIGHT if kind == "bursty" else SHARE_OF_HINDSIGHT)
    return row | {"More than hindsight": holds(share > 1)} if kind == "changing" else row


def _is_foreseen(case: Case) -> bool:
    return case.saving / FORECAST_FACTOR <= case.forecast_saving <= case.saving * FORECAST_FACTOR
