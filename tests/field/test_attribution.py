"""The field case that needs a /proc of its own, and so runs the sampler and the engine in this process."""

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.base.instant import Instant
from dvfsd.config.profiles import load_profiles
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.engine.stepper import Stepper
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.jobs.identify import Identifier
from dvfsd.sampler.sampler import POLL_S

# tests/jobs/test_identify.py has every layout that is known.
JOB_IDS = {
    "4:freezer:/slurm/uid_9/job_71/step_0": "71",
    "0::/system.slice/slurmstepd.scope/job_72/step_0/user/task_0": "72",
    "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0": "sEKNKTV3WPV500",
    "0::/slurm.slice/a-layout-yet-to-come/74": "pid-103-5",
}


def test_whatever_slurms_cgroup_layout_the_energy_is_counted(standin, tmp_path, runtime_dir):
    for pid, cgroup in enumerate(JOB_IDS, 100):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/stat").write_text(f"{pid} (python) S 1 {'0 ' * 17}5 0 0\n")
        (tmp_path / f"{pid}/cgroup").write_text(f"{cgroup}\n")
        standin.add("h100").run("memory", pids=[pid])
    standin.add("h100").run("memory", pids=[999])  # Not in /proc, so nobody's.

    config, driver = Config(state_dir=tmp_path, profile_dir=tmp_path), NvmlDriver()
    engine = Engine(config, load_profiles(config))
    stepper = Stepper(engine, Identifier(tmp_path))
    for index in range(driver.connect()):
        stepper.add(driver.open(index), driver.controls(index), Journal(runtime_dir))
    for now_s in (poll * POLL_S for poll in range(11)):
        stepper.step(Instant(now_s, now_s))

    snapshot, two_seconds_j = engine.snapshot(), pytest.approx(2 * 490, abs=1)
    assert {job.job.id: job.totals.energy_j for job in snapshot.jobs} == dict.fromkeys(
        JOB_IDS.values(), two_seconds_j
    )
    assert [gpu.totals.energy_j for gpu in snapshot.gpus] == [two_seconds_j] * 5
