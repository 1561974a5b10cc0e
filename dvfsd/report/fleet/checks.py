"""Whether nodes' reports can be added up, and what a reader of their sum should be told."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta, timezone
from operator import eq

from msgspec import Struct

from dvfsd.base.errors import InputError
from dvfsd.base.text import printable
from dvfsd.config.values import quoted
from dvfsd.ledger.runs import id_of, run_name
from dvfsd.report.fleet.records import Node, NodeReport
from dvfsd.report.records import Period

MAX_LISTED = 8  # A message lists this many files at most, so that it stays a few lines long.
# Periods may differ by this much, since collecting from many nodes can cross the start of an hour.
PERIOD_TOLERANCE = timedelta(hours=1)


class _Covered(Struct, frozen=True):
    """The hours for which one node has figures."""

    since: datetime
    until: datetime
    node: Node

    def apart_from(self, other: "_Covered") -> timedelta:
        return max(abs(self.since - other.since), abs(self.until - other.until))


def require_addable(nodes: Sequence[Node]) -> None:
    """Raise InputError if a node appears twice, or if the reports are of different jobs or periods."""
    problems = _differences(nodes) or [*_hours_that_disagree(nodes)]
    if problems := [*_repeated_nodes(nodes), *problems]:
        raise InputError(printable(f"these reports cannot be added up. {' '.join(problems)}"))


def different_runs_error(nodes: Sequence[Node]) -> InputError:
    def run(report: NodeReport) -> str:
        cluster, start_wall_s = report.total.cluster or report.cluster, report.total.start_time
        name = run_name(id_of(report.job_id or ""), start_wall_s) if start_wall_s else "a run with no prolog"
        return f"{name} of {cluster}" if cluster else name

    return InputError(
        printable(
            f"these reports are of different runs of the job: {disagreement(nodes, run)}. "
            "Ask the nodes of one cluster for one run, with `--job ID@START`."
        )
    )


def warnings(nodes: Sequence[Node]) -> Iterator[str]:
    if covered := _covered(nodes):
        # The median node stands for the fleet.
        usual = covered[len(covered) // 2]
        if others := [each.node for each in covered if each.apart_from(usual) > PERIOD_TOLERANCE]:
            yield (
                f"The figures cover different periods: {_dates(usual.since, usual.until)} in "
                f"{usual.node.path}, but another in {file_list(others)}."
            )
    if empty := [node for node in nodes if not node.report.total.gpu_seconds]:
        yield f"Nothing was recorded in {file_list(empty)}."


def warnings_about_jobs(nodes: Sequence[Node]) -> Iterator[str]:
    if partial := [node for node in nodes if not node.report.lists_jobs and node.report.jobs.count]:
        yield (
            f"Only the most delayed jobs are in {file_list(partial)}. A job that spans nodes may lack parts, "
            "and counts once for each node. Collect the files with `--by job` to join every job whole."
        )


def distinct_names(nodes: Sequence[Node]) -> list[str]:
    """Each node's name. One that two clusters both have is given as CLUSTER:NAME."""
    counts = Counter(node.name for node in nodes)
    return [f"{node.report.cluster}:{node.name}" if counts[node.name] > 1 else node.name for node in nodes]


def file_list(nodes: Sequence[Node]) -> str:
    return _listed([str(node.path) for node in nodes], ", ")


def disagreement(nodes: Iterable[Node], trait: Callable[[NodeReport], str]) -> str:
    """Say which files have which value of the trait, the rarest first. This is empty if all agree."""
    groups = _grouped(nodes, lambda node: trait(node.report))
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return (
        _listed([f"{text} in {file_list(group)}" for text, group in ordered], "; ") if len(groups) > 1 else ""
    )


def _repeated_nodes(nodes: Sequence[Node]) -> Iterator[str]:
    repeats = []
    for namesakes in _grouped(nodes, lambda node: _host_parts(node)[0]).values():
        if same := [one for one in namesakes if sum(_is_same(one, other) for other in namesakes) > 1]:
            repeats.append(f"{quoted(same[0].name)} is in {file_list(same)}")
    # A copy of a file gets another name, so for a node named after its file only the figures can show it.
    by_figures = _grouped([node for node in nodes if node.report.total.energy_joules], _fingerprint).values()
    repeats = repeats or [
        f"{file_list(same)} have the very same figures"
        for same in by_figures
        if len(same) > 1 and any(node.report.named_after_file for node in same)
    ]
    if repeats:
        yield (
            f"The same node is there twice: {_listed(repeats, '; ')}. "
            "Give one file for each node, named after it."
        )


