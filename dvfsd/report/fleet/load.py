"""Loading nodes' files into the store. They are read one at a time, so memory holds only one file's rows.

The store is the set of temporary SQLite tables that a report is built from. An allowance is the delay that a
slowdown budget allowed.
"""

import re
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from dvfsd.report.bounds import ALLOWANCES
from dvfsd.report.figures import FIELD_OF_SUM, NODE_FIELD_OF_SUM, Row
from dvfsd.report.fleet import checks
from dvfsd.report.fleet.files import read_node
from dvfsd.report.fleet.jobs import name_runs, use_fleet_wide_id
from dvfsd.report.fleet.records import Node, NodeReport
from dvfsd.report.groupings import GROUPINGS, By
from dvfsd.report.store import ReportStore

_FIELD_OF_RUN = {"cluster": "cluster", "start": "start_time"}
# In a file, a null sum is zero, but a null allowance is unlimited. SQLite reads 9e999 as infinity.
_IF_NULL = {**dict.fromkeys(ALLOWANCES, "9e999"), **dict.fromkeys(_FIELD_OF_RUN, "NULL")}


def load_files(paths: Sequence[Path], store: ReportStore) -> list[Node]:
    """Load each file, check that they can be added up, join each job's parts, and add a row for each node."""
    nodes = [_load_file(path, number, store) for number, path in enumerate(paths)]
    checks.require_addable(nodes)
    store.join_jobs(name_runs(store.jobs_with_a_shared_key()))
    for number, (name, node) in enumerate(zip(checks.distinct_names(nodes), nodes, strict=True)):
        outcome = node.report.outcome
        total = replace(node.report.total, key=name, label="")
        # Older histories did not record which energy was tuned, so some is only presumed to be.
        presumed_j = outcome.presumed_tuned_joules if outcome else 0.0
        node_sums = {column: getattr(total, field) or 0.0 for column, field in NODE_FIELD_OF_SUM.items()}
        _insert(store, By.NODE, [total], node=number, presumed_tuned_j=presumed_j, **node_sums)
    return nodes


def _load_file(path: Path, number: int, store: ReportStore) -> Node:
    node = read_node(path)
    name, report = node.name, node.report
    if report.by not in (By.JOB, By.NODE):
        if GROUPINGS[report.by].local_labels:
            for row in report.rows:
                row.label = f"{name} {row.label}"
        if report.by is By.SERVER:
            _keep_unnamed_apart(report.rows, name)
        _insert(store, report.by, report.rows, node=number)
    jobs = _jobs_of(report)
    for row in jobs:
        if row.label == row.key:  # An empty label stands for the key, which the next line may change.
            row.label = ""
        use_fleet_wide_id(row, name, report.cluster)
    _insert(store, By.JOB, jobs, node=number)
    return replace(node, report=replace(report, rows=[]))


def _keep_unnamed_apart(servers: Sequence[Row], node: str) -> None:
    """Put the node's name before each server's default name, so that those are not added up.

    Servers of one name are added up across nodes, but `server-2` means only the second in its node's list.
    """
    for row in servers:
        if re.fullmatch(r"server-\d+", row.key):
            row.key = row.label = f"{node}:{row.key}"


def _jobs_of(report: NodeReport) -> list[Row]:
    """The jobs' rows in a report: its one job, or all of its jobs, or else only its most delayed ones."""
    if report.job_id is not None:
        return [replace(report.total, key=report.job_id, label=report.pod or "")]
    return report.rows if report.lists_jobs else report.jobs.most_slowed


def _insert(store: ReportStore, by: By, rows: Sequence[Row], **same_in_all: float) -> None:
    """Load rows into the store. A column that is empty in all of them is left out, which is much quicker."""
    columns, fields = {"key": "?", "label": "?"}, ["key", "label"]
    own_sums = {name: name for name in GROUPINGS[by].own_sums}
    for column, field in (_FIELD_OF_RUN | FIELD_OF_SUM | own_sums).items():
        if column in ALLOWANCES or any(map(attrgetter(field), rows)):
            columns[column] = f"coalesce(?, {_IF_NULL.get(column, 0)})"
            fields.append(field)
    columns |= {column: repr(value) for column, value in same_in_all.items()}
    store.insert(by, columns, map(attrgetter(*fields), rows))
