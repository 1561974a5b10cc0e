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
    with running_daemon(tmp_path_factory.mktemp("dgx2"), args=["--simulate"]) as daemon:
        yield daemon


def test_simulate_alone_tunes_a_dgx2_says_so_and_keeps_to_its_own_files(simulated):
    assert "tuning the simulated node dgx2" in simulated.log()
    assert len(simulated.metrics("dvfsd_gpu_info", simulated="true", mode="control")) == 16
    simulated.wait_until(lambda: simulated.metrics("dvfsd_gpu_clock_cap_hertz"))
    assert [path.name for path in simulated.runtime_dir.parent.iterdir()] == ["simulated"]
    assert not (simulated.state_dir / "history.sqlite").exists()


def test_the_json_status_keeps_its_shape(simulated):
    status = json.loads(simulated.cli("status", "--json").stdout)
    assert list(status) == ["format", "version", "simulated", "gpus", "holds", "schedule", "problems"]
    assert (status["format"], status["simulated"]) == (1, True)
    fields = """index up reason uuid name mode lever class job_ids sm_clock_mhz clock_cap_mhz power_watts
        power_limit_watts energy_joules baseline_energy_joules busy_seconds delay_seconds saving_ratio
        slowdown_ratio predicted_saving_ratio cause"""
    assert list(status["gpus"][15]) == fields.split()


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


def test_watch_redraws_a_terminal_until_interrupted(simulated):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = {"DVFSD_RUNTIME_DIR": simulated.env["DVFSD_RUNTIME_DIR"], "TERM": "xterm"}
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


@pytest.mark.parametrize(("args", "hint"), [(["--simulate", "dgx9"], "dgx2"), (["h100"], "--simulate")])
def test_a_bad_node_gets_one_message(tmp_path, args, hint):
    daemon = DaemonProcess(tmp_path, args=args)
    assert daemon.process.wait(PATIENCE_S) == 2
    [message] = daemon.log().splitlines()
    assert hint in message
