"""A card has one owner at a time, whichever of the daemon and the measuring commands comes first."""

from contextlib import contextmanager

import pytest

from dvfsd.cli.rig import open_experiment
from dvfsd.gpu.records import Setting
from testbed.daemon import running_daemon
from testbed.field import CONTROL, status, wait_for_cap
from tests.support.actuator import strand
from tests.support.experiments import dvfsd


@contextmanager
def calibrating(gpu):
    """As `calibrate` and `selftest` have a card during a run at full speed."""
    with open_experiment(None) as experiment:
        experiment.rig.driver.connect()
        with experiment.borrow([experiment.rig.driver.open(gpu.index).card], "dvfsd calibrate"):
            yield


def test_a_daemon_that_starts_during_a_reference_run_waits_for_that_card(standin, tmp_path, runtime_dir):
    measured, other = standin.add("h100", "memory"), standin.add("h100", "memory")
    sweep = calibrating(measured)
    sweep.__enter__()
    with running_daemon(tmp_path, CONTROL, env={"DVFSD_RUNTIME_DIR": str(runtime_dir)}) as daemon:
        wait_for_cap(daemon, "memory", other)
        daemon.wait_until(lambda: measured.writes() or "calibrate" in status(daemon, measured).reason)
        assert (measured.writes(), daemon.status().problems) == ([], ())
        sweep.__exit__(None, None, None)
        wait_for_cap(daemon, "memory", measured)


def test_a_dead_daemons_cap_is_gone_before_the_reference_run(standin):
    gpu = standin.add("h100")
    strand([gpu], Setting(900))
    with calibrating(gpu):
        assert gpu.lock_mhz is None


@pytest.mark.parametrize(
    "command",
    [["selftest"], ["verify", "--", "true"], ["calibrate", "--yes", "--", "true"]],
    ids=lambda c: c[0],
)
def test_a_second_measuring_command_is_turned_away(standin, tmp_path, command):
    gpu, config = standin.add("h100"), tmp_path / "config.yaml"
    config.write_text(f"state_dir: {tmp_path}\n")
    with calibrating(gpu):
        result = dvfsd(command[0], "--config", config, *command[1:])
    assert (result.status, gpu.writes()) == (1, [])
    assert f"another dvfsd command is measuring {gpu.uuid}" in result.err
