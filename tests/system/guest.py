"""What the steps in the virtual machine share. Each step that holds prints "passed: NAME" to the console."""

import grp
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from testbed.standin import Standin

PATIENCE_S = 240  # The machine is emulated.
CONFIG_FILE = Path("/etc/dvfsd/config.yaml")
VENV = Path("/opt/my dvfsd 100%")  # Awkward for a unit file.
VENV_DVFSD = (VENV / "bin/python", "-m", "dvfsd")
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


def as_member():
    """The options that run a command as an ordinary user in the group."""
    return {"user": NOBODY, "group": NOBODY, "extra_groups": [grp.getgrnam("dvfsd").gr_gid]}


@contextmanager
def slurm_job(gpu, job_id):
    """An ordinary user's process on the card, in the cgroup that Slurm would give it."""
    cgroup = Path(f"/sys/fs/cgroup/system.slice/slurmstepd.scope/job_{job_id}")
    with subprocess.Popen(["sleep", "infinity"], user=NOBODY, group=NOBODY) as job:
        try:
            cgroup.mkdir(parents=True)
            (cgroup / "cgroup.procs").write_text(str(job.pid))
            gpu.run("memory", pids=[job.pid])
            yield
        finally:
            job.kill()
    gpu.run("memory")


def take(steps):
    # Under /dev, like the real device files, so that the unit is tested with its sandbox as shipped.
    node = Standin.create(Path("/dev/shm/standin"), Path("/opt/standin"))
    for _ in range(2):
        node.add("v100", work="memory")
    os.environ.update(node.env)
    run("systemctl", "set-environment", *map("=".join, node.env.items()))
    run("mount", "-o", "remount,hidepid=2,gid=4", "/proc")  # As clusters do, to hide jobs from each other.
    try:
        for step in steps:
            step(node)
            print(f"passed: {step.__name__}", flush=True)
    finally:
        print(journal(), flush=True)
