"""Reports on a history in which Slurm has used a job's number again."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.jobs.records import Run
from tests.support.ledger import KWH, hour, terms, wall, write_history
from tests.support.traces import invoke

MARCH, JUNE = "2026-03-01 10:00", "2026-06-01 10:00"
FORMAT_2 = Path(__file__).parents[1] / "data/history-format-2/state/history.sqlite"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text(f"state_dir: {tmp_path}\ntimezone: UTC\n")
    return tmp_path / "history.sqlite"


def report(path, asked):
    return invoke("report", "--config", path.with_name("config.yaml"), *asked.split())


def kwh(path, asked):
    return {
        row["key"]: row["energy_joules"] / KWH for row in json.loads(report(path, f"{asked} --json"))["rows"]
    }


def job(when, account, used_kwh=1, *, started=None, job_id="7"):
    runs = {job_id: Run("alpha", wall(started or when))}
    on = terms(job_labels={job_id: {"account": account}}, job_runs=runs)
    return hour(when, on=on, jobs=[job_id], energy_j=used_kwh * KWH)


def test_a_closed_month_stays_as_it_was_when_a_number_is_used_again(path):
    write_history(path, job(MARCH, "physics"))
    closed = [report(path, f"2026-03 {asked} --json") for asked in ("--by account", "--by job", "--job 7")]
    write_history(path, job(JUNE, "biology", 2))
    assert [
        report(path, f"2026-03 {asked} --json") for asked in ("--by account", "--by job", "--job 7")
    ] == closed
    assert kwh(path, "--by account") == {"physics": 1, "biology": 2}
    assert kwh(path, "2026-06 --by job") == {"7": 2}


def test_each_run_has_a_name_that_job_takes(path):
    write_history(path, job(MARCH, "physics"), job(JUNE, "physics", 2), job(JUNE, "physics", 4, job_id="70"))
    first, second = f"7@{wall(MARCH):.0f}", f"7@{wall(JUNE):.0f}"
    assert kwh(path, "--by job") == {first: 1, second: 2, "70": 4}
    assert [kwh(path, f"--job {name}")["GPU-0"] for name in (first, second, "7")] == [1, 2, 2]
    assert f"one of 2 runs with that id. For another, give --job {first}." in report(path, "--job 7")
    with pytest.raises(DvfsdError, match=f"Did you mean '{second}'"):
        report(path, "--job 7@5")
    last = list(csv.DictReader(io.StringIO(report(path, "--by job --csv"))))[-1]
    assert (last["job"], last["cluster"], float(last["start_time"])) == (first, "alpha", wall(MARCH))


def test_a_job_with_no_prolog_is_not_billed_to_an_earlier_one_with_its_number(path):
    lingering = hour("2026-03-01 11:00", jobs=["7"])
    resumed = [hour(when, jobs=["7"], energy_j=2 * KWH) for when in (JUNE, "2026-06-04 10:00")]
    write_history(path, job(MARCH, "physics"), lingering, *resumed, hour("2026-09-01 10:00", jobs=["7"]))
    assert kwh(path, "--by account") == {"physics": 2, "": 5}
    assert list(kwh(path, "--by job").values()) == [4, 2, 1]


def test_a_run_goes_on_across_the_upgrade_and_an_older_one_is_left_alone(path):
    shutil.copy(FORMAT_2, path)
    before = kwh(path, "--by job")
    write_history(path, job(JUNE, "", started="2026-03-01 10:20", job_id="10"), job(JUNE, "new", job_id="11"))
    assert kwh(path, "2026-03 --by job") == pytest.approx(before)
    assert kwh(path, "--by job")["10"] == pytest.approx(before["10"] + 1)
    assert kwh(path, "--by account")["new"] == 1
