"""Scoring steady jobs against the best clock for each."""

from collections.abc import Sequence
from random import Random
from statistics import fmean

from msgspec import Struct

from dvfsd.estimate.ranges import Ranged
from dvfsd.sim.specs import CardSpec
from dvfsd.sim.work import Work
from testbed.figures import (
    POINT,
    Figure,
    Row,
    at_least,
    at_most,
    counters,
    percent,
    points,
)
from testbed.harness import Outcome, best_saving, held, steady

# With GPM and without.
SHARE_OF_BEST = {True: 0.85, False: 0.75}
REPORTING_ERROR = {True: 1.5 * POINT, False: 2.5 * POINT}
JOBS_PER_OVERRUN = 15
WORST_SLOWDOWN = 0.12
CHANGES_A_MINUTE = 6
SETTLED_S = 120.0
UNLIMITED_GAP = 3 * POINT
JOBS_ON_A_NODE, NODES_DRAWN = 8, 1000
NODES_IN_RANGE, WIDEST_RANGE = 0.8, 2.0


class Score(Struct, frozen=True):
    name: str
    saving: float
    slowdown: float
    best: float  # The best saving within the budget.
    outcome: Outcome

    @property
    def credited(self) -> float:
        return min(self.saving, self.best)

    @property
    def reporting_error(self) -> float:
        return abs(self.outcome.reported_saving - self.saving)

    @property
    def shown(self) -> tuple[Ranged, Ranged]:
        """The slowdown and the saving that dvfsd gives for the first card, each with its range."""
        totals, nothing = self.outcome.cards[0].reported, Ranged()
        return totals.slowdown_in(totals.slowdown_of).ranged() or nothing, totals.ranged_saving() or nothing

    @property
    def shown_errors(self) -> tuple[float, ...]:
        """How far the true slowdown and saving lie from the figure or the range that a person is shown."""
        pairs = zip((each.shown for each in self.shown), (self.slowdown, self.saving), strict=True)
        return tuple(max(ends[0] - truth, truth - ends[-1], 0.0) for ends, truth in pairs)

    @property
    def changes_a_minute(self) -> float:
        settled = [time_s for time_s, _ in self.outcome.cards[0].caps if time_s > SETTLED_S]
        return len(settled) * 60 / (self.outcome.time_s - SETTLED_S)


def score(name: str, spec: CardSpec, work: Work, outcome: Outcome, budget: float) -> Score:
    uncapped = held([spec], steady(work))
    best = best_saving([spec], steady(work), budget)
    return Score(name, outcome.saving(uncapped), outcome.slowdown(uncapped), best, outcome)


def summary(
    scores: Sequence[Score], budget: float, targets_gpm: bool | None = None
) -> dict[str, Figure | str]:
    """With `targets_gpm`, each figure is judged against the target for those counters."""
    saving, best = fmean(each.credited for each in scores), fmean(each.best for each in scores)
    over = sum(each.slowdown > budget + POINT for each in scores)
    figures = {
        "Share of best": at_least(saving / best if best else 1.0, SHARE_OF_BEST[bool(targets_gpm)]),
        "Over budget by 1 point": Figure(
            f"{over} of {len(scores)}", f"≤ 1 in {JOBS_PER_OVERRUN}", over * JOBS_PER_OVERRUN <= len(scores)
        ),
        "Worst slowdown": at_most(max(each.slowdown for each in scores), WORST_SLOWDOWN),
    }
    if scores[0].outcome.cards[0].reported.seconds:
        error = fmean(each.reporting_error for each in scores)
        figures["Reporting error"] = at_most(error, REPORTING_ERROR[bool(targets_gpm)], points)
        changes = max(each.changes_a_minute for each in scores)
        figures["Most changes a minute"] = at_most(changes, CHANGES_A_MINUTE, "{:.1f}".format)
    shown = {column: figure.text if targets_gpm is None else figure for column, figure in figures.items()}
    return {"Mean saving": percent(saving), "Best": percent(best), **shown}


def unlimited_row(kind: str, gpm: bool, scores: Sequence[Score], judged: bool = True) -> Row:
    gaps = [each.best - each.saving for each in scores]
    mean_gap, worst_gap = (at_most(gap, UNLIMITED_GAP, points) for gap in (fmean(gaps), max(gaps)))
    return {
        "Work": kind,
        "Counters": counters(gpm),
        "Mean saving": percent(fmean(each.saving for each in scores)),
        "At the least-energy clock": percent(fmean(each.best for each in scores)),
        "Highest saving": percent(max(each.saving for each in scores)),
        "Mean slowdown": percent(fmean(each.slowdown for each in scores)),
        "Within 3 points": f"{sum(gap <= UNLIMITED_GAP for gap in gaps)} of {len(gaps)}",
        "Mean gap": mean_gap if judged else mean_gap.text,
        "Worst gap": worst_gap if judged else worst_gap.text,
    }


def prediction_row(gpm: bool, observed: Sequence[Score], controlled: Sequence[Score]) -> Row:
    totals = [each.outcome.cards[0].reported for each in observed]
    ranges = [
        (each.predicted_low_j / each.energy_j, each.predicted_high_j / each.energy_j) for each in totals
    ]
    savings = [each.saving for each in controlled]
    inside = sum(
        low - POINT <= true <= high + POINT for (low, high), true in zip(ranges, savings, strict=True)
    )
    low, high, saving = fmean(low for low, _ in ranges), fmean(high for _, high in ranges), fmean(savings)
    return {
        "Counters": counters(gpm),
        "Mean predicted": f"{percent(low)} to {percent(high)}",
        "Mean saved by control": Figure(percent(saving), "in that range", low <= saving <= high),
        "Jobs within 1 point of their range": f"{inside} of {len(savings)}",
        "Busy time with no signal": percent(
            sum(t.no_signal_s for t in totals) / sum(t.busy_s for t in totals)
        ),
        "Writes while observing": at_most(sum(len(each.outcome.cards[0].caps) for each in observed), 0, str),
    }


def node_prediction_row(observed: Sequence[Score], controlled: Sequence[Score]) -> Row:
    """The same jobs, in the same order, under `observe` and under `control`."""
    jobs = [
        (totals.predicted_low_j, totals.predicted_high_j, tuned.saving * totals.energy_j)
        for seen, tuned in zip(observed, controlled, strict=True)
        for totals in [seen.outcome.cards[0].reported]
    ]
    random = Random(0)
    draws = (random.choices(jobs, k=JOBS_ON_A_NODE) for _ in range(NODES_DRAWN))
    nodes = [tuple(map(sum, zip(*draw, strict=True))) for draw in draws]
    totals = [each.outcome.cards[0].reported for each in observed]
    widest = max((high / low for low, high, _ in nodes if low), default=1.0)
    return {
        "Mean predicted": percent(fmean(each.predicted_likely_j / each.energy_j for each in totals)),
        "Mean saved by control": percent(fmean(each.saving for each in controlled)),
        "Nodes in their range": at_least(fmean(low <= j <= high for low, high, j in nodes), NODES_IN_RANGE),
        "Widest range": at_most(widest, WIDEST_RANGE, "{:.2f} to 1".format),
        "Busy time with no signal": percent(fmean(each.no_signal_s / each.busy_s for each in totals)),
    }
