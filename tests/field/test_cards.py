"""Field cases that concern one card. Each driver has one daemon for them all, with a card for each."""

import itertools
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from dvfsd.config.records import WorkClass
from dvfsd.policy.idle import IDLE_S
from testbed.daemon import running_daemon
from testbed.field import (
    CAPS_MHZ,
    CONTROL,
    cap_of,
    info,
    let_run,
    log_lines,
    metric,
    rate,
    status,
    wait_for_age,
    wait_for_cap,
)
from testbed.standin import Code, Standin
from testbed.standin.state import DRIVERS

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
    "locked_h200": ("h200", "memory"),
    "locked_a100": ("a100", "memory"),
    "boosting": ("a100", "memory"),
    "held": ("rtx2080ti", "compute"),
    "served": ("h100",),
    "only_served": ("h100",),
    "drawing": ("rtx2080ti",),
    "drawing_tuned": ("rtx2080ti",),
    "steered": ("b200", "memory"),
    "revoked": ("h100", "memory"),
}


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """Processes that a shell started, and so jobs but for their names. They end when their input does."""
    folder = tmp_path_factory.mktemp("programs")
    names = ("first", "second", "third", "fourth", "Xorg", "nvidia-cuda-mps-server")
    for name in names:
        (folder / name).symlink_to(shutil.which("sh"))
    with ExitStack() as stack:
        pids = {}
        for name in names:
            script = f"exec 3<&0; ./{name} -c 'echo $$; read line' <&3 & wait"
            shell = subprocess.Popen(["sh", "-c", script], stdin=PIPE, stdout=PIPE, cwd=folder)
            pids[name] = int(stack.enter_context(shell).stdout.readline())
        yield pids


def add_cards(node, tenants):
    first, second, client, game, xorg, mps = tenants.values()
    cards = SimpleNamespace(**{name: node.add(*card) for name, card in CARDS.items()})
    cards.refusing.fail(Code.NOT_SUPPORTED, "SetGpuLockedClocks")
    cards.stuttering.fail(Code.NOT_READY, "Energy", times=2)  # At discovery, and at the first poll.
    cards.unlisted.fail(Code.UNKNOWN, "RunningProcesses")
    cards.haunted.run("memory", pids=[0, 2**32 - 1, 2**22 + 7])
    cards.shared.run("compute", pids=[first, second])
    cards.locked_h200.lock_mhz, cards.locked_a100.lock_mhz = (1500, 1500), (210, 1305)
    cards.held.limit_from_controller(120)
    cards.served.run("memory", pids=[mps], graphics_mib={xorg: 4}, mps_clients=[client])
    cards.only_served.run("idle", pids=[mps], graphics_mib={xorg: 4})
    for gpu in (cards.drawing, cards.drawing_tuned):
        gpu.run("memory", pids=[], graphics_mib={xorg: 300, game: 900})
    cards.steered.steer(profile_bits=[1], smoothing=True)
    cards.steered.add_event_reasons(0x600)
    cards.miscounting = node.add("h100", "memory", counter_pct=57)
    cards.client_pid = client
    return cards


@pytest.fixture(scope="module")
def sites(standin_library, tmp_path_factory, tenants):
    """By driver, a daemon and its cards."""
    with ExitStack() as stack:
        sites = {}
        for driver in DRIVERS:
            folder = tmp_path_factory.mktemp(f"site-{driver}")
            node = Standin.create(folder / "node", standin_library)
            node.drivers = itertools.repeat(driver)
            cards = add_cards(node, tenants)
            config = (
                CONTROL + f"gpus: [{{match: {{index: {cards.drawing_tuned.index}}}, tune_graphics: true}}]"
            )
            sites[driver] = (stack.enter_context(running_daemon(folder, config, env=node.env)), cards)
        yield sites


def on_every_driver(case):
    """A case spends its time waiting for a daemon, so it waits for all three at once."""

    def test(sites):
        with ThreadPoolExecutor(len(sites)) as pool:
            runs = {driver: pool.submit(case, *site) for driver, site in sites.items()}
        for driver, run in runs.items():
            print("On driver", driver)
            run.result()

    return test


@on_every_driver
def test_control_caps_each_class_with_and_without_gpm(daemon, cards):
    for kind, name in itertools.product(("", "coarse_"), ("compute", "memory", "pcie", "nvlink")):
        gpu, work_class = getattr(cards, kind + name), name if name in CAPS_MHZ else "communication"
        wait_for_cap(daemon, work_class, gpu)
        assert metric(daemon, gpu, "workload_class", **{"class": work_class}) == 1


