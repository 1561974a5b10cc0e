"""Field cases that concern one card. One daemon runs them all at once, each on a card of its own."""

import subprocess
import time
from types import SimpleNamespace

import pytest

from dvfsd.records import WorkClass
from testbed.daemon import running_daemon
from testbed.field import (
    CAPS_MHZ,
    CONTROL,
    cap_of,
    energy_ratio,
    info,
    let_run,
    log_lines,
    metric,
    status,
    wait_for_age,
    wait_for_cap,
)
from testbed.standin import Code, Standin

CARDS = {
    "compute": ("h100", "compute"),
    "memory": ("h100", "memory"),
    "pcie": ("h100", "pcie"),
    "nvlink": ("h100", "nvlink"),
    "idle": ("h100", "idle"),
    "coarse_compute": ("v100", "compute"),
    "coarse_memory": ("v100", "memory"),
    "coarse_pcie": ("v100", "pcie"),
    "coarse_nvlink": ("v100", "nvlink"),
    "contested": ("h100", "memory"),
    "refusing": ("h100", "memory"),
    "emptied": ("h100", "memory"),
    "flickering": ("h100", "memory"),
    "stuck": ("h100", "spin"),
    "coarse_stuck": ("v100", "spin"),
    "unmetered": ("gtx1080ti", "compute"),
    "stuttering": ("h100", "spin"),
    "sliced": ("mig", "compute"),
    "raving": ("h100", "memory"),
    "blind": ("h100", "memory"),
    "unlisted": ("h100", "memory"),
    "haunted": ("h100", "memory"),
    "shared": ("h100", "compute"),
    "video": ("h100", "video"),
}


@pytest.fixture(scope="module")
def tenants():
    """Two processes that a shell started, and so two jobs. They end when their input does."""
    script = "exec 3<&0; cat <&3 & echo $!; cat <&3 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        yield [int(shell.stdout.readline()) for _ in range(2)]


@pytest.fixture(scope="module")
def site(standin_library, tmp_path_factory, tenants):
    folder = tmp_path_factory.mktemp("site")
    node = Standin.create(folder / "node", standin_library)
    cards = SimpleNamespace(**{name: node.add(*card) for name, card in CARDS.items()})
    cards.refusing.fail(Code.NOT_SUPPORTED, "SetGpuLockedClocks")
    cards.stuttering.fail(Code.NOT_READY, "Energy", times=2)  # At discovery, and at the first poll.
    cards.unlisted.fail(Code.UNKNOWN, "RunningProcesses")
    cards.haunted.run("memory", pids=[0, 2**32 - 1, 2**22 + 7])
    cards.shared.run("compute", pids=tenants)
    with running_daemon(folder, CONTROL, env=node.env) as daemon:
        yield daemon, cards


@pytest.fixture
def daemon(site):
    return site[0]


@pytest.fixture
def cards(site):
    return site[1]


@pytest.mark.parametrize("name", ["compute", "memory", "pcie", "nvlink"])
def test_control_caps_each_class_with_and_without_gpm(daemon, cards, name):
    work_class = name if name in CAPS_MHZ else "communication"
    for gpu in (getattr(cards, name), getattr(cards, f"coarse_{name}")):
        wait_for_cap(daemon, work_class, gpu)
        assert metric(daemon, gpu, "workload_class", **{"class": work_class}) == 1


def test_a_clock_that_someone_else_sets_is_noticed_exported_and_left(daemon, cards):
    gpu = cards.contested
    wait_for_cap(daemon, "memory", gpu)
    let_run(daemon, 1)
    gpu.lock_mhz = (1605, 1605)
    daemon.wait_until(lambda: metric(daemon, gpu, "sm_clock_hertz") == 1605e6)
    assert metric(daemon, gpu, "clock_cap_hertz") == CAPS_MHZ["memory"] * 1e6
    daemon.wait_until(lambda: metric(daemon, gpu, "other_owner") and log_lines(daemon, gpu, "something else"))
    assert "something else" in status(daemon, gpu).reason
    assert (gpu.lock_mhz, len(gpu.writes())) == ((1605, 1605), 1)


def test_a_lever_that_one_card_refuses_is_shown_and_not_swapped(daemon, cards):
    daemon.wait_until(lambda: "refused" in status(daemon, cards.refusing).reason)
    wait_for_cap(daemon, "memory", cards.memory)
    assert [write.call for write in cards.refusing.writes()] == ["SetGpuLockedClocks"]
    levers = [info(daemon, gpu)["lever"] for gpu in (cards.refusing, cards.memory, cards.unmetered)]
    assert levers == ["none", "locked_clocks", "power_limit"]
    assert log_lines(daemon, cards.refusing, "refused")


