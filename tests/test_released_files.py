"""What users stored with an earlier dvfsd opens whole. Each folder of such files has a README."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml

from dvfsd.config.load import as_document, load_config
from dvfsd.config.matching import for_card
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import WorkClass
from dvfsd.config.schema import Config
from dvfsd.gpu.records import Card
from dvfsd.jobs.store import load_announcements
from dvfsd.ledger.job_record import append_record, job_record
from tests.support.ledger import write_history
from tests.support.traces import invoke, read_rows, replayed

RELEASED = Path(__file__).parent / "data" / "released"
FORMAT_2 = RELEASED.with_name("history-format-2")
FLEET = RELEASED.with_name("fleet-reports")
NODE_REPORTS = sorted(FLEET.glob("*-*.json"))


@pytest.fixture(params=[RELEASED, FORMAT_2], ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture
def state_dir(stored, tmp_path):
    return shutil.copytree(stored / "state", tmp_path / "state")


def assert_holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then)


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize("question", ["by-job", "by-gpu", "by-class", "job-*"])
def test_the_history_gives_the_same_report(stored, state_dir, question, migrated):
    (file,) = stored.glob(f"report-{question}.json")
    config = state_dir / "config.yaml"
    config.write_text(f"state_dir: {state_dir}\nhost_watts_per_gpu: 150\ntimezone: UTC\n")
    if migrated:
        write_history(state_dir / "history.sqlite")
    before = (state_dir / "history.sqlite").read_bytes()
    _, flag, value = file.stem.split("-")
    report = json.loads(invoke("report", "--json", f"--{flag}", value, "--config", config))
    then = json.loads(file.read_text())
    del then["control"]  # Advice, which a later release may give differently.
    assert_holds(report, then)
    assert (report["total"]["slowdown_of"], report["total"]["compared_energy_joules"]) == ("busy_time", None)
    assert (state_dir / "history.sqlite").read_bytes() == before


def test_a_stored_report_merges_to_its_own_figures_in_busy_time(stored):
    file = stored / "report-by-job.json"
    merged, then = (
        json.loads(invoke("merge-reports", "--by", "job", "--json", file)),
        json.loads(file.read_text()),
    )
    assert_holds(merged["total"], then["total"])
    # A merged report puts the node's name before the id of a job that is only a process.
    assert_holds(merged["rows"], [row | {"key": ANY, "label": ANY} for row in then["rows"]])
    assert {row["slowdown_of"] for row in merged["rows"]} == {"busy_time"}


@pytest.mark.parametrize("file", NODE_REPORTS, ids=lambda file: file.stem)
def test_a_nodes_stored_report_merges_whole(file):
    merged = json.loads(invoke("merge-reports", "--by", "job", "--json", file))
    then = json.loads(file.read_text())
    for part in then.keys() - {"node", "fleet"}:
        assert_holds(merged[part], then[part])


def test_two_releases_reports_merge_to_what_the_later_one_made_of_them():
    merged = json.loads(invoke("merge-reports", "--json", *NODE_REPORTS))
    then = json.loads((FLEET / "merged.json").read_text())
    # A job now has the slowdown of its slowest node, so job 7 is over its budget.
    then["jobs"]["over_budget"] += 1
    job, *others = then["jobs"]["most_slowed"]
    job |= {"estimated_slowdown_ratio": 0.2, "slowdown_budget_ratio": 0.05}
    assert (job["key"], len(others), len(NODE_REPORTS)) == ("7", 2, 4)
    assert_holds(merged, without_missing_likely_figures(then))


def without_missing_likely_figures(then):
    """Where an earlier release predicted only a range, its middle is now the likely figure."""
    if isinstance(then, dict):
        kept = {name: value for name, value in then.items() if value is not None or "likely" not in name}
        return {name: without_missing_likely_figures(value) for name, value in kept.items()}
    return list(map(without_missing_likely_figures, then)) if isinstance(then, list) else then


def test_the_journal_restores_every_lever(stored, standin, runtime_dir):
    locked, clocked, limited = standin.add("h100"), standin.add("p100"), standin.add(power_limit_w=512.5)
    found = standin.settings()
    locked.lock_mhz = limited.lock_mhz = (345, 1005)
    clocked.application_mhz, limited.power_limit_w = (715, 1006), 300
    shutil.copytree(stored / "run", runtime_dir, dirs_exist_ok=True)
    invoke("restore")
    assert standin.settings() == found
    assert not list((runtime_dir / "journal").iterdir())


def test_a_running_job_keeps_its_choice(stored, runtime_dir):
    shutil.copytree(stored / "run", runtime_dir, dirs_exist_ok=True)
    (job,) = load_announcements()
    assert (job.job_id, job.comment, job.partition, job.account) == ("43", "dvfsd:off", "batch", "physics")
    assert (job.gpus.minor_numbers, job.node_count) == ((3,), 2)


def test_the_jobs_records_are_kept_and_a_new_one_has_all_of_their_fields(state_dir):
    old = (state_dir / "jobs.jsonl").read_text().splitlines()
    record = job_record("44", None, node="gpu01", node_count=1, end_wall_s=0, simulated=False, partial=False)
    append_record(record, state_dir)
    *kept, new = (state_dir / "jobs.jsonl").read_text().splitlines()
    assert kept == old
    assert json.loads(old[0]).keys() <= json.loads(new).keys()


def test_the_profile_gives_its_card_the_same_clocks_and_curves(stored, tmp_path):
    (tmp_path / "profiles").mkdir()
    then = yaml.safe_load(Path(shutil.copy(stored / "profile.yaml", tmp_path / "profiles")).read_text())
    config = Config(state_dir=tmp_path, profile_dir=tmp_path / "none")
    card = Card(then["match"][0]["uuid"], 0, "Tesla V100-SXM3-32GB", "volta", max_sm_mhz=1530)
    profile = load_profiles(config).for_card(card, for_card(config, card))
    assert profile.fixed_clocks_mhz == then["fixed_clocks_mhz"]
    assert profile.min_clocks_mhz == then["min_clocks_mhz"]
    for name, points in then["curves"].items():
        curve = profile.curves[WorkClass(name)]
        assert {at.sm_mhz: {"power": at.relative_power, "time": at.relative_time} for at in curve} == points


def test_the_trace_replays_row_for_row(stored):
    rows = replayed(stored / "trace.csv")
    assert [row["t_s"] for row in rows] == [float(row["t_s"]) for row in read_rows(stored / "trace.csv")]
    assert rows[-1]["class"] == "memory"


def test_every_key_of_the_configuration_keeps_its_value():
    file = RELEASED / "config.yaml"
    assert_holds(as_document(load_config(file)), yaml.safe_load(file.read_text()))