@on_every_driver
def test_a_clock_that_someone_else_sets_is_noticed_exported_and_left(daemon, cards):
    gpu = cards.contested
    wait_for_cap(daemon, "memory", gpu)
    let_run(daemon, 1)
    gpu.lock_mhz = (1605, 1605)
    daemon.wait_until(lambda: metric(daemon, gpu, "sm_clock_hertz") == 1605e6)
    assert metric(daemon, gpu, "clock_cap_hertz") == CAPS_MHZ["memory"] * 1e6
    daemon.wait_until(lambda: metric(daemon, gpu, "other_owner") and log_lines(daemon, gpu, "something else"))
    assert status(daemon, gpu).reason.startswith("Not capped: something else")
    assert (gpu.lock_mhz, len(gpu.writes())) == ((1605, 1605), 1)


@on_every_driver
def test_a_lever_that_one_card_refuses_is_shown_and_not_swapped(daemon, cards):
    daemon.wait_until(lambda: "refused" in status(daemon, cards.refusing).reason)
    wait_for_cap(daemon, "memory", cards.memory)
    assert [write.call for write in cards.refusing.writes()] == ["SetGpuLockedClocks"]
    levers = [info(daemon, gpu)["lever"] for gpu in (cards.refusing, cards.memory, cards.unmetered)]
    assert levers == ["none", "locked_clocks", "power_limit"]
    assert log_lines(daemon, cards.refusing, "refused")


@on_every_driver
def test_an_empty_gpu_has_no_lock(daemon, cards):
    wait_for_cap(daemon, "memory", cards.emptied)
    cards.emptied.run("empty")
    daemon.wait_until(lambda: cards.emptied.lock_mhz is None)
    let_run(daemon, 1)
    assert [write.call for write in cards.emptied.writes()] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]


@on_every_driver
def test_settings_are_held_not_rewritten_and_counted(daemon, cards):
    gpu = cards.flickering
    wait_for_cap(daemon, "memory", gpu, cards.memory)
    for work in ["compute", "memory"] * 8:
        gpu.run(work)
        time.sleep(0.3)
    assert len(gpu.writes()) <= 4  # The first cap, and then at most a release, a cap and a release.
    assert len(cards.memory.writes()) == 1
    daemon.wait_until(lambda: metric(daemon, gpu, "clock_changes_total") == len(gpu.writes()))


@on_every_driver
def test_a_stuck_job_is_not_taken_for_heavy_compute(daemon, cards):
    wait_for_age(daemon, 6)
    for gpu in (cards.stuck, cards.coarse_stuck):
        assert status(daemon, gpu).work_class is WorkClass.UNKNOWN
        assert metric(daemon, gpu, "class_seconds_total", **{"class": "compute"}) == 0


@on_every_driver
def test_without_an_energy_counter_power_is_integrated_and_labelled(daemon, cards):
    gpu = cards.unmetered
    assert rate(daemon, gpu, "energy_joules_total") == pytest.approx(gpu.power_w, rel=0.1)
    assert [info(daemon, gpu)["energy_source"] for gpu in (cards.unmetered, cards.memory)] == [
        "power",
        "counter",
    ]


@on_every_driver
def test_an_energy_counter_that_stutters_or_restarts_leaves_no_gap_and_no_jump(daemon, cards):
    gpu = cards.stuttering
    daemon.wait_until(lambda: info(daemon, gpu)["energy_source"] == "counter")
    served_j = metric(daemon, gpu, "energy_joules_total")
    gpu.restart_energy()
    daemon.wait_until(lambda: info(daemon, gpu)["energy_source"] == "power")  # It has seen the restart.
    let_run(daemon, 3)
    assert metric(daemon, gpu, "energy_joules_total") - served_j == pytest.approx(gpu.energy_j, rel=0.2)


@on_every_driver
def test_a_mig_card_is_one_series_and_is_not_controlled(daemon, cards):
    wait_for_age(daemon, 6)
    [power] = daemon.metrics("dvfsd_gpu_power_watts", uuid=cards.sliced.uuid)
    assert power.value == pytest.approx(665, abs=1)
    assert metric(daemon, cards.sliced, "up") == 1
    assert "MIG" in status(daemon, cards.sliced).reason
    assert cards.sliced.writes() == []


@on_every_driver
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


@on_every_driver
def test_a_failing_or_impossible_process_list_does_not_stop_tuning(daemon, cards):
    wait_for_cap(daemon, "memory", cards.unlisted, cards.haunted)
    for gpu in (cards.unlisted, cards.haunted):
        shown = status(daemon, gpu)
        assert (shown.up, shown.work_class, shown.job_ids) == (True, WorkClass.MEMORY, ())
        assert shown.energy_joules > 0


