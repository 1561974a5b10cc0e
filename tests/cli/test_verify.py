import re
from statistics import fmean

import pytest

from dvfsd.calibrate.checks.verify import Run, compare
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.world import World
from testbed.daemon import running_daemon
from tests.support.experiments import dvfsd, standin_job


@pytest.fixture
def true_runs(monkeypatch):
    """Each simulated job's seconds and joules, from the simulator's ground truth."""
    runs, began = [], {}
    start, stop = World.start, World.stop

    def totals(world, cards):
        return world.now_s, sum(card.truth(world.now_s).energy_j for card in cards)

    def noting_start(world, steps, cards, *rest):
        run = start(world, steps, cards, *rest)
        began[run] = totals(world, cards)
        return run

    def noting_stop(world, run):
        if run in began:
            runs.append(
                [end - first for first, end in zip(began.pop(run), totals(world, run.cards), strict=True)]
            )
        stop(world, run)

    monkeypatch.setattr(World, "start", noting_start)
    monkeypatch.setattr(World, "stop", noting_stop)
    return runs


@pytest.mark.parametrize(("work", "gpus"), [("stream", "0"), ("training", "4,5")])
def test_it_agrees_with_ground_truth(true_runs, work, gpus):
    report = dvfsd("verify", "--simulate", "--json", "--runs", 2, "--gpu", gpus, "--", work, 150).json
    assert [run["tuned"] for run in report["runs"]] == [False, True, False, True]
    for run, (seconds, joules) in zip(report["runs"], true_runs[1:], strict=True):
        assert (run["seconds"], run["energy_joules"]) == pytest.approx((seconds, joules), rel=0.002)
    held, tuned = ([fmean(column) for column in zip(*true_runs[n::2], strict=True)] for n in (1, 2))
    saving, slowdown = 1 - tuned[1] / held[1], tuned[0] / held[0] - 1
    assert saving > 0.03
    assert report["saving_ratio"]["measured"] == pytest.approx(saving, abs=0.002)
    assert report["slowdown_ratio"]["measured"] == pytest.approx(slowdown, abs=0.001)
    assert report["saving_ratio"]["claimed"] == pytest.approx(saving, abs=0.025)


def test_the_spread_and_the_claim_are_worked_out_apart():
    measured = [(False, 99, 990), (True, 104, 800), (False, 101, 1010), (True, 106, 800)]
    result = compare([Run(tuned, s, j, 800.0 * tuned, 21.0 * tuned, ()) for tuned, s, j in measured])
    assert result.held.seconds.deviation == pytest.approx(2**0.5)
    assert (result.saving_ratio.measured, result.saving_ratio.claimed) == pytest.approx((0.2, 0.5))
    assert result.saving_ratio.standard_error == pytest.approx(0.008)
    assert (result.slowdown_ratio.measured, result.slowdown_ratio.claimed) == pytest.approx((0.05, 0.25))


def test_a_claim_that_the_counters_leave_open_is_a_range_that_holds_the_stopwatch():
    arguments = ("--simulate", "--runs", 2, "--gpu", 0, "--", "stream", 60)
    slowdown = dvfsd("verify", "--json", *arguments).json["slowdown_ratio"]
    assert slowdown["claimed_low"] <= slowdown["measured"] <= slowdown["claimed_high"]
    assert re.search(
        r"claimed +\+[\d.]+% to \+[\d.]+% +-[\d.]+% to -[\d.]+%", dvfsd("verify", *arguments).out
    )


def test_the_report_says_what_it_rests_on():
    out = dvfsd("verify", "--simulate", "h100", "--runs", 2, "--", "fp32", 5).out
    for part in (
        "verify -- fp32 5",
        "H100",
        "budget 5%",
        "held, 2 runs",
        "claimed",
        "SIMULATED",
        "over 120 s",
        "No run had a fixed cap",
    ):
        assert part in out


@pytest.fixture
def verify_fixed(tmp_path):
    (tmp_path / "config").write_text("mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1200}\n")
    options = ["--simulate", "h100", "--runs", 2, "--config", tmp_path / "config"]
    return lambda *more: dvfsd("verify", *options, *more)