def _host_parts(node: Node) -> list[str]:
    """The short name and the parts of the domain. An IP address stays in one piece."""
    name = node.name.casefold().removesuffix(".")
    return [name] if name.replace(".", "").isdigit() else name.split(".")


def _is_same(one: Node, other: Node) -> bool:
    """Whether two reports are of the same node.

    A name may come with its domain or without. Two clusters may each have a node of that name.
    """
    clusters = {one.report.cluster, other.report.cluster} - {None}
    return len(clusters) < 2 and all(map(eq, _host_parts(one), _host_parts(other)))


def _fingerprint(node: Node) -> str:
    total = node.report.total
    return f"{total.gpu_seconds} {total.busy_seconds} {total.energy_joules} {total.estimated_baseline_joules}"


def _differences(nodes: Sequence[Node]) -> list[str]:
    """The ways in which the nodes were asked different questions."""
    dated = [node for node in nodes if node.report.period]
    if _asked_together([node.report.period for node in nodes if node.report.period]):
        dated = []
    found = {
        "Simulated figures are never added to real ones": disagreement(
            nodes, lambda report: "simulated" if report.simulated else "real"
        ),
        "They are of different jobs": disagreement(
            nodes, lambda report: "all jobs" if report.job_id is None else f"job {quoted(report.job_id)}"
        ),
        "They are for different periods, so ask every node for the same one": disagreement(dated, _asked_for),
    }
    return [f"{problem}: {files}." for problem, files in found.items() if files]


def _asked_together(periods: Sequence[Period]) -> bool:
    """Whether the periods are one open-ended period, asked of the nodes at about the same time.

    A period such as `30d` has no end, and its start moves with the hour in which a node is asked.
    """
    starts = [period.since for period in periods if period.since and not period.until]
    return 0 < len(starts) == len(periods) and max(starts) - min(starts) <= PERIOD_TOLERANCE


def _asked_for(report: NodeReport) -> str:
    return _dates(report.period.since, report.period.until) if report.period else ""


def _hours_that_disagree(nodes: Sequence[Node]) -> Iterator[str]:
    """Yield a problem if the hours that have figures show that the periods differ.

    The stated periods are not enough, since one that is open or missing proves nothing.
    """
    covered = _covered(nodes)
    for asker in nodes:
        period = asker.report.period
        if period and period.since and period.until:
            # In a time zone whose midnight is not on a UTC hour, the last hour runs past the period's end.
            last = period.until + PERIOD_TOLERANCE
            if outside := [each.node for each in covered if each.since < period.since or each.until > last]:
                yield (
                    f"They are for different periods: {_asked_for(asker.report)} in {asker.path}, "
                    f"but figures from outside it in {file_list(outside)}."
                )
            return
    latest = None  # No file states both ends of a period, so look for a break between the nodes' hours.
    for place, each in enumerate(covered):
        if latest and each.since >= latest:
            before, after = [one.node for one in covered[:place]], [one.node for one in covered[place:]]
            yield (
                f"They are for different periods: {file_list(before)} end by {_date(latest)}, before "
                f"{file_list(after)} begin. Ask every node for the same one, such as `last month`."
            )
            return
        latest = max(latest or each.until, each.until)


def _covered(nodes: Iterable[Node]) -> list[_Covered]:
    """The nodes that have figures, in the order in which their figures begin."""
    found = (
        _Covered(node.report.since, node.report.until, node)
        for node in nodes
        if node.report.since and node.report.until
    )
    return sorted(found, key=lambda each: (each.since, each.until))


def _grouped(nodes: Iterable[Node], key: Callable[[Node], str]) -> dict[str, list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return groups


def _listed(items: Sequence[str], separator: str) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return separator.join(items[:MAX_LISTED]) + more


def _dates(since: datetime | None, until: datetime | None) -> str:
    return f"{_date(since) if since else 'the start'} to {_date(until) if until else 'now'}"


def _date(moment: datetime) -> str:
    return f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"
