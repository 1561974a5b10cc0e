"""Which of the nodes' rows are parts of the same run of a job, and what that run is called.

Slurm uses a job's id again after a requeue, and each cluster has its own ids. So a run is known by its id,
cluster and start time. A node learns the last two from Slurm's prolog script, if it has one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct

from dvfsd.ledger.runs import SAME_START_S, run_name, split_name
from dvfsd.report.figures import Row
from dvfsd.report.store import JobPart

# An id that begins like this names a process, and so means another job on another node.
_PROCESS_PREFIX = "pid-"


class _Run(Struct, eq=False):
    """One run of a job, with the nodes' rows for it. A node with no prolog knows no cluster or start."""

    cluster: str | None
    start_wall_s: float | None
    parts: list[JobPart]

    @property
    def known_facts(self) -> int:
        return (self.cluster is not None) + (self.start_wall_s is not None)

    def seconds_from(self, start_wall_s: float | None) -> float:
        """How far apart the two starts are. An unknown start is near only to another unknown one."""
        if self.start_wall_s is None or start_wall_s is None:
            return 0.0 if self.start_wall_s == start_wall_s else float("inf")
        return abs(self.start_wall_s - start_wall_s)


def use_fleet_wide_id(row: Row, node: str, cluster: str | None) -> None:
    """Make the row's key an id that means the same on every node, and fill in what is known of its run."""
    if "@" in row.key:
        row.key, named_start_wall_s = split_name(row.key)
        row.start_time = row.start_time or named_start_wall_s
    if row.key.isdigit():
        row.cluster = row.cluster or cluster
    elif row.key.startswith(_PROCESS_PREFIX):
        row.key, row.cluster, row.start_time = f"{node}/{row.key}", cluster, None
    else:  # A pod's id is never used again, in any cluster.
        row.cluster = row.start_time = None


def name_runs(parts: Iterable[JobPart]) -> Iterator[JobPart]:
    """Give each part the name, cluster and start of its run. The parts come sorted by id, then by node."""
    for job_id, of_job in groupby(parts, key=attrgetter("key")):
        runs = _join_vague_runs(_known_runs(of_job))
        for run in runs:
            name = _name(job_id, run, runs)
            for part in run.parts:
                yield JobPart(part.row, part.node, name, run.cluster, run.start_wall_s)


def _known_runs(parts: Iterable[JobPart]) -> list[_Run]:
    """Join the parts that agree on the cluster and the start."""
    runs: list[_Run] = []
    for part in parts:
        same = [
            run
            for run in runs
            if run.cluster == part.cluster
            and run.seconds_from(part.start_wall_s) < SAME_START_S
            and run.parts[-1].node != part.node  # What one node tells apart is never one run.
        ]
        if same:
            min(same, key=lambda run: run.seconds_from(part.start_wall_s)).parts.append(part)
        else:
            runs.append(_Run(part.cluster, part.start_wall_s, [part]))
    return runs


def _join_vague_runs(runs: list[_Run]) -> list[_Run]:
    """Join a run whose cluster or start is unknown to a better known one, if only one fits it."""
    for vague in sorted(runs, key=attrgetter("known_facts"), reverse=True):
        fitting = [run for run in runs if _fits(vague, run)]
        if len(fitting) == 1:
            fitting[0].parts += vague.parts
            runs.remove(vague)
    return runs


def _fits(vague: _Run, other: _Run) -> bool:
    return (
        other.known_facts > vague.known_facts
        and vague.cluster in (None, other.cluster)
        and (vague.start_wall_s is None or other.seconds_from(vague.start_wall_s) < SAME_START_S)
    )


def _name(job_id: str, run: _Run, runs: Sequence[_Run]) -> str:
    """Name a run CLUSTER:ID@START, with only as much of that as it takes to tell the job's runs apart."""
    in_its_cluster = sum(other.cluster == run.cluster for other in runs)
    name = f"{run.cluster}:{job_id}" if run.cluster and in_its_cluster < len(runs) else job_id
    return run_name(name, run.start_wall_s) if run.start_wall_s and in_its_cluster > 1 else name