@pytest.mark.parametrize("gpus", ["0", "0,1"])
def test_each_run_under_a_fixed_cap_is_compared(verify_fixed, gpus):
    report = verify_fixed("--gpu", gpus, "--json", "--", "decode", 20).json
    assert [each["cap_mhz"] for each in report["comparisons"]] == [1200, 1200]
    for each in report["comparisons"]:
        assert each["measured_ratio"] == pytest.approx(report["slowdown_ratio"]["measured"], abs=0.005)
        assert each["measured_ratio"] > 0.05
    assert report["accuracy"]["compared"] == 2 and report["accuracy"]["worst_error_ratio"] < 0.01


def test_a_slowdown_that_the_counters_miss_fails_the_comparison(verify_fixed, monkeypatch):
    class Misleading:
        """Work that follows the clock, with the counters of work that hardly feels it."""

        def at(self, spec, sm_mhz):
            return KERNELS["stream"].at(spec, sm_mhz)._replace(speed=sm_mhz / spec.boost_mhz)

    monkeypatch.setitem(KERNELS, "misleading", Misleading())
    out = verify_fixed("--", "misleading", 20).out
    assert float(re.search(r"mean error was ([\d.]+) points", out)[1]) > 20
    assert "covered the measured slowdown in 0 of 2." in out
    assert "measured run-time slowdown" in out


def test_a_run_under_two_fixed_caps_gets_no_estimate(tmp_path, monkeypatch):
    start = World.start

    def with_a_second_phase(world, steps, *rest):
        return start(world, [*steps, Step(KERNELS["fp32"], 15)], *rest)

    monkeypatch.setattr(World, "start", with_a_second_phase)
    config = tmp_path / "config"
    config.write_text("mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1200, compute: 1500}\n")
    out = dvfsd("verify", "--simulate", "h100", "--runs", 2, "--config", config, "--", "stream", 15).out
    assert "cannot tell the caps apart" in out and "mean error" not in out


def test_it_needs_a_daemon_in_control(standin, tmp_path):
    standin.add("h100")
    assert "no daemon is running" in dvfsd("verify", "--", "true").err
    (tmp_path / "config").write_text("mode: observe")
    assert "only observes" in dvfsd("verify", "--simulate", "--config", tmp_path / "config", "--", "fp32").err
    (tmp_path / "config").write_text("gpus: [{match: {index: 0}, lever: none}]")
    assert "a lever" in dvfsd("verify", "--simulate", "--config", tmp_path / "config", "--", "fp32").err
    assert "cannot run './job'" in dvfsd("verify", "--simulate", "--", "./job").err


def test_with_a_running_daemon_only_tuned_runs_are_capped(standin, standin_library, tmp_path, monkeypatch):
    standin.add("h100", "idle")
    gpu = standin.add("h100")
    settings = "mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1200, unknown: 1200}\n"
    with running_daemon(tmp_path, settings) as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_up", gpu="1"))
        monkeypatch.setenv("DVFSD_RUNTIME_DIR", str(daemon.runtime_dir))
        failed = dvfsd("verify", "--", "false")
        assert failed.status == 1 and "exited with status 1" in failed.err
        assert daemon.status().holds == ()
        dvfsd("hold", "1")
        assert "no run would be tuned" in dvfsd("verify", "--", "true").err
        dvfsd("resume")
        job = standin_job(standin, standin_library, "await-cap")
        report = dvfsd("verify", "--runs", 2, "--json", "--", *job).json
        assert [each["uuid"] for each in report["gpus"]] == [gpu.uuid]
        assert [run["claimed_saved_joules"] > 1 for run in report["runs"]] == [False, True, False, True]
        assert [write.args[1] for write in gpu.writes() if write.args] == [1200, 1200]
        assert [each["cap_mhz"] for each in report["comparisons"]] == [1200, 1200]


@pytest.mark.parametrize("policy", ["fixed", "adaptive"])
def test_only_the_adaptive_policy_is_given_a_budget_and_time_to_settle(tmp_path, policy):
    config = tmp_path / "config.yaml"
    config.write_text(f"mode: control\npolicy: {policy}\nstate_dir: {tmp_path}")
    said = dvfsd("verify", "--simulate", "--config", config, "--runs", 2, "--", "stream", 5).out
    assert ("budget 5%" in said, "time to settle" in said) == (policy == "adaptive",) * 2
