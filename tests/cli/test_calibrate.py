import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.calibrate.fit.curves import saving
from dvfsd.calibrate.kernels.catalogue import IDLE
from dvfsd.calibrate.simulated import SIMULATED_AS, simulated_rig
from dvfsd.calibrate.sweep.rows import read_sweep
from dvfsd.calibrate.sweep.sweeper import sweep_clocks
from dvfsd.config.curves import point_at
from dvfsd.config.load import load_config
from dvfsd.config.matching import for_card
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import Card
from dvfsd.sim.clock import SimulatedClock
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.nodes import build_node
from testbed.daemon import running_daemon, wait_until
from testbed.standin import Code
from tests.support.experiments import dvfsd, standin_job

SWEEP = "card,workload,sm_mhz,time_s,power_w\n" + "".join(
    f"A40,copy,{mhz},{time_s},{watts}\n"
    for mhz, time_s, watts in [(900, 1.2, 150), (1200, 1.02, 160), (1500, 1, 200), (1740, 1, 250)]
)


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "calibrate.conf"
    path.write_text(f"state_dir: {tmp_path / 'state'}\nprofile_dir: {tmp_path / 'own'}")
    return path


@pytest.fixture
def calibrate(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # Drawing is slow, and one test does it.
    return lambda *arguments, **more: dvfsd("calibrate", "--config", config, *arguments, **more)


def profile_for(config, card):
    settings = load_config(config)
    return load_profiles(settings).for_card(card, for_card(settings, card))


def true_savings(card, kernels):
    """By each cap, the mean over these kernels, from the simulator's own model."""

    def energy(kernel, cap_mhz):
        card.lock_mhz = (0, cap_mhz)
        card.enforce_settings()
        activity = card.point_for(KERNELS[SIMULATED_AS.get(kernel, kernel)], 0.0).activity
        return activity.power_w / activity.speed

    clocks = card.card.clocks_mhz
    return {
        mhz: fmean(1 - energy(each, mhz) / energy(each, clocks[-1]) for each in kernels) for mhz in clocks
    }


@pytest.mark.parametrize(("node", "index"), [("dgx2", 0), ("dgx2", 9), ("h100", 1)])
def test_each_class_gets_its_least_energy_clock_to_within_a_point(calibrate, config, node, index):
    report = calibrate("--simulate", node, "--gpu", index, "--yes", "--json").json
    cards = build_node(node, lambda: 0.0, empty=True).cards
    profile = profile_for(config, cards[index].card)
    assert report["simulated"] and profile.name == Path(report["profile"]).stem
    swept = {tuple(row.workload.split("/")) for row in read_sweep(Path(report["sweep"]))}
    for work_class in (WorkClass.COMPUTE, WorkClass.MEMORY, WorkClass.COMMUNICATION):
        savings = true_savings(cards[index], [name for kind, name in swept if kind == work_class.value])
        assert savings[profile.min_clocks_mhz[work_class]] >= max(savings.values()) - 0.01
    idle_w, clocks = cards[index].spec.idle_w, cards[index].card.clocks_mhz
    assert idle_w(profile.min_clocks_mhz[WorkClass.IDLE]) - idle_w(clocks[0]) <= 0.01 * idle_w(clocks[-1])
    assert profile_for(config, cards[index + 1].card).name != profile.name  # A simulation fits no other card.


def test_a_simulated_job_is_swept_under_its_own_class(calibrate):
    result = calibrate("--simulate", "--", "stream", "10", answer="Y\n")
    assert re.search(r"^memory +1 +1530 MHz +(9\d\d|10\d\d) MHz .*% at \d+ MHz$", result.out, re.MULTILINE)
    assert "SIMULATED" in result.out and "matplotlib" in result.out
    assert "run 9 times" in result.err and re.search(r"7/8 .* about 0:00:1\d left", result.err)


@pytest.mark.parametrize("node", ["h100", "dgx2"])
def test_each_kernel_is_compared_at_each_cap(calibrate, node):
    kernels = ["--kernel", "fp32", "--kernel", "stream", "--kernel", "idle"]
    report = calibrate("--simulate", node, *kernels, "--clocks", 4, "--yes", "--json").json
    found = report["comparisons"]
    assert [each["workload"] for each in found] == ["compute/fp32"] * 3 + ["memory/stream"] * 3
    times_s = {(row.workload, row.sm_mhz): row.time_s for row in read_sweep(Path(report["sweep"]))}
    lowest = found[3]
    fastest_s = times_s[max(key for key in times_s if key[0] == "memory/stream")]
    slowest_s = times_s["memory/stream", lowest["cap_mhz"]]
    assert lowest["measured_ratio"] == pytest.approx(slowest_s / fastest_s - 1, abs=0.001)
    assert all(each["upper_ratio"] >= each["likeliest_ratio"] for each in found)
    assert report["accuracy"]["compared"] == 6 and report["accuracy"]["covered"] >= 5
    if node == "h100":  # Without GPM a saturated counter hides the loss, and only the upper estimate holds.
        assert report["accuracy"]["mean_error_ratio"] < 0.005


@pytest.mark.parametrize(
    "job", [("training", 10), ("launches", 10), ("fp32", 1000)], ids=["busy", "mostly idle", "long"]
)
def test_a_jobs_estimate_is_of_the_run_time_that_the_stopwatch_sees(calibrate, job):
    report = calibrate("--simulate", "h100", "--clocks", 3, "--yes", "--json", "--", *job).json
    assert report["accuracy"]["compared"] == 2 and report["accuracy"]["worst_error_ratio"] < 0.02
    assert all(each["measured_ratio"] > 0.1 for each in report["comparisons"])


def test_a_run_that_is_too_short_gets_a_dash_and_no_score(calibrate):
    options = ["--simulate", "h100", "--clocks", 3, "--yes"]
    out = calibrate(*options, "--", "fp32", 1.8).out
    assert len(re.findall(r"MHz +\d+\.\d% +- +-$", out, re.MULTILINE)) == 2
    assert "measured run-time slowdown" in out
    assert re.search("saving +run-time slowdown +saving within 5% more run time", out)
    assert "under about 3 s of work" in out and "mean error" not in out
    report = calibrate(*options, "--json", "--", "fp32", 1.8).json
    assert report["accuracy"] is None
    assert [each["likeliest_ratio"] for each in report["comparisons"]] == [None, None]


def test_a_slowdown_that_the_counters_miss_fails_the_comparison(calibrate, standin, standin_library):
    standin.add("h100")
    out = calibrate("--clocks", 3, "--yes", "--", *standin_job(standin, standin_library, "drag")).out
    [(measured, upper)] = re.findall(r"1410 MHz +([\d.]+)% +[\d.]+% +([\d.]+)%$", out, re.MULTILINE)
    assert float(measured) > 50 > float(upper)
    error, covered = re.search(r"mean error was ([\d.]+) points.* in (\d) of 2\.", out).groups()
    assert float(error) > 10 and int(covered) < 2


def test_the_question_names_a_file_that_would_be_lost(calibrate, tmp_path):
    (tmp_path / "results.csv").write_text("precious")
    result = calibrate("--simulate", "--output", tmp_path / "results.yaml", answer="n\n")
    assert "results.csv will be replaced.\nGo ahead?" in result.err and "results.yaml" not in result.err
    assert (tmp_path / "results.csv").read_text() == "precious"


def test_a_peer_that_was_taken_while_the_question_waited_is_not_used(calibrate, monkeypatch):
    def occupy_peer(plan, *_):
        rig.runner(plan.peers[0].card).start(IDLE)
        rig.sleep(1)

    rig = simulated_rig("dgx2")
    monkeypatch.setattr("dvfsd.cli.rig.simulated_rig", lambda name: rig)
    monkeypatch.setattr("dvfsd.cli.calibrate._ask", occupy_peer)
    assert "GPU 1: it is in use" in calibrate("--simulate", "--kernel", "peer").err


def test_a_sweep_becomes_a_profile_for_cards_of_that_name_and_a_plot(config, tmp_path):
    (tmp_path / "sweep.csv").write_text(SWEEP)
    report = dvfsd("calibrate", "--config", config, "--from", tmp_path / "sweep.csv", "--json").json
    assert Path(report["plot"]).read_bytes().startswith(b"\x89PNG")
    a40 = profile_for(config, Card("GPU-a", 0, "NVIDIA A40", "ampere", max_sm_mhz=1740))
    assert (a40.name, a40.min_clocks_mhz[WorkClass.MEMORY]) == ("a40", 1200)
    assert profile_for(config, Card("GPU-b", 1, "NVIDIA RTX A4000", "ampere")).name == "ampere"


def test_a_class_that_measures_no_saving_does_not_keep_the_shipped_cap(calibrate, config, tmp_path):
    card = Card("GPU-a", 0, "NVIDIA A40", "ampere", max_sm_mhz=1740)
    assert WorkClass.MEMORY in profile_for(config, card).fixed_clocks_mhz
    rows = (f"A40,memory/chase,{mhz},{1740 / mhz},{90 + mhz / 100}\n" for mhz in (900, 1200, 1500, 1740))
    (tmp_path / "sweep.csv").write_text("card,workload,sm_mhz,time_s,power_w\n" + "".join(rows))
    assert calibrate("--from", tmp_path / "sweep.csv").status == 0
    assert WorkClass.MEMORY not in profile_for(config, card).fixed_clocks_mhz


@pytest.mark.parametrize(
    ("row", "mhz", "reason"),
    [
        ("A40,copy,1860,1,130,", 1860, "contradicts other runs"),
        ("A40,copy,1860,,270,", 1860, "row 6 has no time_s"),
        ("A40,copy,1860,1,-1,", 1860, "row 6 has no power_w"),
        ("A40,copy,1860,1,270,405", 1860, "memory clock"),
        ("A40,lonely,1300,1,170,", 1300, "fewer than 3 clocks"),
    ],
)
def test_every_run_that_is_left_out_is_named(calibrate, tmp_path, row, mhz, reason):
    header, *runs = SWEEP.splitlines()
    lines = [f"{header},mem_mhz", *(f"{run},7251" for run in runs), row, "V100,copy,900,,100,"]
    (tmp_path / "sweep.csv").write_text("\n".join(lines))
    report = calibrate("--from", tmp_path / "sweep.csv", "--json").json
    [dropped] = report["dropped"]
    assert (dropped["sm_mhz"], reason in dropped["reason"]) == (mhz, True)
    assert report["classes"]["memory"]["top_clock_mhz"] == 1740
    assert f"at {mhz} MHz, since {dropped['reason']}" in calibrate("--from", tmp_path / "sweep.csv").out


@pytest.mark.parametrize("knee_mhz", [1500, 1680, 1710])
def test_the_profile_gives_the_savings_that_were_printed(calibrate, config, tmp_path, knee_mhz):
    def watts(mhz):
        return 100 * (mhz / 1740) ** 1.2 + 12 * max(mhz - knee_mhz, 0) / (1740 - knee_mhz)

    rows = (f"A40,compute/gemm,{mhz},{1740 / mhz},{watts(mhz)}\n" for mhz in range(900, 1741, 30))
    (tmp_path / "sweep.csv").write_text("card,workload,sm_mhz,time_s,power_w\n" + "".join(rows))
    said = calibrate("--from", tmp_path / "sweep.csv", "--json").json["classes"]["compute"]
    text = calibrate("--from", tmp_path / "sweep.csv").out
    card = Card("GPU-a", 0, "NVIDIA A40", "ampere", max_sm_mhz=1740)
    curve = profile_for(config, card).curves[WorkClass.COMPUTE]
    assert saving(point_at(curve, said["min_clock_mhz"])) == pytest.approx(said["saving_ratio"])
    assert f"{saving(point_at(curve, said['fixed_clock_mhz'])):.1%} at {said['fixed_clock_mhz']} MHz" in text


def test_every_user_can_read_a_profile_whatever_the_umask(calibrate, tmp_path):
    (tmp_path / "sweep.csv").write_text(SWEEP)
    umask = os.umask(0o077)
    try:
        profile = Path(calibrate("--from", tmp_path / "sweep.csv", "--json").json["profile"])
    finally:
        os.umask(umask)
    assert profile.stat().st_mode & 0o777 == 0o644


def test_a_cards_name_stays_text(calibrate, config, tmp_path):
    name = "../[x]: {a}\nformat: 9 #"
    (tmp_path / "sweep.csv").write_text(SWEEP.replace("A40", f'"{name}"'))
    assert calibrate("--from", tmp_path / "sweep.csv").status == 0
    assert [path.name for path in tmp_path.rglob("*.yaml")] == ["x-a-format-9.yaml"]
    assert len(load_profiles(load_config(config)).own) == 1


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (SWEEP + "V100,copy,900,1,100\n", [], "several cards. Choose one with --card: 'A40', 'V100'."),
        (SWEEP + "V100,copy,900,1,100\n", ["--card", "v100"], "no workload with believable runs at 3 clocks"),
        (SWEEP + "".join(f"A40,b,{mhz},1,1\n" for mhz in range(500, 1100)), [], "limit of 500 different"),
        (SWEEP, ["--output", "sweep.csv"], "cannot be a profile"),
        (SWEEP, ["--output", "."], "cannot be a profile"),
        (SWEEP, ["--simulate"], "--from measures nothing"),
    ],
    ids=["cards", "thin", "clocks", "overwrite", "folder", "usage"],
)
def test_a_sweep_that_cannot_be_used_writes_nothing(
    calibrate, tmp_path, monkeypatch, text, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("sweep.csv").write_text(text)
    result = calibrate("--from", "sweep.csv", *arguments)
    assert result.status == 2 and message in result.err
    assert Path("sweep.csv").read_text() == text and not list(tmp_path.rglob("*.yaml"))


@pytest.mark.parametrize(
    ("kind", "work", "arguments", "message"),
    [
        ("h100", "empty", ["--yes"], "need CuPy"),
        ("h100", "idle", ["--yes", "--", "true"], "in use by process {pid}"),
        ("h100", "empty", ["--", "true"], "nothing was changed. Answer y"),
        ("h100", "empty", ["--yes", "--", "false"], "'false' exited with status 1"),
        ("h100", "empty", ["--yes", "--", "./absent"], "cannot run './absent': No such file"),
        ("h100", "empty", ["--yes", "--", "true"], "too soon to measure"),
        ("h100", "empty", ["--yes", "--", "sleep", "1.1"], "did next to no work on GPU 0"),
        ("h100", "empty", ["--yes", "--output", "/dev/null/p.yaml", "--", "true"], "cannot write"),
        ("gtx1080ti", "empty", ["--yes"], "no lever that sets its clock"),
    ],
)
def test_what_stands_in_the_way_is_named_before_any_write(
    calibrate, standin, monkeypatch, kind, work, arguments, message
):
    monkeypatch.setitem(sys.modules, "dvfsd.calibrate.kernels.runner", None)
    standin.add(kind, work)
    result = calibrate(*arguments)
    assert result.status != 0 and message.format(pid=os.getpid()) in result.err
    assert standin.writes() == []


@pytest.mark.parametrize(
    ("fault", "behaviour", "message"),
    [
        (lambda gpu: None, "fail", "exited with status 3"),
        (lambda gpu: gpu.ignore_settings(), "steady", "ran at 1980 MHz under a cap of 855 MHz"),
        (lambda gpu: gpu.fail(Code.NO_PERMISSION, "SetGpuLockedClocks"), "steady", "root"),
    ],
    ids=["job fails", "cap ignored", "no permission"],
)
def test_a_failure_leaves_no_cap(calibrate, standin, standin_library, runtime_dir, fault, behaviour, message):
    gpu = standin.add("h100")
    fault(gpu)
    result = calibrate("--yes", "--", *standin_job(standin, standin_library, behaviour))
    assert result.status == 1 and message in result.err
    assert gpu.writes() and gpu.lock_mhz is None and Journal(runtime_dir).entries() == []


def test_a_job_is_run_at_each_clock_and_its_output_kept_apart(
    calibrate, standin, standin_library, tmp_path, capfd
):
    standin.add("h100", "compute")
    gpu = standin.add("h100")
    options = ["--gpu", gpu.uuid, "--clocks", 3, "--output", tmp_path / "job.yaml", "--yes"]
    calibrate(*options, "--", *standin_job(standin, standin_library))
    rows = read_sweep(tmp_path / "job.csv")
    assert [(row.source, row.sm_mhz) for row in rows] == [("dvfsd", mhz) for mhz in (855, 1410, 1980)]
    assert {write.index for write in standin.writes()} == {1} and gpu.lock_mhz is None
    printed = capfd.readouterr()
    assert printed.out == "" and printed.err.count("the job's own output") == 4


@contextmanager
def hanging_sweep(config, job, log, env=None):
    """A `calibrate` whose job hangs under the first cap, and that job's pid."""
    command = [sys.executable, "-m", "dvfsd", "calibrate", "--config", config, "--yes", "--", *job]
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=env) as process:
        try:
            yield process, int(wait_until(lambda: re.search(r"hanging as (\d+)\.", log.read_text()))[1])
        finally:
            process.terminate()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_restores_the_card_and_stops_the_job(config, standin, standin_library, tmp_path, stop):
    gpu, log = standin.add("h100"), tmp_path / "log"
    with hanging_sweep(config, standin_job(standin, standin_library, "hang"), log) as (process, job_pid):
        assert gpu.lock_mhz
        process.send_signal(stop)
        assert process.wait(60) == 1
    assert gpu.lock_mhz is None and not Path(f"/proc/{job_pid}").exists()
    assert log.read_text().endswith(f"dvfsd: stopped by {stop.name}.\n")


