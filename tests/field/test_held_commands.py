"""`dvfsd hold -- COMMAND` while the daemon or a card is out of order."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from testbed.daemon import DVFSD, running_daemon
from testbed.field import CONTROL, capping, let_run, status, wait_for_cap


@contextmanager
def held_command(folder, *options):
    """A command that runs until the block ends, with the runtime directory of a daemon in this folder."""
    command = [*DVFSD, "hold", *options, "--", "sh", "-c", "echo started; exec cat"]
    env = os.environ | {"DVFSD_RUNTIME_DIR": str(folder / "run")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        assert process.stdout.readline() == b"started\n"
        yield process


@pytest.mark.parametrize("name", ["index", "uuid"])
def test_a_daemon_that_starts_later_keeps_the_hold(standin, tmp_path, name):
    held, other = standin.add("h100", "memory"), standin.add("h100", "memory")
    with held_command(tmp_path, str(getattr(held, name)).lower(), "--for", "1h") as command:
        with capping(tmp_path, other):
            pass
        with capping(tmp_path, other) as daemon:
            let_run(daemon, 1)
            assert held.writes() == []
            [hold] = daemon.status().holds
            assert (hold.uuid, hold.owner_pid) == (held.uuid, command.pid)
            assert 0 < hold.remaining_seconds < 3600
            command.stdin.close()
            wait_for_cap(daemon, "memory", held)


def test_a_commands_hold_also_ends_when_its_time_is_up(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon, held_command(tmp_path, "--for", "2s") as command:
        daemon.wait_for_log(f"held by process {command.pid}")
        wait_for_cap(daemon, "memory", gpu)
        assert command.poll() is None


def test_a_crashed_daemons_cap_is_lifted_first_and_the_commands_own_lock_stays(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon:
        daemon.kill()
    with held_command(tmp_path):
        assert gpu.lock_mhz is None
        gpu.lock_mhz = (1980, 1980)
        with running_daemon(tmp_path, CONTROL) as daemon:
            let_run(daemon, 3)
            assert gpu.lock_mhz == (1980, 1980)


def test_the_command_runs_though_a_capped_card_has_hung(standin, tmp_path):
    hung, well = standin.add("h100", "memory"), standin.add("h100", "memory")
    with capping(tmp_path, hung, well) as daemon:
        hung.hang()
        daemon.wait_until(lambda: not status(daemon, hung).up)
        result = daemon.cli("hold", "--", "echo", "ran")
        assert (result.returncode, result.stdout) == (0, "ran\n")
        assert "GPU 0" in result.stderr
        result = daemon.cli("hold", "--for", "1s", "--", "echo", "ran")
        assert (result.returncode, result.stdout) == (0, "ran\n")
        assert "the hold ran out" in result.stderr
        assert daemon.cli("hold", "7", "--", "echo", "ran").returncode == 2
