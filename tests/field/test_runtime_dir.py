"""The runtime directory is deleted, or takes no writes, under a live daemon."""

import json
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from dvfsd.admin.install import render_slurm_script
from dvfsd.gpu.records import Setting
from testbed.daemon import CHECKOUT, DVFSD, running_daemon
from testbed.field import CONTROL, cap_of, capping, status, wait_for_cap
from testbed.needs import need_program
from tests.support.actuator import strand

OPTED_OUT = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_GPUS": "0",
    "SLURM_JOB_END_TIME": "4000000000",
    "SLURM_JOB_COMMENT": "dvfsd:off",
}


def take_away(directory):
    """In one step, since the daemon may be putting files back while they are being deleted."""
    shutil.rmtree(directory.rename(directory.with_name("deleted")))


@contextmanager
def full(_directory):
    """Yields the words to put before a command that is to find no room."""
    yield [need_program("prlimit"), "--fsize=0"]


@contextmanager
def read_only(directory):
    """Likewise. Permissions bind root too once it cannot override them."""
    modes = {path: path.stat().st_mode for path in (directory, *directory.rglob("*")) if not path.is_socket()}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield [need_program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    finally:
        for path in filter(os.path.exists, modes):
            path.chmod(modes[path])


def test_all_that_was_in_a_deleted_directory_is_put_back_and_outlives_a_kill(standin, tmp_path):
    opted_out, held, capped = (standin.add("h100", "memory") for _ in range(3))
    with capping(tmp_path, capped, env=OPTED_OUT) as daemon:
        assert (daemon.cli("job", "start").returncode, daemon.cli("hold", "1").returncode) == (0, 0)
        daemon.wait_until(lambda: not cap_of(opted_out))
        take_away(daemon.runtime_dir)
        daemon.wait_for_log("have been put back")
        daemon.wait_until(lambda: list(daemon.runtime_dir.glob(f"journal/{capped.uuid}*.json")))
        assert "already running" in daemon.cli("restore").stderr
        assert len(daemon.status().holds) == 1
    assert (daemon.cli("restore").stdout, cap_of(capped)) == (f"Restored {capped.uuid}.\n", None)
    with capping(tmp_path, capped) as daemon:
        assert (status(daemon, opted_out).job_ids, cap_of(opted_out), cap_of(held)) == (("7",), None, None)


def test_a_directory_that_cannot_be_put_back_costs_the_caps_until_it_can(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    (tmp_path / "mount").mkdir()
    link = tmp_path / "link"
    link.symlink_to("mount")
    with capping(tmp_path, gpu, env={"DVFSD_RUNTIME_DIR": str(link / "run")}) as daemon:
        take_away(tmp_path / "mount")
        daemon.wait_until(lambda: not cap_of(gpu) and "restart dvfsd" in daemon.log())
        (tmp_path / "mount").mkdir()
        daemon.wait_for_log("have been put back")
        wait_for_cap(daemon, "memory", gpu)
        assert daemon.log().count("restart dvfsd") == 1


def test_with_a_full_directory_the_status_is_true_and_an_opt_out_holds(standin, tmp_path):
    opted_out, other = standin.add("h100", "memory"), standin.add("h100", "empty")
    with running_daemon(tmp_path, CONTROL, env=OPTED_OUT) as daemon:
        wait_for_cap(daemon, "memory", opted_out)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        (daemon.runtime_dir / "jobs").touch()  # So that the prolog cannot write there either.
        assert "would forget it in a restart" in daemon.cli("job", "start").stderr
        other.run("memory")
        daemon.wait_until(lambda: not cap_of(opted_out) and status(daemon, other).cause == "write_failed")
        shown = status(daemon, other)
        assert (cap_of(other), shown.clock_cap_mhz, "Capped" in shown.reason) == (None, None, False)
        assert any("cannot write the journal" in problem for problem in daemon.status().problems)


def test_the_scripts_start_and_end_a_job_in_a_read_only_directory(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu, env=OPTED_OUT) as daemon:

        def run_script(name, job_id):
            script = render_slurm_script(name, DVFSD, None)
            with read_only(daemon.runtime_dir) as restricted:
                command = [*restricted, "sh", "-c", script.replace("timeout 1.7 ", "")]  # Waits to its end.
                subprocess.run(command, env=daemon.env | {"SLURM_JOB_ID": job_id}, check=True, cwd=CHECKOUT)

        assert daemon.cli("job", "start").returncode == 0
        run_script("epilog", "7")
        assert json.loads((daemon.state_dir / "jobs.jsonl").read_text())["job_id"] == "7"
        run_script("prolog", "8")
        daemon.wait_until(lambda: status(daemon, gpu).job_ids == ("8",))
        assert (cap_of(gpu), "opted out" in status(daemon, gpu).reason) == (None, True)


@pytest.mark.parametrize("obstacle", [full, read_only])
def test_cards_are_restored_from_a_directory_that_takes_no_writes(standin, runtime_dir, obstacle):
    gpus = [standin.add("h100"), standin.add("p100")]
    found = standin.settings()
    strand(gpus, Setting(900, 200))
    with obstacle(runtime_dir) as restricted:
        done = subprocess.run([*restricted, *DVFSD, "restore"], capture_output=True, text=True, cwd=CHECKOUT)
    assert (done.returncode, standin.settings()) == (0, found), done.stderr
    assert ("still lists" in done.stderr) == (obstacle is read_only)