def test_a_running_daemon_is_held_off_and_undoes_a_killed_sweep(config, standin, standin_library, tmp_path):
    gpu, job = standin.add("h100"), standin_job(standin, standin_library, "hang")
    with running_daemon(tmp_path, "mode: control\n") as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_up", gpu="0"))
        with hanging_sweep(config, job, tmp_path / "log", daemon.env) as (process, job_pid):
            assert [(hold.uuid, hold.reason) for hold in daemon.status().holds] == [
                (gpu.uuid, "dvfsd calibrate")
            ]
            assert gpu.lock_mhz[1] == 855
            process.kill()
            os.kill(job_pid, signal.SIGKILL)
        gpu.run("empty")
        daemon.wait_until(lambda: gpu.lock_mhz is None and not daemon.status().holds)


def test_an_interrupted_sweep_keeps_what_it_measured(calibrate, tmp_path, monkeypatch):
    sleep = SimulatedClock.sleep

    def interrupt_after_45_s(clock, seconds):
        sleep(clock, seconds)
        if clock.now_s() > 45:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(SimulatedClock, "sleep", interrupt_after_45_s)
    result = calibrate("--simulate", "--yes", "--output", tmp_path / "p.yaml")
    assert result.status == 1 and "p.partial.csv" in result.err
    assert len(read_sweep(tmp_path / "p.partial.csv")) == 10 and not (tmp_path / "p.yaml").exists()


def test_a_daemon_picks_the_profile_up_on_reload(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with running_daemon(tmp_path, args=("--simulate", "mixed-a100")) as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_info", gpu="0", profile="turing"))
        options = ["--config", daemon.config_path, "--kernel", "stream", "--yes", "--json"]
        name = Path(dvfsd("calibrate", "--simulate", "mixed-a100", *options).json["profile"]).stem
        daemon.reload("")
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_info", gpu="0", profile=name))


@pytest.mark.parametrize("seconds", [2, 3, 10])
def test_the_idle_clock_after_a_job_does_not_lower_the_clock_that_it_is_filed_under(calibrate, seconds):
    report = calibrate("--simulate", "h100", "--yes", "--json", "--clocks", 4, "--", "decode", seconds).json
    card = build_node("h100", lambda: 0.0, empty=True).cards[0].card
    assert [row.sm_mhz for row in read_sweep(Path(report["sweep"]))] == sweep_clocks(card, 4)
