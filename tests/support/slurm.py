"""A real two-node Slurm cluster in private namespaces, with dvfsd's prolog and epilog installed."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from dvfsd.admin import install
from testbed.daemon import CHECKOUT, PATIENCE_S, wait_until
from testbed.needs import need, need_program, need_root
from tests.support.pids import pids_running

PACKAGES = CHECKOUT / ".cache/slurm"
NAMESPACES = ("--mount", "--net", "--pid", "--uts")
NODES = ("node1", "node2")

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu
PrologFlags=Alloc
Prolog={folder}/prolog
Epilog={folder}/epilog
NodeName=node1 NodeHostname=localhost Port=7001 CPUs=4 Gres=gpu:3
NodeName=node2 NodeHostname=localhost Port=7002 CPUs=4 Gres=gpu:3
PartitionName=main Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL
"""
GRES_CONF = "Name=gpu File=/run/gpus/nvidia[1-3]\n"  # The first device is not Slurm's.

# A site's own script, which runs dvfsd's for the node that it is on.
HOOK = """\
#!/bin/sh
node={folder}/$SLURMD_NODENAME
DVFSD_RUNTIME_DIR=$node/run exec $node/etc/dvfsd/slurm/{name}
"""


class Cluster:
    def __init__(self, folder, unshare):
        self.folder = folder
        children = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children")
        self._init_pid = wait_until(children.read_text).strip()
        wait_until(lambda: (folder / "munge.key").exists(), describe=self.logs)
        self.wait_until_idle()

    def logs(self):
        return "\n".join(log.read_text()[-1500:] for log in self.folder.rglob("*.log"))

    def run(self, *command):
        return subprocess.run(
            ["nsenter", "--target", self._init_pid, *NAMESPACES, f"--wd={self.folder}", *command],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": str(self.folder / "slurm.conf")},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def wait_until_idle(self):
        """Idle also means that every epilog has ended, and that none has drained its node."""
        wait_until(
            lambda: self.run("sinfo", "-h", "-pmain", "-o%D %t").stdout == "2 idle\n", describe=self.logs
        )

    def submit(self, *options, nodes=1):
        """Start a job with one GPU and one process on each node. Returns its number and their pids."""
        marker = f"600.{time.monotonic_ns()}"
        where = f"--nodelist={','.join(NODES[:nodes])}"
        submitted = self.run(
            "sbatch", "--parsable", "--gres=gpu:1", where, *options, f"--wrap=srun sleep {marker}"
        )
        assert submitted.returncode == 0, submitted.stderr
        wait_until(lambda: len(pids_running("/usr/bin/sleep", marker)) == nodes, describe=self.logs)
        return submitted.stdout.strip(), pids_running("/usr/bin/sleep", marker)

    def cancel_all(self):
        self.run("scancel", "--user=root")
        self.wait_until_idle()


@contextmanager
def running_cluster(folder):
    """Each node's dvfsd is to run from `folder / node`, as testbed.daemon lays that out."""
    need_root()
    need(PACKAGES.is_dir(), "needs Slurm: run .ci/unpack-tools on Debian 12")
    need_program("ip")
    unshare = [need_program("unshare"), *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    need(subprocess.run([*unshare, "true"]).returncode == 0, "needs to create namespaces")

    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "gres.conf").write_text(GRES_CONF)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for name in ("prolog", "epilog"):
        (folder / name).write_text(HOOK.format(folder=folder, name=name))
        (folder / name).chmod(0o755)
    for node in NODES:
        install.write_files(folder / node, folder / node / "config.yaml", Path("/state"))

    command = [*unshare, CHECKOUT / "tests/system/slurm-cluster", folder, PACKAGES]
    environ = {"PATH": f"/usr/sbin:/sbin:{os.defpath}"}
    with (
        (folder / "slurm.log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environ) as process,
    ):
        try:
            yield Cluster(folder, process)
        finally:
            process.kill()
