"""A fleet's report: its nodes' files are loaded into the store, and the builder does the rest.

Each file is a node's `dvfsd report --json`. The store is the set of temporary SQLite tables that a report is
built from. Rates are the price and CO2 of a kWh, and the host's power.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from heapq import nlargest
from pathlib import Path

from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.base.text import printable
from dvfsd.ledger.store import Usage
from dvfsd.report.bounds import ImpossibleFigure
from dvfsd.report.build import MOST_SLOWED, build_report
from dvfsd.report.figures import JOULES_PER_KWH, Rates, Row, Sums
from dvfsd.report.fleet import checks
from dvfsd.report.fleet.load import load_files
from dvfsd.report.fleet.records import Node, NodeReport
from dvfsd.report.groupings import BY_TIME, By
from dvfsd.report.outlook import Observed
from dvfsd.report.records import Cap, Fleet, Period, Report, Subject
from dvfsd.report.store import ReportStore

# Half a million jobs fit in this much memory. Beyond it, the store moves to disk.
CACHE_KIB = 112 * 1024


@contextmanager
def open_merged_report(
    paths: Sequence[Path],
    by: By,
    *,
    job_limit: int | None = None,
    with_files_rows: bool = False,
    rows_only: bool = False,
) -> Iterator[Report]:
    """Merge these files into one report, whose rows can be read until the block ends.

    `with_files_rows` adds the tables by node and by the files' own grouping, if they share one. `rows_only`
    says that the lists of jobs will not be shown, so that they need no warning.
    """
    try:
        with closing(sqlite3.connect(":memory:")) as connection:
            store = ReportStore(connection)
            for schema in ("temp", "main"):  # SQLite sorts in as much memory as the main schema's cache has.
                connection.execute(f"PRAGMA {schema}.cache_size = -{CACHE_KIB}")
            nodes = load_files(paths, store)
            warnings = [*checks.warnings(nodes), *(() if rows_only else checks.warnings_about_jobs(nodes))]
            yield _report(store, nodes, _groupings(nodes, by, with_files_rows), job_limit, warnings)
    except sqlite3.Error as error:
        raise DvfsdError(f"cannot merge: {error}. Check the space for temporary files in $TMPDIR.") from error
    except ImpossibleFigure as place:
        raise InputError(f"these reports add up to an impossible figure for {place}.") from None


def _report(
    store: ReportStore, nodes: Sequence[Node], groupings: list[By], job_limit: int | None, warnings: list[str]
) -> Report:
    reports = [node.report for node in nodes]
    if reports[0].job_id is not None and store.count_jobs()[0] != 1:
        raise checks.different_runs_error(nodes)
    rates, rate_warnings = _rates(nodes, store.total())
    subject = Subject(
        simulated=reports[0].simulated,
        fleet=Fleet(len(nodes), _most_slowed_nodes(store, rates), [*warnings, *rate_warnings]),
        period=_period(reports),
        since=min((report.since for report in reports if report.since), default=None),
        until=max((report.until for report in reports if report.until), default=None),
        rates=rates,
        job_id=reports[0].job_id,
        pod=reports[0].pod,
        caps=_caps(reports),
    )
    merged = build_report(
        store,
        subject,
        groupings,
        job_limit=job_limit,
        observed=_observed(reports),
        before_control=_before_control(reports),
    )
    if all(report.lists_jobs for report in reports):
        return merged
    # The store lacks most of the jobs, so the nodes' own counts are the best that there is.
    count = sum(report.jobs.count for report in reports)
    over_budget = sum(report.jobs.over_budget for report in reports)
    return replace(merged, jobs=replace(merged.jobs, count=count, over_budget=over_budget))


def _most_slowed_nodes(store: ReportStore, rates: Rates) -> list[Row]:
    delayed = (row for row in store.rows(By.NODE, rates) if row.estimated_delay_seconds)
    return nlargest(MOST_SLOWED, delayed, key=lambda row: row.estimated_tuned_slowdown_ratio or 0.0)


def _period(reports: Sequence[NodeReport]) -> Period:
    """The fleet's period, which is the earliest of the nodes'. They differ by an hour at most."""
    periods = (report.period for report in reports if report.period)
    return min(periods, key=lambda period: period.since.timestamp() if period.since else 0, default=Period())


def _groupings(nodes: Sequence[Node], by: By, with_files_rows: bool) -> list[By]:
    """The tables to build. Any files can be listed by node, but other rows must be in every file."""
    theirs = {node.report.by for node in nodes if node.report.total.gpu_seconds}
    if by is By.PERIOD and len(theirs) == 1 and theirs <= set(BY_TIME):
        (by,) = theirs
    if by is not By.NODE and theirs - {by}:
        others = [node for node in nodes if node.report.by is not by and node.report.total.gpu_seconds]
        raise InputError(
            printable(
                f"there are no rows by {by.value} in {checks.file_list(others)}. "
                f"Collect the files with `dvfsd report --by {by.value} --json`."
            )
        )
    return [by, By.NODE, *(theirs if len(theirs) == 1 else ())] if with_files_rows else [by]


def _rates(nodes: Sequence[Node], total: Sums) -> tuple[Rates, list[str]]:
    """The fleet's mean rates. A sum that only some nodes can give is left out, with a warning."""
    metered = [node for node in nodes if node.report.total.energy_joules]
    # The host costs nothing on a node that delayed nothing.
    delayed = [node for node in metered if node.report.total.estimated_delay_seconds] or metered
    warnings = []

    def shared(what: str, among: Sequence[Node], setting: Callable[[Rates], str]) -> Rates | None:
        """One node's rates, if all of these agree on the setting. A disagreement adds a warning."""
        if files := checks.disagreement(among, lambda report: setting(report.rates)):
            warnings.append(f"{what} is left out: {files}.")
        return None if files or not among else among[0].report.rates

    money = shared("Money", metered, _priced_in)
    co2 = shared("CO2", metered, lambda rates: "no rate" if rates.co2_grams_per_kwh is None else "a rate")
    host = shared(
        "The host", delayed, lambda rates: "its power is set" if rates.net_of_host else "it is not set"
    )
    used_kwh = total.energy_j / JOULES_PER_KWH
    rates = Rates(
        price_per_kwh=total.cost / used_kwh if money and money.price_per_kwh is not None else None,
        currency=money.currency if money else "",
        co2_grams_per_kwh=total.co2_g / used_kwh if co2 and co2.co2_grams_per_kwh is not None else None,
        host_watts_per_gpu=sum(node.report.rates.host_watts_per_gpu for node in nodes) / len(nodes),
        net_of_host=bool(host and host.net_of_host),
    )
    return rates, warnings


