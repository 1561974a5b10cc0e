"""The file of jobs' records."""

import json
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.ledger.job_record import append_record, prune_records


@pytest.fixture
def file(tmp_path):
    return tmp_path / "jobs.jsonl"


def record(end_time, version=1):
    return {"format": version, "end_time": end_time}


def end_times(file):
    return [json.loads(line)["end_time"] for line in file.read_text().splitlines()]


def test_a_disk_that_fills_during_a_line_leaves_none_of_it(file):
    append_record(record(1), file.parent)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 10, limits[1]))
    try:
        with pytest.raises(DvfsdError, match="cannot add the job's record"):
            append_record(record(2), file.parent)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    append_record(record(3), file.parent)
    assert end_times(file) == [1, 3]


def test_a_record_is_never_glued_to_a_line_that_a_crash_tore(file):
    file.write_bytes(b'{"format":1,"end_ti')
    append_record(record(2), file.parent)
    assert json.loads(file.read_text().splitlines()[-1]) == record(2)


def test_pruning_takes_old_records_with_their_torn_neighbours_and_nothing_else(file):
    old, new, newer_format = (json.dumps(each).encode() for each in (record(1), record(9), record(1, 2)))
    kept = [new, b'{"form', newer_format]
    file.write_bytes(b"\n".join([old, b'{"\xff', b"[" * 100_000, *kept, old, b""]))
    assert prune_records(file.parent, 5) == 4
    assert file.read_bytes().splitlines() == kept
    inode = file.stat().st_ino
    assert (prune_records(file.parent, 5), file.stat().st_ino) == (0, inode)


def test_no_record_is_lost_to_pruning_that_runs_beside_the_epilogs(file):
    def end_job(number):
        append_record(record(100 + number), file.parent)
        append_record(record(1), file.parent)
        prune_records(file.parent, 5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(end_job, range(60)))
    assert sorted(end_times(file)) == list(range(100, 160))
