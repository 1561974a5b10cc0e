import math
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from dvfsd.engine.snapshot import GpuSnapshot, Health, Snapshot
from dvfsd.exporter import catalogue
from dvfsd.exporter.metrics import MAX_JOBS_SERVED, render
from dvfsd.jobs.records import Job, JobKind
from dvfsd.ledger.records import JobSnapshot, Totals
from testbed.prometheus import promtool
from tests.support.ledger import full_snapshot, terms, window

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "metrics.md"
HOSTILE = 'a"} 1\ndvfsd_forged{b="\\ é'


def families(snapshot):
    return list(text_string_to_metric_families(render(snapshot).decode()))


def samples(snapshot, name, /, **labels):
    every = [sample for family in families(snapshot) for sample in family.samples]
    return [each for each in every if each.name == name and labels.items() <= each.labels.items()]


def with_gpu(**changes):
    snapshot = full_snapshot()
    return replace(snapshot, gpus=(replace(snapshot.gpus[0], **changes),))


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("up", {}, 1),
        ("power_watts", {}, 180.5),
        ("energy_joules_total", {}, 20_000),
        ("baseline_energy_joules_total", {}, 25_000),
        ("energy_saved_joules", {}, 5000),
        ("busy_seconds_total", {}, 80),
        ("delay_seconds_total", {}, 2),
        ("workload_class", {"class": "memory"}, 1),
        ("workload_class", {"class": "idle"}, 0),
        ("sm_clock_hertz", {}, 990e6),
        ("clock_cap_hertz", {}, 1005e6),
        ("throttled", {"reason": "thermal"}, 1),
        ("throttled", {"reason": "power"}, 0),
        ("link_bytes_per_second", {"link": "pcie", "direction": "rx"}, 2e9),
        ("predicted_saving_joules_total", {"bound": "high"}, 750),
        ("predicted_likely_saving_joules_total", {}, 400),
        ("tuned_energy_joules_total", {}, 12_000),
        ("tuned_busy_seconds_total", {}, 50),
        ("host_delay_joules_total", {}, 300),
        ("no_signal_ratio", {}, 0.25),
        ("delay_doubt_seconds_total", {"slowdown_of": "busy_time", "side": "above"}, 3),
        ("delay_doubt_seconds_total", {"slowdown_of": "run_time", "side": "below"}, 0.5),
        ("saving_doubt_joules_total", {"side": "below"}, 700),
    ],
)
def test_values_are_in_base_units_under_gpu_and_uuid(name, labels, value):
    (sample,) = samples(full_snapshot(), f"dvfsd_gpu_{name}", **labels)
    assert (sample.labels, sample.value) == ({"gpu": "0", "uuid": "GPU-0", **labels}, value)


def test_what_is_missing_is_absent_and_not_zero():
    bare = Snapshot(0.0, (GpuSnapshot(terms(), up=True, observation=window(energy_j=None)),))
    names = " ".join(family.name for family in families(bare))
    assert "dvfsd_gpu_workload_class" in names
    assert not re.search(r"(gpu|job)_\w*joules|watts|hertz|celsius|throttled|link|no_signal", names)


def test_a_gpu_that_is_down_keeps_its_counters_and_loses_its_readings():
    down = with_gpu(up=False)
    assert samples(down, "dvfsd_gpu_up")[0].value == 0
    assert samples(down, "dvfsd_gpu_energy_joules_total")[0].value == 20_000
    assert samples(down, "dvfsd_gpu_power_watts") == samples(down, "dvfsd_gpu_workload_class") == []


def test_troubles_show_even_with_no_gpu():
    health = Health(driver_problem="x", history_problem="x", pending_restores=2, unopened_gpus={3: "lost"})
    snapshot = Snapshot(0.0, health=health)
    names = ["dvfsd_driver_up", "dvfsd_history_up", "dvfsd_pending_restores"]
    assert [samples(snapshot, name)[0].value for name in names] == [0, 0, 2]
    assert samples(snapshot, "dvfsd_gpu_up", gpu="3")[0].value == 0


@pytest.mark.parametrize("name", ["dvfsd_gpu_info", "dvfsd_node_info"])
def test_simulation_is_marked(name):
    assert samples(with_gpu(terms=terms(simulated=True)), name, simulated="true")
    assert samples(full_snapshot(), name, simulated="false")


def test_only_the_jobs_that_used_most_get_series():
    jobs = [JobSnapshot(Job(str(n), JobKind.POD), (), Totals(energy_j=n), 0.05) for n in range(1, 501)]
    served = samples(Snapshot(0.0, jobs=tuple(jobs)), "dvfsd_job_energy_joules_total")
    assert sorted(sample.value for sample in served) == list(range(501 - MAX_JOBS_SERVED, 501))


def test_names_stay_text_and_promtool_is_content():
    snapshot = with_gpu(terms=terms(name=HOSTILE, slowdown_budget=math.inf))
    snapshot = replace(snapshot, jobs=(replace(snapshot.jobs[0], job=Job(HOSTILE, JobKind.PROCESS)),))
    assert samples(snapshot, "dvfsd_gpu_info", name=HOSTILE)
    assert samples(snapshot, "dvfsd_job_info", job_id=HOSTILE)
    result = promtool("check", "metrics", stdin=render(snapshot).decode())
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_manual_lists_every_metric_with_its_labels_and_meaning():
    served = families(full_snapshot())
    assert len(served) == sum(
        len(each) for name, each in vars(catalogue).items() if name.endswith("_METRICS")
    )
    expected = set()
    for family in served:
        sample = family.samples[0]
        labels = [f"`{label}`" for label in sample.labels if label not in ("gpu", "uuid", "job_id", "server")]
        expected.add(f"| `{sample.name}` | {', '.join(labels)} | {family.documentation} |")
    assert {line for line in MANUAL.read_text().splitlines() if line.startswith("| `dvfsd_")} == expected
