"""The runtime directory is deleted, or takes no writes, under a live daemon."""

import resource
import shutil
from pathlib import Path

from dvfsd.jobs.slurm.announcement import Announcement
from dvfsd.jobs.store import save_announcement, take_announcement
from testbed.daemon import running_daemon
from testbed.field import CONTROL, cap_of, capping, status, wait_for_cap

OPTED_OUT = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_GPUS": "0",
    "SLURM_JOB_END_TIME": "4000000000",
    "SLURM_JOB_COMMENT": "dvfsd:off",
}


def take_away(directory):
    """In one step, since the daemon may be putting files back while they are being deleted."""
    shutil.rmtree(directory.rename(directory.with_name("deleted")))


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


def test_a_job_can_end_in_a_read_only_directory(monkeypatch):
    def read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    save_announcement(announcement := Announcement("7", 0.0))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", read_only)
        assert take_announcement("7") == announcement
