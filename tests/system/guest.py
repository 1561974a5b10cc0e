"""Runs in the virtual machine, under systemd. Each step that holds prints "passed: NAME" to the console."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from testbed.standin import Code, Standin
from tests.support.pids import pids_running

PATIENCE_S = 240  # The machine is emulated.
DVFSD = (sys.executable, "-m", "dvfsd")
CONFIG_FILE = Path("/etc/dvfsd/config.yaml")
NOBODY = 65534


def run(*command, **options):
    done = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=PATIENCE_S, check=True, **options
    )
    return done.stdout.strip()


def unit(name):
    return run("systemctl", "show", "--value", f"--property={name}", "dvfsd")


def journal():
    return run("journalctl", "--unit=dvfsd", "--output=cat")


def wait_until(condition, interval_s=0.2):
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(interval_s)


def configure(cap_mhz):
    CONFIG_FILE.write_text(f"mode: control\npolicy: fixed\nfixed_clocks_mhz: {{memory: {cap_mhz}}}\n")


def wait_for_caps(node, cap_mhz):
    wait_until(lambda: all(gpu.lock_mhz and gpu.lock_mhz[1] == cap_mhz for gpu in node.gpus))


def unlocked(node):
    return all(gpu.lock_mhz is None for gpu in node.gpus)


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
    with subprocess.Popen(["sleep", "600"], user=NOBODY, group=NOBODY) as job:
        Path("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_77").mkdir(parents=True)
        Path("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_77/cgroup.procs").write_text(str(job.pid))
        node.gpus[0].run("memory", pids=[job.pid])
        wait_until(
            lambda: json.loads(run(*DVFSD, "status", "--json", user=NOBODY))["gpus"][0]["job_ids"] == ["77"]
        )
        job.kill()
    node.gpus[0].run("memory")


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
    assert json.loads(run(*DVFSD, "report", "--json", user=NOBODY))["total"]["energy_joules"] > 0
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


def main():
    # Under /dev, like the real device files, so that the unit is tested with its sandbox as shipped.
    node = Standin.create(Path("/dev/shm/standin"), Path("/opt/standin"))
    for _ in range(2):
        node.add("v100", work="memory")
    os.environ.update(node.env)
    run("systemctl", "set-environment", *map("=".join, node.env.items()))
    run("mount", "-o", "remount,hidepid=2,gid=4", "/proc")  # As clusters do, to hide jobs from each other.
    try:
        for step in STEPS:
            step(node)
            print(f"passed: {step.__name__}", flush=True)
    finally:
        print(journal(), flush=True)


if __name__ == "__main__":
    main()