def test_an_empty_gpu_has_no_lock(daemon, cards):
    wait_for_cap(daemon, "memory", cards.emptied)
    cards.emptied.run("empty")
    daemon.wait_until(lambda: cards.emptied.lock_mhz is None)
    let_run(daemon, 1)
    assert [write.call for write in cards.emptied.writes()] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]


def test_settings_are_held_not_rewritten_and_counted(daemon, cards):
    gpu = cards.flickering
    wait_for_cap(daemon, "memory", gpu, cards.memory)
    for work in ["compute", "memory"] * 8:
        gpu.run(work)
        time.sleep(0.3)
    assert len(gpu.writes()) <= 4  # The first cap, and then at most a release, a cap and a release.
    assert len(cards.memory.writes()) == 1
    daemon.wait_until(lambda: metric(daemon, gpu, "clock_changes_total") == len(gpu.writes()))


def test_a_stuck_job_is_not_taken_for_heavy_compute(daemon, cards):
    wait_for_age(daemon, 6)
    for gpu in (cards.stuck, cards.coarse_stuck):
        assert status(daemon, gpu).work_class is WorkClass.UNKNOWN
        assert metric(daemon, gpu, "class_seconds_total", **{"class": "compute"}) == 0


def test_without_an_energy_counter_power_is_integrated_and_labelled(daemon, cards):
    assert energy_ratio(daemon, cards.unmetered, lambda: let_run(daemon, 3)) == pytest.approx(1, abs=0.2)
    assert [info(daemon, gpu)["energy_source"] for gpu in (cards.unmetered, cards.memory)] == [
        "power",
        "counter",
    ]


def test_an_energy_counter_that_stutters_or_restarts_leaves_no_gap_and_no_jump(daemon, cards):
    gpu = cards.stuttering
    daemon.wait_until(lambda: info(daemon, gpu)["energy_source"] == "counter")
    served_j = metric(daemon, gpu, "energy_joules_total")
    gpu.restart_energy()
    daemon.wait_until(lambda: info(daemon, gpu)["energy_source"] == "power")  # It has seen the restart.
    let_run(daemon, 3)
    assert metric(daemon, gpu, "energy_joules_total") - served_j == pytest.approx(gpu.energy_j, rel=0.2)


def test_a_mig_card_is_one_series_and_is_not_controlled(daemon, cards):
    wait_for_age(daemon, 6)
    [power] = daemon.metrics("dvfsd_gpu_power_watts", uuid=cards.sliced.uuid)
    assert power.value == pytest.approx(665, abs=1)
    assert metric(daemon, cards.sliced, "up") == 1
    assert "MIG" in status(daemon, cards.sliced).reason
    assert cards.sliced.writes() == []


def test_impossible_or_contradicting_counters_release_the_cap_and_are_logged_once(daemon, cards):
    wait_for_cap(daemon, "memory", cards.raving, cards.blind)
    cards.raving.report_nonsense()
    cards.blind.stick_gpm_at_zero()
    daemon.wait_until(lambda: cards.raving.lock_mhz is None and cards.blind.lock_mhz is None)
    let_run(daemon, 4)
    assert metric(daemon, cards.raving, "power_watts") is None
    for gpu in (cards.raving, cards.blind):
        warnings = [line.partition("warning: ")[2] for line in log_lines(daemon, gpu, "warning: ")]
        assert 0 < len(warnings) == len(set(warnings))
        assert gpu.lock_mhz is None


def test_a_failing_or_impossible_process_list_does_not_stop_tuning(daemon, cards):
    wait_for_cap(daemon, "memory", cards.unlisted, cards.haunted)
    for gpu in (cards.unlisted, cards.haunted):
        shown = status(daemon, gpu)
        assert (shown.up, shown.work_class, shown.job_ids) == (True, WorkClass.MEMORY, ())
        assert shown.energy_joules > 0


def test_jobs_that_share_a_gpu_sum_to_no_more_than_its_energy(daemon, cards):
    wait_for_age(daemon, 6)
    job_ids = status(daemon, cards.shared).job_ids
    jobs_j = [daemon.metric("dvfsd_job_energy_joules_total", job_id=job_id) for job_id in job_ids]
    gpu_j = metric(daemon, cards.shared, "energy_joules_total")  # Read last, so it can only be later.
    assert len(jobs_j) == 2
    assert 0.7 * gpu_j < sum(jobs_j) <= gpu_j


def test_an_idle_context_is_capped_and_a_decoding_card_is_not(daemon, cards):
    wait_for_cap(daemon, "idle", cards.idle)
    assert cap_of(cards.video) is None
    cards.idle.run("spin")
    daemon.wait_until(lambda: cards.idle.lock_mhz is None)