@on_every_driver
def test_jobs_that_share_a_gpu_sum_to_no_more_than_its_energy(daemon, cards):
    wait_for_age(daemon, 6)
    job_ids = status(daemon, cards.shared).job_ids
    jobs_j = [daemon.metric("dvfsd_job_energy_joules_total", job_id=job_id) for job_id in job_ids]
    gpu_j = metric(daemon, cards.shared, "energy_joules_total")  # Read last, so it can only be later.
    assert len(jobs_j) == 2
    assert 0.7 * gpu_j < sum(jobs_j) <= gpu_j + 1e-6  # Sums in another order round otherwise.


@on_every_driver
def test_an_idle_context_is_capped_and_a_decoding_card_is_not(daemon, cards):
    wait_for_cap(daemon, "idle", cards.idle)
    assert cap_of(cards.video) is None
    cards.idle.run("spin")
    daemon.wait_until(lambda: cards.idle.lock_mhz is None)


@on_every_driver
def test_a_sites_lock_is_left_alone_and_a_card_above_its_default_clock_is_tuned(daemon, cards):
    wait_for_cap(daemon, "memory", cards.boosting)
    for gpu in (cards.locked_h200, cards.locked_a100):
        daemon.wait_until(lambda gpu=gpu: gpu.writes() or metric(daemon, gpu, "other_owner"))
        assert gpu.writes() == []


@on_every_driver
def test_a_limit_that_a_controller_enforces_is_served_and_leaves_no_stale_figure(daemon, cards):
    gpu = cards.held
    wait_for_cap(daemon, "compute", gpu)
    assert metric(daemon, gpu, "power_limit_watts") == 120
    gpu.limit_from_controller(None)
    daemon.wait_until(lambda: metric(daemon, gpu, "power_limit_watts") == 250 and len(gpu.writes()) >= 3)
    let_run(daemon, 1)
    assert rate(daemon, gpu, "delay_seconds_total", 2) > 0.1  # 1410 MHz of 2100.
    assert gpu.power_limit_w == 250


@on_every_driver
def test_a_process_that_only_serves_others_is_no_job(daemon, cards):
    wait_for_cap(daemon, "memory", cards.served)
    wait_for_age(daemon, IDLE_S + 4)
    [job_id] = status(daemon, cards.served).job_ids
    assert job_id.startswith(f"pid-{cards.client_pid}-")
    assert (status(daemon, cards.only_served).job_ids, cards.only_served.writes()) == ((), [])
    assert metric(daemon, cards.only_served, "energy_saved_joules") == 0


@on_every_driver
def test_graphics_runs_at_full_speed_unless_the_operator_asks_otherwise(daemon, cards):
    wait_for_cap(daemon, "memory", cards.drawing_tuned)
    assert cards.drawing.writes() == []
    assert "tune_graphics" in status(daemon, cards.drawing).reason


@on_every_driver
def test_an_energy_counter_that_disagrees_with_power_is_logged_once_and_not_used(daemon, cards):
    gpu = cards.miscounting
    daemon.wait_until(lambda: log_lines(daemon, gpu, "disagree"))
    assert rate(daemon, gpu, "energy_joules_total") == pytest.approx(gpu.power_w, rel=0.1)
    [line] = log_lines(daemon, gpu, "disagree")
    assert "power reading is used" in line
    assert info(daemon, gpu)["energy_source"] == "power"


@on_every_driver
def test_blackwells_own_steering_is_shown_and_no_driver_costs_a_reading(daemon, cards):
    wait_for_age(daemon, 3)
    shown = [info(daemon, gpu) for gpu in (cards.steered, cards.memory)]
    assert [(each["power_profile"], each["power_smoothing"]) for each in shown] == [
        ("max_q", "true"),
        ("", ""),
    ]
    throttles = daemon.metrics("dvfsd_gpu_throttled", uuid=cards.steered.uuid)
    assert [series.labels["reason"] for series in throttles if series.value] == ["board"]
    assert metric(daemon, cards.memory, "temperature_celsius") > 30


@on_every_driver
def test_access_that_is_revoked_while_running_is_named(daemon, cards):
    wait_for_cap(daemon, "memory", cards.revoked)
    cards.revoked.fail(Code.UNKNOWN)
    [line] = daemon.wait_until(lambda: log_lines(daemon, cards.revoked, "down: "))[:1]
    assert "device nodes are hidden" in line
    assert "DeviceAllow" in status(daemon, cards.revoked).reason
