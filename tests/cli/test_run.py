"""`run --simulate` and `status`, as a person runs them."""

import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest

from testbed.daemon import DVFSD, PATIENCE_S, DaemonProcess, running_daemon


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("demo"), args=["--simulate"]) as daemon:
        yield daemon


def test_simulate_alone_tunes_the_demo_says_so_and_keeps_to_its_own_files(simulated):
    assert "tuning the simulated node demo" in simulated.log()
    assert len(simulated.metrics("dvfsd_gpu_info", simulated="true", mode="control")) == 4
    simulated.wait_until(lambda: simulated.metrics("dvfsd_gpu_clock_cap_hertz"))
    assert [path.name for path in simulated.runtime_dir.parent.iterdir()] == ["simulated"]
    assert not (simulated.state_dir / "history.sqlite").exists()


def test_a_real_node_never_loads_the_simulator(standin, tmp_path):
    standin.add("h100", "memory")
    with running_daemon(tmp_path, "mode: control\n", env={"PYTHONPROFILEIMPORTTIME": "1"}) as daemon:
        daemon.wait_until(lambda: daemon.metric("dvfsd_gpu_up"))
        assert daemon.stop() == 0
    assert "dvfsd.engine" in daemon.log()
    assert "dvfsd.sim" not in daemon.log()


def test_the_json_status_keeps_its_shape(simulated):
    status = json.loads(simulated.cli("status", "--json").stdout)
    assert list(status) == [
        "format",
        "version",
        "simulated",
        "gpus",
        "holds",
        "schedule",
        "problems",
        "servers",
        "withheld",
    ]
    assert (status["format"], status["simulated"]) == (1, True)
    fields = """index up reason uuid name mode lever class job_ids sm_clock_mhz clock_cap_mhz power_watts
        power_limit_watts energy_joules baseline_energy_joules busy_seconds delay_seconds saving_ratio
        slowdown_ratio saving_range_ratio slowdown_range_ratio predicted_saving_ratio cause pods
        slowdown_budget_ratio slowdown_of
        other_slowdown_ratio other_slowdown_range_ratio hidden_delay_seconds delay_below_seconds
        delay_above_seconds saved_below_joules saved_above_joules predicted_busy_time_saving_ratio
        predicted_run_time_saving_ratio slowdown_budget_ignored slowdown_budget_replaced
        run_time_overridden memory_lock_refused"""
    assert list(status["gpus"][3]) == fields.split()


def test_watch_is_plain_text_in_a_pipe_and_ends_quietly_with_its_reader(simulated):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*DVFSD, "status", "--watch"], env=simulated.env, text=True, **pipes) as watch:
        text = ""
        while text.count("SIMULATED") < 2:
            text += watch.stdout.readline()
            assert watch.poll() is None
        watch.stdout.close()
        assert watch.stderr.read() == ""
    assert "\x1b" not in text


@pytest.fixture
def sixteen_gpus(tmp_path):
    with running_daemon(tmp_path, args=["--simulate", "dgx2"]) as daemon:
        daemon.wait_until(lambda: len(daemon.status().gpus) == 16)
        yield daemon


def test_watch_redraws_a_terminal_until_interrupted(sixteen_gpus):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = {"DVFSD_RUNTIME_DIR": sixteen_gpus.env["DVFSD_RUNTIME_DIR"], "TERM": "xterm"}
    with subprocess.Popen([*DVFSD, "status", "--watch"], env=env, stdin=terminal, stdout=terminal) as watch:
        os.close(terminal)
        shown = b""
        while shown.count(b"SIMULATED") < 2:
            shown += os.read(screen, 65536)
        watch.send_signal(signal.SIGINT)
        assert watch.wait(PATIENCE_S) == 0
    os.close(screen)
    frame = shown.split(b"SIMULATED")[1].decode()
    assert "\x1b[H" in frame
    assert "\n15 " in frame


def test_a_named_node_obeys_an_explicit_mode(tmp_path):
    with running_daemon(tmp_path, "mode: observe\n", ["--simulate", "h100"]) as daemon:
        assert "observing the simulated node h100" in daemon.log()
        assert len(daemon.metrics("dvfsd_gpu_info", mode="observe")) == 8
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("match", "modes"),
    [
        ("{hostname: gpu001}", "control"),
        ("{hostname: gpu002}", "observe"),
        ("{hostname: gpu001, index: 0}", "control or observe"),
    ],
)
def test_the_first_line_of_the_log_gives_the_mode_of_this_node(tmp_path, monkeypatch, match, modes):
    monkeypatch.setenv("DVFSD_NODE_NAME", "gpu001")
    config = f"mode: observe\ngpus: [{{match: {match}, mode: control}}]\n"
    with running_daemon(tmp_path, config, ["--simulate", "h100"]) as daemon:
        assert daemon.log().splitlines()[0].endswith(f": mode {modes}")
        served = {sample.labels["mode"] for sample in daemon.metrics("dvfsd_gpu_info")}
    assert served == set(modes.split(" or "))


