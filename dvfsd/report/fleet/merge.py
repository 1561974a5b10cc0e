"""From nodes' reports to the fleet's. Files are read one at a time, and only sums are kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from pathlib import Path

from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.base.text import printable
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.store import NO_JOB, Usage
from dvfsd.report.build import (
    BY_TIME,
    MOST_SLOWED,
    By,
    Fleet,
    Jobs,
    Period,
    Report,
    label_of,
)
from dvfsd.report.figures import JOULES_PER_KWH, Rates, Row, add_up
from dvfsd.report.fleet import checks
from dvfsd.report.fleet.checks import Node
from dvfsd.report.fleet.files import NodeReport, read_report
from dvfsd.report.fleet.jobs import JobTable
from dvfsd.report.fleet.parts import Part, Table, add_parts, part_of, row_of
from dvfsd.report.outlook import Outcome, Outlook, judge, outcome
from dvfsd.report.queries import Cap


def merge_reports(paths: Sequence[Path], by: By, *, with_files_rows: bool = False) -> Report:
    """`with_files_rows` adds the tables by node and by the files' own grouping, if they share one."""
    tables: defaultdict[By, Table] = defaultdict(Table)
    jobs = JobTable()
    nodes = [_take(path, tables, jobs) for path in paths]
    checks.refuse_misfits(nodes)
    jobs.settle()
    total = add_parts(node.part for node in nodes)
    rates, rate_warnings = _rates(nodes, total)
    names = checks.distinct_names(nodes)
    node_rows = [row_of(name, name, node.part, rates) for name, node in zip(names, nodes, strict=True)]
    node_rows.sort(key=lambda row: row.key)
    slowed = nlargest(MOST_SLOWED, node_rows, key=lambda row: row.estimated_tuned_slowdown_ratio or 0.0)
    reports = [node.report for node in nodes]
    job_id = reports[0].job_id
    total_row = row_of("total", "Total", total, rates)
    if job_id is not None:
        key, *other_runs = jobs.sums
        if other_runs:
            raise checks.different_runs(nodes)
        total_row = replace(jobs.row(key, rates), key="total", label="Total")
    own_rows: dict[By, Iterable[Row]] = {By.NODE: node_rows, By.JOB: _job_rows(jobs, rates)}
    return Report(
        simulated=reports[0].simulated,
        node=None,
        fleet=Fleet(
            len(nodes),
            [row for row in slowed if row.estimated_delay_seconds],
            [*checks.warnings(nodes), *rate_warnings],
        ),
        period=_period(reports),
        since=min((report.since for report in reports if report.since), default=None),
        until=max((report.until for report in reports if report.until), default=None),
        rates=rates,
        total=total_row,
        tables={
            each: own_rows.get(each) or _rows(each, tables[each], rates)
            for each in _groupings(nodes, by, with_files_rows)
        },
        jobs=_jobs(reports, jobs, rates),
        control=_outlook(nodes, total),
        outcome=_outcome(reports, total) if job_id is None else None,
        job_id=job_id,
        caps=_caps(reports),
        pod=reports[0].pod,
    )


def _period(reports: Sequence[NodeReport]) -> Period:
    """They differ by an hour at most, and the earliest holds all of the figures."""
    periods = (report.period for report in reports if report.period)
    return min(periods, key=lambda period: period.since.timestamp() if period.since else 0, default=Period())


def _take(path: Path, tables: defaultdict[By, Table], jobs: JobTable) -> Node:
    """Add one file's rows to the tables."""
    report = read_report(path)
    name = report.node or (path.stem if path.suffix.casefold() == ".json" else path.name)
    parts = [(row, part_of(row)) for row in report.rows]
    part = part_of(report.total)
    if report.outcome:
        part = replace(part, presumed_tuned_j=report.outcome.presumed_tuned_joules)
    if report.total.tuned_busy_seconds is None and parts:
        # Most rows are wholly observed or wholly tuned, so their time splits better than the total's.
        summed = add_parts(each for _, each in parts)
        part = replace(part, tuned_busy_s=summed.tuned_busy_s, observed_busy_s=summed.observed_busy_s)
        part = replace(part, no_signal_s=(report.total.no_signal_ratio or 0.0) * part.observed_busy_s)

    if report.by is not By.JOB:
        for row, each in parts:
            tables[report.by].add(row.key, each)
    if report.job_id is not None:
        parts = [(replace(report.total, key=report.job_id, label=report.pod or report.job_id), part)]
    elif report.by is not By.JOB:
        parts = [(row, part_of(row)) for row in report.jobs.most_slowed]
    jobs.add_node(name, report.cluster, parts)
    if report.by is By.GPU:
        tables[By.GPU].labels.update((row.key, f"{name} {row.label}") for row in report.rows)
    return Node(path, name, replace(report, rows=[]), part)


