import pytest
from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import FULL_SPEED, Link, Setting
from dvfsd.sampler.sampler import POLL_S, SLOW_POLL_S, Sampler
from dvfsd.sim.clock import SimulatedClock
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import build_node
from tests.support.scripted import COARSE, FINE, GEMM, IDLE, SPIN, STREAM, TRANSFER, Script, work

WORKS = {
    WorkClass.IDLE: IDLE,
    WorkClass.COMPUTE: GEMM,
    WorkClass.MEMORY: STREAM,
    WorkClass.COMMUNICATION: TRANSFER,
    WorkClass.UNKNOWN: SPIN,
}
HALF_SPEED = Setting(cap_mhz=1000)


@pytest.fixture(params=[FINE, COARSE], ids=["gpm", "coarse"])
def script(request):
    return Script(request.param)


def classes(observations):
    return {each.work_class for each in observations}


@pytest.mark.parametrize("poll_s", [POLL_S, SLOW_POLL_S])
def test_every_change_of_class_is_named_within_three_seconds_at_any_point_in_a_window(script, poll_s):
    script.poll_s = poll_s
    for offset_s in (0.2, 0.4, 0.6, 0.8, 1.0):
        for before in WORKS.values():
            for work_class, after in WORKS.items():
                script.run(before, 4 + offset_s)
                assert script.run(after, 2.6)[-1].work_class is work_class, (before, work_class)


def test_idle_ends_at_the_first_sign_of_work(script):
    script.run(IDLE)
    assert WorkClass.IDLE not in classes(script.run(work(watts=121, busy=1, sms=1), 0.2))


@pytest.mark.parametrize(
    "sample",
    [
        replace(IDLE, media_active=True),
        replace(IDLE, media_active=None),
        replace(IDLE, util_gpu_pct=None),
        replace(IDLE, util_gpu_pct=4e9),
        work(watts=600, busy=0, sms=0),
        work(watts=150, busy=0, sms=0, nvlink=0.05),
    ],
    ids=["video", "video unread", "utilization unread", "nonsense", "busy power", "written to by a peer"],
)
def test_only_a_gpu_known_to_be_quiet_is_idle(script, sample):
    assert WorkClass.IDLE not in classes(script.run(sample))


def test_video_that_comes_with_a_new_process_ends_idle_at_once(script):
    script.run(replace(IDLE, pids=()), 1)
    assert script.run(replace(IDLE, media_active=True), 1.2)[-1].work_class is not WorkClass.IDLE


@pytest.mark.parametrize("sms", [1, 18, 100])
def test_a_stuck_kernel_near_idle_power_is_unknown(script, sms):
    script.run(GEMM)
    assert script.run(work(watts=140, sms=sms))[-1].work_class is WorkClass.UNKNOWN


def test_near_idle_power_is_learned_from_the_card():
    script = Script(COARSE)
    script.run(work(watts=290, busy=0, sms=0))  # As on a small card, which idles at 40% of its limit.
    assert script.run(work(watts=310))[-1].work_class is WorkClass.UNKNOWN
    assert script.run(work(watts=500))[-1].work_class is WorkClass.COMPUTE


@pytest.mark.parametrize("idle_s", [0, 4])
def test_power_that_rises_before_utilization_does_is_not_learned_as_idle(idle_s):
    script = Script(COARSE)
    script.run(IDLE, idle_s)
    script.run(work(watts=330, busy=0, sms=0), 0.4)
    assert script.run(work(watts=330))[-1].work_class is WorkClass.COMPUTE


def test_transfers_under_heavy_arithmetic_are_compute(script):
    assert script.run(work(watts=690, dram=26, pipe=90, pcie=0.9))[-1].work_class is WorkClass.COMPUTE


@pytest.mark.parametrize(
    ("link", "expected"), [("pcie", WorkClass.COMMUNICATION), ("nvlink", WorkClass.UNKNOWN)]
)
def test_the_same_traffic_is_judged_against_each_links_capacity(script, link, expected):
    share = 40e9 / FINE.link_capacity_bytes_s[Link(link)]
    assert script.run(work(watts=140, sms=18, **{link: share}))[-1].work_class is expected


def test_a_collective_is_communication_though_it_draws_power(script):
    collective = work(watts=280, sms=24, dram=25, pipe=2, nvlink=0.7)
    assert script.run(collective)[-1].work_class is WorkClass.COMMUNICATION


def test_one_stray_pcie_reading_changes_nothing():
    script = Script(COARSE)
    script.run(SPIN)
    assert classes(script.run(TRANSFER, 1) + script.run(SPIN)) == {WorkClass.UNKNOWN}


def test_evidence_at_a_threshold_does_not_flap(script):
    script.run(STREAM)
    wavering = script.run(lambda t_s: work(watts=500, dram=46 if t_s % 6 < 3 else 54, pipe=10), 30)
    assert classes(wavering) == {WorkClass.MEMORY}


def test_memory_work_stays_memory_under_a_cap_but_new_work_is_seen(script):
    script.run(STREAM)
    starved = work(watts=200, dram=40, pipe=60, mhz=700)
    deep = Setting(cap_mhz=700)
    assert classes(script.run(starved, 10, deep)) == {WorkClass.MEMORY}
    assert script.run(work(watts=260, dram=13, pipe=95, mhz=700), 3, deep)[-1].work_class is WorkClass.COMPUTE


def test_light_arithmetic_stays_compute_and_a_stuck_kernel_unknown_under_a_cap(script):
    script.run(work(watts=242, pipe=25))
    assert classes(script.run(work(watts=100, pipe=25, mhz=1000), 6, HALF_SPEED)) == {WorkClass.COMPUTE}
    script.run(work(watts=150, sms=100))
    assert classes(script.run(work(watts=125, sms=100, mhz=1000), 6, HALF_SPEED)) == {WorkClass.UNKNOWN}


def test_heavy_work_that_hangs_under_a_cap_stops_being_compute(script):
    script.run(GEMM)
    script.run(work(watts=300, dram=18, pipe=93, mhz=1000), 4, HALF_SPEED)
    assert script.run(work(watts=85, sms=18, mhz=1000), 3, HALF_SPEED)[-1].work_class is WorkClass.UNKNOWN


@pytest.mark.parametrize("node_name", ["dgx2", "h100"])
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("tensor", WorkClass.COMPUTE),
        ("fp64", WorkClass.COMPUTE),
        ("stream", WorkClass.MEMORY),
        ("decode", WorkClass.MEMORY),
        ("collective", WorkClass.COMMUNICATION),
        ("host_transfer", WorkClass.COMMUNICATION),
    ],
)
def test_simulated_work_keeps_its_class_down_to_a_third_of_the_clock_and_back(node_name, kernel, expected):
    clock = SimulatedClock()
    node = build_node(node_name, clock.now_s, empty=True)
    node.start([Step(KERNELS[kernel])])
    gpu, controls = node.open(0), node.controls(0)
    sampler, clocks_mhz = Sampler(gpu, node.identify), gpu.card.clocks_mhz
    seen = []
    for share in (1, 0.8, 0.5, 0.33, 1):
        cap_mhz = min(mhz for mhz in clocks_mhz if mhz >= share * clocks_mhz[-1])
        controls.lock_clocks(clocks_mhz[0], cap_mhz)
        for _ in range(20):
            clock.sleep(POLL_S)
            seen.append(sampler.poll(clock.now_s(), Setting(cap_mhz) if share < 1 else FULL_SPEED))
    assert classes(seen[15:]) == {expected}