@pytest.mark.parametrize(("args", "hint"), [(["--simulate", "dgx9"], "dgx2"), (["h100"], "--simulate")])
def test_a_bad_node_gets_one_message(tmp_path, args, hint):
    daemon = DaemonProcess(tmp_path, args=args)
    assert daemon.process.wait(PATIENCE_S) == 2
    [message] = daemon.log().splitlines()
    assert hint in message


def test_mode_and_budget_beat_the_file_and_survive_a_reload(tmp_path):
    def terms():
        modes = {sample.labels["mode"] for sample in daemon.metrics("dvfsd_gpu_info", slowdown_of="run_time")}
        return modes, {sample.value for sample in daemon.metrics("dvfsd_gpu_slowdown_budget_ratio")}

    config = "mode: control\nslowdown_budget: 9%\ngpus: [{match: {index: 0}, mode: control}]\n"
    with running_daemon(
        tmp_path,
        config,
        ["--simulate", "h100", "--mode", "Observe", "--budget", "2%", "--slowdown-of", "Run_Time"],
    ) as daemon:
        assert terms() == ({"observe"}, {0.02})
        daemon.reload(config + "policy: fixed\n")
        daemon.wait_until(lambda: daemon.metrics("dvfsd_gpu_info", policy="fixed"))
        assert terms() == ({"observe"}, {0.02})


def test_status_says_where_latency_sensitive_overrides_run_time(tmp_path):
    config = """gpus:
      - {match: {index: 0}, latency_sensitive: true}
      - {match: {index: 1}, latency_sensitive: true, slowdown_of: busy_time}
    """
    with running_daemon(tmp_path, config, ["--simulate", "h100", "--slowdown-of", "run_time"]) as daemon:
        daemon.wait_until(lambda: any(gpu.run_time_overridden for gpu in daemon.status().gpus))
        assert "GPU 0: `latency_sensitive` overrides `slowdown_of: run_time`." in daemon.cli("status").stdout


def test_mode_control_leaves_out_a_gpu_that_the_file_excludes(standin, tmp_path):
    standin.add("h100")
    standin.add("h100")
    with running_daemon(
        tmp_path, "gpus: [{match: {index: 1}, mode: observe}]", ["--mode", "control"]
    ) as daemon:
        assert [gpu.mode.value for gpu in daemon.status().gpus] == ["control", "observe"]


@pytest.mark.parametrize(
    ("option", "value", "problem"),
    [
        ("--budget", "5", "is ambiguous. Write 5% or 0.05."),
        ("--slowdown-of", "runtime", "is not one of the choices. Did you mean 'run_time'?"),
        ("--mode", "off", "is not one of the choices. Use one of: observe, control."),
    ],
)
def test_a_bad_option_gets_one_message(tmp_path, option, value, problem):
    daemon = DaemonProcess(tmp_path, args=[option, value])
    assert daemon.process.wait(PATIENCE_S) == 2
    assert daemon.log() == f"dvfsd: {option} '{value}' {problem}\n"


@pytest.mark.parametrize("under_systemd", [False, True])
def test_with_no_driver_a_person_is_told_and_a_service_waits(tmp_path, under_systemd):
    (tmp_path / "config.yaml").write_text(f"listen: 127.0.0.1:0\nstate_dir: {tmp_path}\n")
    env = os.environ | ({"NOTIFY_SOCKET": str(tmp_path / "notify")} if under_systemd else {})
    screen, terminal = pty.openpty()
    command = [*DVFSD, "run", "--config", tmp_path / "config.yaml"]
    with subprocess.Popen(command, env=env, stdin=terminal, stderr=subprocess.PIPE, text=True) as daemon:
        for line in daemon.stderr:
            if "serving metrics" in line:
                daemon.terminate()
    os.close(terminal)
    os.close(screen)
    assert daemon.returncode == (0 if under_systemd else 1)
    assert ("stopped" if under_systemd else "no NVIDIA driver is installed") in line
