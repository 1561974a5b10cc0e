import itertools
import json
import sys

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.calibrate.kernels.catalogue import KERNELS
from dvfsd.calibrate.simulated import SimulatedRunner, simulated_rig
from dvfsd.cli.bench import bench as bench_command
from testbed.daemon import running_daemon
from tests.support.experiments import dvfsd
from tests.support.traces import invoke


def bench(*arguments):
    return json.loads(invoke("bench", "--json", "--simulate", *arguments))


@pytest.fixture
def node(monkeypatch):
    """The simulated DGX-2 that the next bench runs on."""
    rig = simulated_rig("dgx2")
    monkeypatch.setattr("dvfsd.cli.bench.build_rig", lambda name: rig)
    return rig.driver


@pytest.mark.parametrize("name", ["dgx2", "h100"])
def test_every_kernel_gets_the_class_that_it_was_built_for(name):
    report = bench(name, "--gpu", "0,1")
    assert report["simulated"]
    assert [each["kernel"] for each in report["results"][::2]] == [kernel.name for kernel in KERNELS]
    assert not [each for each in report["results"] if each["built_for"] not in (None, each["class"])]


def test_figures_agree_with_ground_truth_and_no_setting_changes(node):
    report = bench("--kernel", "Stream", "--duration", 10)
    true_w = [node.truth(index).energy_j / node.truth(index).busy_s for index in range(16)]
    assert [each["power_watts"] for each in report["results"]] == pytest.approx(true_w, rel=0.01)
    assert report["power_spread_ratio"]["stream"] == pytest.approx(max(true_w) / min(true_w) - 1, abs=0.01)
    for each, card in zip(report["results"], node.cards, strict=True):
        assert 0.8 < each["work_per_second"] / card.spec.dram_bytes_s < 1
        assert each["work_per_joule"] == pytest.approx(each["work_per_second"] / each["power_watts"])
        assert (card.lock_mhz, card.limit_w, card.pids) == (None, card.spec.limit_w, ())


def test_a_sustained_run_shows_heat_and_what_it_costs(node):
    node.cards[1].spec = replace(node.cards[1].spec, full_load_rise_c=65)  # A clogged heat sink.
    report = bench("--sustained", "--duration", 120, "--gpu", "0,1")
    cool, worst = report["sustained"]
    assert cool["rate_lost_ratio"] == pytest.approx(0, abs=0.002)
    first, *_, last = (each for each in report["results"] if each["gpu"] == worst["gpu"])
    assert (first["start_seconds"], last["start_seconds"]) == (0, 108)
    assert last["temperature_celsius"] > first["temperature_celsius"]
    assert last["thermal_ratio"] > first["thermal_ratio"]
    assert worst["rate_lost_ratio"] == pytest.approx(1 - last["work_per_second"] / first["work_per_second"])
    assert worst["rate_lost_ratio"] > 0.02


def test_the_table_says_that_it_is_simulated_and_skips_what_a_lone_gpu_cannot_run():
    text = invoke("bench", "--simulate", "h100", "--gpu", 0, "--kernel", "peer", "--kernel", "tensor")
    assert text.startswith("SIMULATED")
    assert "TFLOP/s" in text
    assert "peer" not in text


def test_a_failing_kernel_costs_only_itself(node, monkeypatch, capsys):
    start = SimulatedRunner.start

    def start_or_fail(runner, kernel):
        start(runner, kernel)
        if kernel.name == "fp32" and runner._card.index == 1:
            raise DvfsdError("wrong result")

    monkeypatch.setattr(SimulatedRunner, "start", start_or_fail)
    with pytest.raises(DvfsdError, match="wrong result"):
        bench_command(gpus=["0", "1"], kernel_names=["fp32", "fp64"], simulate=True, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert [(each["kernel"], each["gpu"]) for each in report["results"]] == [
        ("fp32", 0),
        ("fp64", 0),
        ("fp64", 1),
    ]
    assert report["failures"] == [{"kernel": "fp32", "gpu": 1, "problem": "wrong result"}]
    assert not any(card.pids for card in node.cards)


def test_without_cupy_it_gives_the_command_and_writes_nothing(standin, monkeypatch):
    standin.add("h100", work="empty")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DvfsdError, match=r"need CuPy.*pip install cupy-cuda12x"):
        invoke("bench")
    assert (standin.writes(), standin.open_sessions) == ([], 0)


def test_it_warns_that_a_daemon_may_cap_what_it_measures(standin, tmp_path, monkeypatch):
    standin.add("h100", work="empty")
    monkeypatch.setitem(sys.modules, "dvfsd.calibrate.kernels.runner", None)
    assert "dvfsd hold" not in dvfsd("bench").err
    with running_daemon(tmp_path, "mode: control\n", args=()) as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_up", gpu="0"))
        monkeypatch.setenv("DVFSD_RUNTIME_DIR", str(daemon.runtime_dir))
        assert "GPU 0 may be capped by the daemon" in dvfsd("bench").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--kernel", "fp8"), "no kernel 'fp8'"),
        (("--duration", "0"), "--duration"),
        (("--gpu", "x"), "no GPU 'x'"),
    ],
)
def test_bad_usage_is_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        bench(*arguments)


def test_a_pause_of_the_command_costs_only_its_readings(monkeypatch):
    rig, naps = simulated_rig("h100"), itertools.count()
    pausing = replace(rig, sleep=lambda seconds: rig.sleep(5.0 if next(naps) == 12 else seconds))
    monkeypatch.setattr("dvfsd.cli.bench.build_rig", lambda name: pausing)
    (result,) = bench("h100", "--gpu", "0", "--kernel", "tensor", "--duration", "10")["results"]
    assert result["power_watts"] > 500