def _priced_in(rates: Rates) -> str:
    return "no price" if rates.price_per_kwh is None else rates.currency.strip().upper() or "a price"


def _observed(reports: Iterable[NodeReport]) -> Observed | None:
    """The fleet's time and host energy for the work that was only observed, or None if there was none."""
    observing = [
        (joules, report.control)
        for report in reports
        if report.control and (joules := report.total.observed_energy_joules)
    ]
    if not observing:
        return None
    # These are harmonic means, weighted by energy, so that the fleet's yearly figures are the sum of its
    # nodes' yearly figures.
    observed_j = sum(joules for joules, _ in observing)
    hours = observed_j / sum(joules / max(each.observed_hours, 1) for joules, each in observing)
    seconds = observed_j / sum(joules / max(each.observed_seconds or 0.0, 1) for joules, each in observing)
    hosts_j = [each.predicted_host_joules for _, each in observing]
    return Observed(hours, seconds, None if None in hosts_j else sum(filter(None, hosts_j)))


def _before_control(reports: Iterable[NodeReport]) -> Usage | None:
    """The predictions that the nodes in `control` had made, or None if there is no such node."""
    if not (outcomes := [report.outcome for report in reports if report.outcome]):
        return None
    return Usage(
        observed_j=sum(each.observed_energy_joules or 0.0 for each in outcomes),
        predicted_low_j=sum(each.predicted_low_joules or 0.0 for each in outcomes),
        predicted_likely_j=sum(each.predicted_likely_joules or 0.0 for each in outcomes),
        predicted_high_j=sum(each.predicted_high_joules or 0.0 for each in outcomes),
    )


def _caps(reports: Iterable[NodeReport]) -> tuple[Cap, ...]:
    """A job's clock and power limits on all nodes, joined by cause and by whether a limit was set."""
    causes = defaultdict(list)
    for cap in (cap for report in reports for cap in report.caps):
        causes[cap.cause, bool(cap.lowest_cap_mhz or cap.lowest_power_limit_watts)].append(cap)
    return tuple(sorted(map(_joined, causes.values()), key=lambda cap: cap.gpu_seconds, reverse=True))


def _joined(caps: Sequence[Cap]) -> Cap:
    return replace(
        max(caps, key=lambda cap: cap.gpu_seconds),
        lowest_cap_mhz=min(filter(None, (cap.lowest_cap_mhz for cap in caps)), default=None),
        highest_cap_mhz=max(filter(None, (cap.highest_cap_mhz for cap in caps)), default=None),
        lowest_power_limit_watts=min(
            filter(None, (cap.lowest_power_limit_watts for cap in caps)), default=None
        ),
        gpu_seconds=sum(cap.gpu_seconds for cap in caps),
        estimated_delay_seconds=sum(cap.estimated_delay_seconds for cap in caps),
    )