def _groupings(nodes: Sequence[Node], by: By, with_files_rows: bool) -> list[By]:
    theirs = {node.report.by for node in nodes if node.part.seconds}
    if by is By.PERIOD and len(theirs) == 1 and theirs <= set(BY_TIME):
        (by,) = theirs
    if by is not By.NODE and theirs - {by}:
        others = [node for node in nodes if node.report.by is not by and node.part.seconds]
        raise InputError(
            printable(
                f"there are no rows by {by.value} in {checks.named(others)}. "
                f"Collect the files with `dvfsd report --by {by.value} --json`."
            )
        )
    return [by, By.NODE, *(theirs if len(theirs) == 1 else ())] if with_files_rows else [by]


def _rows(by: By, table: Table, rates: Rates) -> Iterator[Row]:
    if by is By.GPU:
        keys = sorted(table, key=table.labels.__getitem__)
    else:
        keys = sorted(table) if by in (*BY_TIME, By.CLASS) else _by_energy(table)
    for key in keys:
        yield row_of(key, table.labels.get(key) or label_of(key, by), table[key], rates)


def _job_rows(jobs: JobTable, rates: Rates) -> Iterator[Row]:
    for key in _by_energy(jobs.sums):
        yield jobs.row(key, rates)


def _by_energy(table: Table) -> list[str]:
    return sorted(table, key=table.column("energy_j").__getitem__, reverse=True)


def _jobs(reports: Sequence[NodeReport], jobs: JobTable, rates: Rates) -> Jobs:
    delays_s = jobs.sums.column("delay_s")
    delays_s.pop(NO_JOB, None)
    count, over_budget = len(delays_s), sum(map(jobs.is_over_budget, delays_s))
    if not all(map(checks.lists_jobs, reports)):
        count = sum(report.jobs.count for report in reports)
        over_budget = sum(report.jobs.over_budget for report in reports)
    most_slowed = filter(delays_s.__getitem__, nlargest(MOST_SLOWED, delays_s, key=delays_s.__getitem__))
    return Jobs(count, over_budget, [jobs.row(key, rates) for key in most_slowed])


def _rates(nodes: Sequence[Node], total: Part) -> tuple[Rates, list[str]]:
    """The fleet's mean rates. A sum that only some nodes can give is left out, with a warning."""
    metered = [node for node in nodes if node.part.energy_j]
    # The host costs nothing on a node that delayed nothing.
    delayed = [node for node in metered if node.part.delay_s] or metered
    warnings = []

    def shared(what: str, among: Sequence[Node], setting: Callable[[Rates], str]) -> Rates | None:
        if files := checks.described(among, lambda report: setting(report.rates)):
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


def _outlook(nodes: Sequence[Node], total: Part) -> Outlook | None:
    observed = [(node.part.observed_j, node.report.control) for node in nodes]
    outlooks = [(joules, outlook) for joules, outlook in observed if outlook and joules]
    if not outlooks:
        return None
    hours = total.observed_j / sum(joules / max(outlook.observed_hours, 1) for joules, outlook in outlooks)
    # The mean time that makes the fleet's year the sum of its nodes' years.
    observed_s = total.observed_j / sum(
        joules / max(outlook.observed_seconds or outlook.observed_hours * HOUR_S, 1)
        for joules, outlook in outlooks
    )
    host_share = None
    if all(outlook.predicted_host_ratio is not None for _, outlook in outlooks):
        host_j = sum(joules * (outlook.predicted_host_ratio or 0.0) for joules, outlook in outlooks)
        host_share = host_j / total.observed_j
    return judge(total, hours, observed_s, host_share)


def _outcome(reports: Sequence[NodeReport], total: Part) -> Outcome | None:
    outcomes = [report.outcome for report in reports if report.outcome]
    if not (outcomes or total.capped_s):
        return None
    return outcome(total, total if total.observed_j else add_up(map(_predicted_earlier, outcomes)))


def _predicted_earlier(outcome: Outcome) -> Usage:
    observed_j = outcome.observed_energy_joules or 0.0
    return Usage(
        observed_j=observed_j,
        predicted_low_j=observed_j * (outcome.predicted_low_ratio or 0.0),
        predicted_likely_j=observed_j * (outcome.predicted_likely_ratio or 0.0),
        predicted_high_j=observed_j * (outcome.predicted_high_ratio or 0.0),
        range_only_j=observed_j if outcome.predicted_likely_ratio is None else 0.0,
    )


def _caps(reports: Iterable[NodeReport]) -> tuple[Cap, ...]:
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
