"""Runs in the virtual machine of check_systemd.py: the service as `install-service` sets it up."""

import json
import os
import signal
import subprocess
from pathlib import Path

from testbed.standin import Code
from tests.support.pids import pids_running
from tests.system.guest import (
    CONFIG_FILE,
    NOBODY,
    as_member,
    configure,
    journal,
    run,
    slurm_job,
    take,
    unit,
    unlocked,
    wait_for_caps,
    wait_until,
)
from tests.system.guest import VENV_DVFSD as DVFSD


def assert_restored_then_restarted(node, signal_number):
    (pid,) = pids_running("dvfsd", "run")
    os.kill(pid, signal_number)
    wait_until(lambda: unlocked(node))
    assert not pids_running("dvfsd", "run")  # So ExecStopPost restored them, and not the next start.
    wait_for_caps(node, 1200)
    wait_until(lambda: unit("ActiveState") == "active")


def reaches_ready_and_only_observes(node):
    run(*DVFSD, "install-service")
    assert (unit("ActiveState"), unit("UnitFileState")) == ("active", "enabled")
    assert node.writes() == []


def shows_any_user_the_jobs_through_the_sandbox(node):
    with slurm_job(node.gpus[0], 77):
        wait_until(
            lambda: json.loads(run(*DVFSD, "status", "--json", user=NOBODY))["gpus"][0]["job_ids"] == ["77"]
        )


def reloads(node):
    pid = unit("MainPID")
    for cap_mhz in (1005, 1200):
        configure(cap_mhz)
        run("systemctl", "reload", "dvfsd")
        wait_for_caps(node, cap_mhz)
    CONFIG_FILE.write_text("mdoe: observe\n")
    assert subprocess.run(["systemctl", "reload", "dvfsd"]).returncode != 0
    configure(1200)
    assert (unit("MainPID"), unit("ActiveState")) == (pid, "active")


def restores_after_sigkill(node):
    assert_restored_then_restarted(node, signal.SIGKILL)


def restores_after_a_watchdog_timeout(node):
    assert "Watchdog timeout" not in journal()
    assert_restored_then_restarted(node, signal.SIGSTOP)
    assert "Watchdog timeout" in journal()


def keeps_the_journal_while_the_driver_is_away(node):
    node.fail_init(Code.DRIVER_NOT_LOADED)
    pid = unit("MainPID")
    os.kill(int(pid), signal.SIGKILL)
    wait_until(lambda: unit("MainPID") != pid and unit("ActiveState") == "active", 0.5)
    assert not unlocked(node)
    run("systemctl", "stop", "dvfsd")
    node.fail_init(None)
    run(*DVFSD, "restore")
    assert unlocked(node)


def does_not_loop_on_a_bad_configuration(node):
    CONFIG_FILE.write_text("slowdown_budget: 5\n")
    assert subprocess.run(["systemctl", "start", "dvfsd"]).returncode != 0
    wait_until(lambda: unit("ActiveState") == "failed", 0.5)
    assert journal().count("is ambiguous") == 1


def comes_up_when_its_configuration_does(node):
    late = Path("/srv/late.yaml")
    CONFIG_FILE.unlink()
    CONFIG_FILE.symlink_to(late)
    assert subprocess.run(["systemctl", "start", "dvfsd"]).returncode != 0
    wait_until(lambda: journal().count(f"cannot read {CONFIG_FILE}") > 1, 2)
    configure(1200)
    wait_for_caps(node, 1200)
    CONFIG_FILE.unlink()


def installs_again_and_keeps_the_configuration(node):
    configure(1005)
    run(*DVFSD, "install-service")
    wait_for_caps(node, 1005)


def uninstalls_and_keeps_the_data(node):
    for _ in range(2):
        run(*DVFSD, "uninstall-service")
        assert unlocked(node)
    assert (unit("LoadState"), unit("ActiveState")) == ("not-found", "inactive")
    assert not list(Path("/etc/systemd/system").rglob("dvfsd*"))
    assert CONFIG_FILE.exists()
    assert subprocess.run([*DVFSD, "report"], user=NOBODY, group=NOBODY).returncode != 0
    assert json.loads(run(*DVFSD, "report", "--json", **as_member()))["total"]["energy_joules"] > 0
    assert "Traceback" not in journal()


STEPS = (
    reaches_ready_and_only_observes,
    shows_any_user_the_jobs_through_the_sandbox,
    reloads,
    restores_after_sigkill,
    restores_after_a_watchdog_timeout,
    keeps_the_journal_while_the_driver_is_away,
    does_not_loop_on_a_bad_configuration,
    comes_up_when_its_configuration_does,
    installs_again_and_keeps_the_configuration,
    uninstalls_and_keeps_the_data,
)


if __name__ == "__main__":
    take(STEPS)
