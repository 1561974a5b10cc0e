"""Joining the parts that nodes report of each run of a job.

Energy and time add up. Slowdown does not: a job's nodes wait for each other, so its slowest node decides.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dvfsd.config.records import SlowdownOf
from dvfsd.ledger.runs import nearest_start, run_name, split_name
from dvfsd.ledger.store import NO_JOB
from dvfsd.report.build import BUDGET_TOLERANCE, JUDGED_BUSY_S, By, label_of
from dvfsd.report.figures import Rates, Ratios, Row, ratios_of
from dvfsd.report.fleet.parts import Part, Table, row_of

_PROCESS_PREFIX = "pid-"  # Of the only job ids that mean something else on another node.
_MEASURES = tuple(SlowdownOf)  # Going through an enum for each of a million jobs is slow.


class _Run(NamedTuple):
    """A node with no prolog, or with an earlier dvfsd, knows neither."""

    cluster: str | None = None
    start_wall_s: float | None = None


_UNKNOWN = _Run()


class _Pace(NamedTuple):
    """How much one node slowed the part of a job that had one measure."""

    measure: SlowdownOf
    judged: bool  # It was busy for long enough.
    over_budget: bool
    ratios: Ratios


class JobTable:
    """Call `add_node` for each node, then `settle`, and then read it."""

    def __init__(self) -> None:
        self.sums = Table()  # The first run with an id has that id as its key.
        self._runs: dict[str, _Run] = {}  # By key, for those of which anything is known.
        self._later_keys: defaultdict[str, list[str]] = defaultdict(list)  # By id.
        self._names: dict[str, str] = {}  # By key, for the runs that do not go by it.
        self._paces: dict[str, list[_Pace]] = {}  # By key, for the runs that have several parts.

    def add_node(self, node: str, cluster: str | None, jobs: Iterable[tuple[Row, Part]]) -> None:
        taken: set[str] = set()  # What one node tells apart is never one run.
        for row, part in jobs:
            job_id, named_start_wall_s = split_name(row.key)
            run = _UNKNOWN  # A pod's id is never used again, in any cluster.
            if job_id.isdigit():
                run = _Run(row.cluster or cluster, row.start_time or named_start_wall_s)
            elif job_id.startswith(_PROCESS_PREFIX):
                job_id, run = f"{node}/{job_id}", _Run(cluster)
            key = self._key(job_id, run, taken)
            taken.add(key)
            if key in self.sums and key != NO_JOB:
                self._note_paces(key, _paces(part))
            self.sums.add(key, part)
            if row.label != row.key:
                self.sums.labels[key] = row.label

    def settle(self) -> None:
        """Join a part whose run is not fully known to the only run that fits it, and name the rest apart."""
        for job_id, later in self._later_keys.items():
            runs = {key: self._runs.get(key, _UNKNOWN) for key in (job_id, *later)}
            for key, run in sorted(runs.items(), key=lambda item: item[1].count(None)):
                fitting = [other for other in runs if _may_be(run, runs[other])] if None in run else []
                if len(fitting) == 1:
                    self._note_paces(fitting[0], self._paces_of(key))
                    self.sums.move(key, fitting[0])
                    del runs[key]
            self._names |= _names(job_id, runs)

    def row(self, key: str, rates: Rates) -> Row:
        name = self._names.get(key, key)
        row = row_of(name, self.sums.labels.get(key) or label_of(name, By.JOB), self.sums[key], rates)
        row.cluster, row.start_time = self._runs.get(key, _UNKNOWN)
        for measure in _MEASURES if key in self._paces else ():
            if paces := [pace for pace in self._paces[key] if pace.measure is measure]:
                row.set_ratios(measure, _slowest(paces))
        return row

    def is_over_budget(self, key: str) -> bool:
        job = self.sums[key]  # Parts that are too short to judge may add up to one that is not.
        if _is_over(job, SlowdownOf.BUSY_TIME) or _is_over(job, SlowdownOf.RUN_TIME):
            return True
        return key in self._paces and any(pace.over_budget for pace in self._paces[key])

    def _paces_of(self, key: str) -> list[_Pace]:
        return self._paces.get(key) or _paces(self.sums[key])

    def _note_paces(self, key: str, paces: list[_Pace]) -> None:
        """Before they are added to the sums, from which those of a first part are worked out."""
        self._paces[key] = self._paces_of(key)
        self._paces[key] += paces

    def _key(self, job_id: str, run: _Run, taken: set[str]) -> str:
        key = job_id
        if job_id in self.sums:
            keys = [job_id, *self._later_keys.get(job_id, ())]
            if same := _same(run, {key: self._runs.get(key, _UNKNOWN) for key in keys if key not in taken}):
                return same[0]
            self._later_keys[job_id].append(key := f"{job_id}\0{len(keys)}")
        if run != _UNKNOWN:
            self._runs[key] = run
        return key


def _paces(part: Part) -> list[_Pace]:
    return [
        _Pace(measure, busy_s >= JUDGED_BUSY_S, _is_over(part, measure), Ratios(*ratios_of(part, measure)))
        for measure in _MEASURES
        if (busy_s := _busy_s(part, measure)) > 0
    ]


def _slowest(paces: list[_Pace]) -> Ratios:
    """A node that worked for a few seconds does not speak for one that worked for hours."""
    ratios = [pace.ratios for pace in paces if pace.judged] or [pace.ratios for pace in paces]
    tuned = [each.tuned_slowdown for each in ratios if each.tuned_slowdown is not None]
    return max(ratios, key=lambda each: each.slowdown or 0.0)._replace(
        tuned_slowdown=max(tuned, default=None)
    )


def _busy_s(part: Part, measure: SlowdownOf) -> float:
    return part.run_busy_s if measure is SlowdownOf.RUN_TIME else part.busy_s - part.run_busy_s


def _is_over(part: Part, measure: SlowdownOf) -> bool:
    if _busy_s(part, measure) < JUDGED_BUSY_S:
        return False
    work = part.slowdown_in(measure)
    return work.delay_s > part.allowed_s(measure) + BUDGET_TOLERANCE * work.uncapped_s


def _same(run: _Run, others: dict[str, _Run]) -> list[str]:
    """The key of the one that is known to be this run, if there is one."""
    starts = {key: other.start_wall_s for key, other in others.items() if other.cluster == run.cluster}
    if run.start_wall_s is None:
        return [key for key, start in starts.items() if start is None]
    nearest = nearest_start({key: start for key, start in starts.items() if start}, run.start_wall_s)
    return [] if nearest is None else [nearest]


def _may_be(vague: _Run, other: _Run) -> bool:
    """Whether the other is better known, and agrees with all that is known of the vague one."""
    if other.count(None) >= vague.count(None) or vague.cluster not in (None, other.cluster):
        return False
    return vague.start_wall_s is None or bool(_same(vague._replace(cluster=other.cluster), {"other": other}))


def _names(job_id: str, runs: dict[str, _Run]) -> dict[str, str]:
    """CLUSTER:ID@START, with only the parts that it takes to tell these apart."""
    clusters = [run.cluster for run in runs.values()]
    names = {}
    for key, (cluster, start_wall_s) in runs.items():
        name = f"{cluster}:{job_id}" if cluster and len(set(clusters)) > 1 else job_id
        names[key] = run_name(name, start_wall_s) if start_wall_s and clusters.count(cluster) > 1 else name
    return names
