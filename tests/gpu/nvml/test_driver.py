"""NvmlDriver, through the real pynvml, on the stand-in library."""

import ast
import re
import time
from pathlib import Path

import pytest

import dvfsd
from dvfsd.base.errors import Fault, GpuError
from dvfsd.gpu.nvml import errors as nvml_errors
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.nvml.rates import MIN_WINDOW_S
from dvfsd.gpu.records import Counter, Lever, Link, PowerFeatures
from testbed.standin import Code, Write
from testbed.standin.state import DRIVERS, MODELS

EVERYTHING = frozenset(Counter)
LOCK, APPLICATION, LIMIT = Lever.LOCKED_CLOCKS, Lever.APPLICATION_CLOCKS, Lever.POWER_LIMIT


@pytest.fixture
def driver(standin):
    driver = NvmlDriver()
    driver.connect()
    yield driver
    driver.close()


def read_window(gpu, counters=EVERYTHING):
    gpu.read(counters)
    time.sleep(MIN_WINDOW_S)
    return gpu.read(counters)


def test_one_package_imports_pynvml_and_one_file_calls_its_setters():
    def imports_pynvml(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return any(isinstance(n, ast.Import | ast.ImportFrom) and "pynvml" in ast.unparse(n) for n in nodes)

    importers = [path for path in Path(dvfsd.__file__).parent.rglob("*.py") if imports_pynvml(path)]
    assert {path.parent.name for path in importers} == {"nvml"}
    assert [p.name for p in importers if re.search(r"nvml\w*(Set|Reset|Clear)", p.read_text())] == [
        "controls.py"
    ]


def test_an_h100_is_described(standin, driver):
    fake = standin.add("h100", minor=5, power_limit_w=500)
    card = driver.open(0).card
    assert (card.uuid, card.name, card.architecture) == (fake.uuid, "NVIDIA H100 80GB HBM3", "hopper")
    assert (card.minor_number, card.pci_bus_id, card.board) == (5, "00000000:10:00.0", "0x100")
    assert card.clocks_mhz == tuple(range(345, 1981, 15))
    assert (card.min_power_limit_w, card.default_power_limit_w, card.max_sm_mhz) == (200, 700, 1980)
    assert card.link_capacity_bytes_s == pytest.approx({Link.PCIE: 63e9, Link.NVLINK: 450e9}, rel=0.01)
    assert card.counters == EVERYTHING


@pytest.mark.parametrize(
    ("kind", "model", "levers", "reason"),
    [
        ("h100", {}, (LOCK, APPLICATION, LIMIT), ""),
        ("h100", {"architecture": 0xFFFFFFFF}, (LOCK, APPLICATION, LIMIT), ""),
        ("h100", {"step_mhz": 0}, (LIMIT,), "lists no supported clocks"),
        ("h100", {"driver": 595}, (LOCK, LIMIT), ""),
        (
            "gb10",
            {},
            (),
            "lists no supported clocks for it, from which dvfsd would choose a cap, and it has no power",
        ),
        ("rtx2080ti", {}, (LOCK, LIMIT), ""),
        ("p100", {}, (APPLICATION, LIMIT), ""),
        ("gtx1080ti", {}, (LIMIT,), "neither a clock lock"),
        ("gtx1080ti", {"min_limit_mw": 250_000}, (), "neither"),
        ("mig", {}, (), "MIG"),
        ("vgpu", {}, (), "vGPU"),
    ],
)
def test_levers_are_expected_from_reads(standin, driver, kind, model, levers, reason):
    standin.add(kind, **model)
    card = driver.open(0).card
    assert card.levers == levers
    assert reason in card.no_lever_reason
    assert bool(card.no_lever_reason) != (LOCK in levers or APPLICATION in levers)


def test_a_name_that_is_not_text_does_not_cost_the_card(standin, driver):
    standin.add("h100", name=b"\xf8\x95")
    assert driver.open(0).card.name == "unknown"


@pytest.mark.parametrize("branch", DRIVERS)
def test_every_driver_gives_every_counter_and_the_clock_of_a_busy_card(standin, driver, branch):
    standin.add("a100", "compute", driver=branch)
    gpu = driver.open(0)
    sample = gpu.read(EVERYTHING)
    assert gpu.card.counters == EVERYTHING - {Counter.GPM}
    assert (gpu.card.boost_sm_mhz, sample.sm_mhz, sample.temp_c) == (1410, 1410, 68)
    assert gpu.card.default_sm_mhz == (None if branch == 595 else 1095)


def test_the_limit_is_the_enforced_one_on_any_card_that_has_it(standin, driver):
    for _ in range(2):
        standin.add("rtx2080ti").limit_from_controller(120)
    standin.gpus[1].fail(Code.NOT_SUPPORTED, "EnforcedPowerLimit")
    samples = [driver.open(index).read({Counter.POWER_LIMIT}) for index in (0, 1)]
    assert [(each.power_limit_w, each.requested_limit_w) for each in samples] == [(120, 250), (250, 250)]
    assert driver.controls(0).power_limit_w() == 250


def test_gpm_ids_that_the_driver_does_not_know_cost_only_their_own_values(standin, driver):
    standin.add("gh200", "memory", driver=535)
    gpm = read_window(driver.open(0), {Counter.GPM}).gpm
    assert gpm.dram_pct == pytest.approx(74, rel=0.2)
    assert gpm.links.keys() == {Link.PCIE}


@pytest.mark.parametrize("branch", [570, 575, 580, 595])
def test_blackwells_profiles_and_smoothing_are_followed(standin, driver, monkeypatch, branch):
    monkeypatch.setattr("dvfsd.gpu.nvml.power_features.PERIOD_S", 0)
    fake = standin.add("b200", driver=branch)
    gpu = driver.open(0)
    assert gpu.read({Counter.POWER_LIMIT}).power_features == PowerFeatures((), False)
    fake.steer(profile_bits=[1, 7, 40], smoothing=True)
    expected = PowerFeatures(("max_q", "llm_training", "profile_40"), True)
    assert gpu.read({Counter.POWER_LIMIT}).power_features == expected


def test_a_card_is_not_asked_what_cannot_matter(standin, driver):
    sliced, hopper = standin.add("mig"), standin.add("h100")
    hopper.fail(Code.GPU_IS_LOST, "PowerProfile")
    assert [driver.open(index).read(EVERYTHING).power_features for index in (0, 1)] == [PowerFeatures()] * 2
    assert sliced.clock_listings == 0


@pytest.mark.parametrize(
    ("kind", "lacking"),
    [
        ("v100", {Counter.GPM}),
        ("gtx1080ti", {Counter.GPM, Counter.NVLINK, Counter.ENERGY}),
        ("mig", {Counter.GPM, Counter.PROCESS_USE, Counter.NVLINK, Counter.UTILIZATION}),
        ("gh200", {Counter.NVLINK, Counter.ENERGY}),  # Its energy counter includes the CPU.
    ],
)
def test_counters_are_found_per_card(standin, driver, kind, lacking):
    standin.add(kind)
    assert EVERYTHING - driver.open(0).card.counters == lacking


@pytest.mark.parametrize("kind", MODELS)
def test_opening_and_reading_never_write(standin, driver, kind):
    standin.add(kind, "compute")
    assert read_window(driver.open(0)).sm_mhz
    assert standin.writes() == []


def test_readings_are_in_their_units(standin, driver):
    fake = standin.add("h100", "memory")
    fake.run("memory", pids=[7, 3])
    sample = read_window(driver.open(0))
    assert (sample.util_gpu_pct, sample.util_mem_pct, sample.sm_mhz, sample.mem_mhz) == (100, 95, 1980, 2619)
    assert (sample.power_w, sample.power_instant_w) == pytest.approx((490, 490), abs=0.01)
    assert (sample.power_limit_w, sample.event_reasons, sample.pids) == (700, 0, (3, 7))
    assert sample.energy_j == pytest.approx(fake.energy_j, rel=0.01)
    assert (sample.gpm.dram_pct, sample.gpm.tensor_pct) == pytest.approx((74, 3), rel=0.2)
    assert sample.media_active is False


def test_a_decoding_card_says_so(standin, driver):
    standin.add("v100", "video")
    assert driver.open(0).read({Counter.MEDIA}).media_active is True


@pytest.mark.parametrize(
    ("kind", "work", "link"),
    [("h100", "pcie", Link.PCIE), ("h100", "nvlink", Link.NVLINK), ("gh200", "c2c", Link.C2C)],
)
def test_gpm_gives_each_link_in_the_unit_of_its_capacity(standin, driver, kind, work, link):
    standin.add(kind, work)
    gpu = driver.open(0)
    links = read_window(gpu, {Counter.GPM}).gpm.links
    assert links.keys() == gpu.card.link_capacity_bytes_s.keys()
    assert links[link].rx_bytes_s / gpu.card.link_capacity_bytes_s[link] == pytest.approx(0.8, rel=0.2)


def test_without_gpm_link_rates_cover_every_link(standin, driver):
    standin.add("v100", "nvlink")
    standin.add("v100", "pcie")
    assert read_window(driver.open(0), {Counter.NVLINK}).nvlink.tx_bytes_s == pytest.approx(120e9, rel=0.5)
    assert driver.open(1).read({Counter.PCIE}).pcie.rx_bytes_s == pytest.approx(13.6e9, rel=0.01)


@pytest.mark.parametrize(("down", "capacity"), [(2, 100e9), (6, 150e9)])
def test_nvlink_capacity_counts_active_links_or_all_while_none_is_trained(standin, driver, down, capacity):
    standin.add("v100").take_nvlinks_down(down)
    assert driver.open(0).card.link_capacity_bytes_s[Link.NVLINK] == capacity


def test_a_field_that_fails_inside_a_successful_call_is_absent(standin, driver):
    standin.add("p100", "compute")
    sample = driver.open(0).read({Counter.POWER})
    assert sample.power_w > 0
    assert sample.power_instant_w is None


def test_a_window_that_is_too_short_gives_no_rates(standin, driver, monkeypatch):
    standin.add("h100", "nvlink")
    gpu = driver.open(0)
    monkeypatch.setattr("dvfsd.gpu.nvml.rates.MIN_WINDOW_S", 3600)
    samples = [gpu.read({Counter.GPM, Counter.NVLINK}) for _ in range(2)]
    assert [(sample.gpm, sample.nvlink) for sample in samples] == [(None, None)] * 2


def test_nan_from_gpm_is_absent(standin, driver):
    standin.add("h100", "compute").report_nonsense()
    assert read_window(driver.open(0), {Counter.GPM}).gpm.tensor_pct is None


def test_reads_are_cheap(standin, driver):
    fake = standin.add("h100", "compute")
    gpu = driver.open(0)
    before = fake.calls
    gpu.read({Counter.UTILIZATION, Counter.CLOCKS, Counter.POWER, Counter.EVENT_REASONS})
    assert fake.calls - before == 6
    read_window(gpu, {Counter.GPM})
    assert standin.gpm_allocations == 2


@pytest.mark.parametrize("code", [Code.NOT_READY, Code.TIMEOUT, Code.UNKNOWN])
def test_a_counter_that_fails_at_discovery_is_not_lost(standin, driver, code):
    fake = standin.add("h100", "compute")
    for call in ("Energy", "Gpm", "ComputeRunningProcesses"):
        fake.fail(code, call)
    gpu = driver.open(0)
    sample = read_window(gpu)
    assert (sample.energy_j, sample.gpm, sample.pids, sample.util_gpu_pct) == (None, None, None, 100)
    fake.recover()
    sample = read_window(gpu)
    assert None not in (sample.energy_j, sample.gpm, sample.pids)


def test_a_card_that_is_not_ready_to_describe_itself_is_not_opened_without_its_lever(standin, driver):
    standin.add("h100").fail(Code.NOT_READY, "SupportedGraphicsClocks", times=1)
    with pytest.raises(GpuError, match="not ready"):
        driver.open(0)
    assert driver.open(0).card.levers[0] is LOCK


def test_an_old_driver_is_read_through_its_older_names(standin, driver):
    fake = standin.add("k80", "compute")
    for call in ("Processes_v3", "EventReasons", "Gpm"):
        fake.fail(Code.FUNCTION_NOT_FOUND, call)
    sample = driver.open(0).read(EVERYTHING)
    assert len(sample.pids) == 1
    assert sample.event_reasons == 0


@pytest.mark.parametrize("code", [Code.UNKNOWN, Code.GPU_IS_LOST])
def test_a_dead_card_is_lost_and_its_neighbour_is_not(standin, driver, code):
    dead, _ = standin.add("h100"), standin.add("h100")
    gpu = driver.open(0)
    dead.fail(code)
    for attempt in (lambda: gpu.read({Counter.POWER}), lambda: driver.open(0)):
        with pytest.raises(GpuError, match="GPU 0") as caught:
            attempt()
        assert caught.value.fault is Fault.LOST
    assert driver.open(1).read({Counter.POWER}).power_w


@pytest.mark.parametrize("code", [Code.UNKNOWN, Code.GPU_IS_LOST, Code.OPERATING_SYSTEM])
def test_device_nodes_that_are_closed_to_an_open_driver_are_named(
    standin, driver, tmp_path, monkeypatch, code
):
    fake = standin.add("h100")
    gpu = driver.open(0)
    monkeypatch.setattr(nvml_errors, "KERNEL_MODULE", tmp_path)
    monkeypatch.setattr(nvml_errors, "CONTROL_NODE", tmp_path / "nvidiactl")
    fake.fail(code)
    for attempt in (lambda: gpu.read({Counter.POWER}), lambda: driver.open(0)):
        with pytest.raises(GpuError, match=r"device nodes.*DeviceAllow") as caught:
            attempt()
        assert "Xid" not in str(caught.value)


def test_each_lever_moves_the_card(standin, driver):
    fake = standin.add("v100", "compute")
    controls = driver.controls(0)
    controls.lock_clocks(135, 900)
    assert fake.sm_mhz == 900
    controls.unlock_clocks()
    controls.set_application_clocks(877, 1200)
    assert (fake.sm_mhz, controls.application_clocks_mhz()) == (1200, (877, 1200))
    controls.set_power_limit(150.5)
    assert controls.power_limit_w() == 150.5
    assert fake.sm_mhz < 1200
    assert standin.writes()[-1] == Write(0, "SetPowerManagementLimit", (150_500,), Code.SUCCESS)


def test_default_application_clocks_are_reset_so_that_auto_boost_returns(standin, driver):
    standin.add("p100").application_mhz = (715, 544)
    driver.controls(0).set_application_clocks(715, 1328)
    assert [write.call for write in standin.writes()] == ["ResetApplicationsClocks"]
    assert driver.controls(0).application_clocks_mhz() == (715, 1328)


@pytest.mark.parametrize(
    ("code", "fault", "words"),
    [
        (Code.NO_PERMISSION, Fault.NO_PERMISSION, "no permission"),
        (Code.NOT_SUPPORTED, Fault.NOT_SUPPORTED, "does not support"),
        (Code.FUNCTION_NOT_FOUND, Fault.NOT_SUPPORTED, "too old"),
        (19, Fault.OTHER, "NVML error 19"),
    ],
)
def test_a_refused_setter_says_why(standin, driver, code, fault, words):
    standin.add("h100").fail(code, "Set")
    with pytest.raises(GpuError, match=f"cannot lock the clocks of GPU 0: .*{words}") as caught:
        driver.controls(0).lock_clocks(345, 900)
    assert caught.value.fault is fault


@pytest.mark.parametrize(("uid", "advice"), [(1000, "Run dvfsd as root"), (0, "is root.*CAP_SYS_ADMIN")])
def test_only_an_ordinary_user_is_told_to_run_as_root(standin, driver, monkeypatch, uid, advice):
    standin.add("h100").fail(Code.NO_PERMISSION, "Set")
    monkeypatch.setattr("os.geteuid", lambda: uid)
    with pytest.raises(GpuError, match=advice) as caught:
        driver.controls(0).lock_clocks(345, 900)
    assert ("as root" in str(caught.value)) == bool(uid)


def test_closing_lets_go_of_the_driver_and_voids_what_was_opened(standin, driver):
    standin.add("h100")
    controls = driver.controls(0)
    assert (driver.connect(), standin.open_sessions) == (1, 1)
    driver.close()
    assert standin.open_sessions == 0
    driver.connect()
    with pytest.raises(GpuError, match="closed"):
        controls.lock_clocks(345, 900)
    assert standin.writes() == []


@pytest.mark.parametrize(
    ("code", "module_loaded", "fault", "words"),
    [
        (Code.DRIVER_NOT_LOADED, False, Fault.NO_DRIVER, "modprobe nvidia"),
        (Code.LIB_RM_VERSION_MISMATCH, True, Fault.DRIVER_MISMATCH, "Reload the module"),
        (Code.NO_PERMISSION, True, Fault.NO_PERMISSION, "no permission"),
        (Code.DRIVER_NOT_LOADED, True, Fault.NO_PERMISSION, "hidden from this process.*PrivateDevices"),
        (Code.DRIVER_NOT_LOADED, True, Fault.NO_PERMISSION, "not made yet.*nvidia-persistenced"),
        (Code.UNKNOWN, True, Fault.NO_PERMISSION, "hidden from this process.*DeviceAllow"),
    ],
)
def test_a_driver_that_will_not_open_says_why(
    standin, tmp_path, monkeypatch, code, module_loaded, fault, words
):
    monkeypatch.setattr(nvml_errors, "KERNEL_MODULE", tmp_path if module_loaded else tmp_path / "absent")
    monkeypatch.setattr(nvml_errors, "CONTROL_NODE", tmp_path / "nvidiactl")
    standin.fail_init(code)
    with pytest.raises(GpuError, match=words) as caught:
        NvmlDriver().connect()
    assert caught.value.fault is fault
