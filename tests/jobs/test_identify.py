import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from dvfsd.jobs import identify
from dvfsd.jobs.identify import Identifier
from dvfsd.jobs.records import Job, JobKind
from tests.support.jobs import slurm

UID = "0f5c1a9e-7b2d-4c3a-9e1f-5a6b7c8d9e0f"
UID_ = UID.replace("-", "_")
POD = Job(f"pod-{UID}", JobKind.POD)
SESSION = "0::/user.slice/user-1000.slice/session-4.scope"
NODE_ID = "9e" * 32
DELEGATED = "0::/user.slice/user-1000.slice/user@1000.service"


class Proc:
    """A /proc of made-up processes."""

    def __init__(self, root):
        self.root = root
        self.identify = Identifier(root)

    def add(self, pid, name, parent=1, *, cgroups=SESSION, tick=100, uid=1000, title=""):
        folder = self.root / str(pid)
        folder.mkdir(exist_ok=True)
        (folder / "stat").write_bytes(os.fsencode(f"{pid} ({name}) S {parent} {'0 ' * 17}{tick} 0 0\n"))
        (folder / "cgroup").write_text(f"{cgroups}\n")
        (folder / "status").write_text(f"Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
        (folder / "cmdline").write_text(f"{title}\0")

    def chain(self, first_pid, names, parent=1):
        for pid, name in enumerate(names, first_pid):
            self.add(pid, name, parent)
            parent = pid
        return parent


@pytest.fixture
def proc(tmp_path):
    return Proc(tmp_path)


@pytest.mark.parametrize(
    ("cgroups", "job"),
    [
        ("9:name=systemd:/system.slice/slurmd.service\n4:freezer:/slurm/uid_9/job_77/step_0", slurm("77")),
        ("3:cpu,cpuacct:/slurm_gpu_01/uid_9/job_77/step_batch/task_0\n0::/", slurm("77")),
        ("0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0", slurm("77")),
        ("0::/system.slice/gpu-01_slurmstepd.scope/job_77/step_extern/user/task_special", slurm("77")),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0", slurm("sEKNKTV3WPV500")),
        ("0::/slurm.slice/slurmstepd.scope/job_77/step_0/user/task_0", slurm("77")),
        ("0::/hpc.slice/hpc-jobs.slice/gpu01_slurmstepd.scope/job_77/step_0", slurm("77")),
        (f"5:memory:/kubepods/pod{UID}/3c1d", POD),
        (f"0::/kubepods/burstable/pod{UID}/3c1d", POD),
        (f"0::/kubepods.slice/kubepods-pod{UID_}.slice/cri-containerd-3c1d.scope", POD),
        (
            f"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{UID_}.slice/crio-3.scope",
            POD,
        ),
        # The kubelet uses systemd, and the runtime cgroupfs.
        (f"4:cpu:/system.slice/containerd.service/kubepods-burstable-pod{UID_}.slice:cri-containerd:3c", POD),
        (f"0::/system.slice/kubepods-pod{UID_}.slice:cri-containerd:3c", POD),
        (f"0::/kubepods-besteffort-pod{UID_}.slice/3c1d", POD),
        # The kubelet has a cgroupRoot.
        (f"0::/kubelet/kubepods/besteffort/pod{UID}/3c1d", POD),
        (f"0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{UID_}.slice/crio-3.scope", POD),
        # The node is a container.
        (f"7:pids:/system.slice/docker-{NODE_ID}.scope/kubelet/kubepods/burstable/pod{UID}/3c1d", POD),
        (f"7:pids:/docker/{NODE_ID}/docker/{NODE_ID}/kubelet/kubepods/pod{UID}/3c1d", POD),
        (f"0::/docker/{NODE_ID}/kubepods/besteffort/pod{UID}/3c1d", POD),
        (
            f"0::/machine.slice/libpod-{NODE_ID}.scope/container/kubelet.slice/kubelet-kubepods.slice"
            f"/kubelet-kubepods-pod{UID_}.slice/cri-containerd-3c1d.scope",
            POD,
        ),
        # dvfsd is in a pod itself.
        (f"0::/../../pod{UID}/3c1d", POD),
        (f"0::/../../../besteffort/pod{UID}/3c1d", POD),
        (f"0::/../../kubepods-burstable-pod{UID_}.slice/cri-containerd-3c1d.scope", POD),
        (f"0::/../../../kubepods-besteffort.slice/kubepods-besteffort-pod{UID_}.slice/crio-3.scope", POD),
        (f"0::/../kubepods-pod{UID_}.slice:cri-containerd:3c", POD),
        # The pod holds a cluster of its own.
        (f"0::/../kubepods-pod{UID_}.slice:cri-containerd:3c/kubepods/pod{'a' * 32}/4d", POD),
    ],
)
def test_every_cgroup_layout_names_its_job(proc, cgroups, job):
    proc.add(50, "python", cgroups=cgroups)
    assert proc.identify(50) == job


@pytest.mark.parametrize(
    "cgroups",
    [
        f"{DELEGATED}/system.slice/slurmstepd.scope/job_77/step_0",
        f"{DELEGATED}/slurm/uid_0/job_77/step_0",
        f"{DELEGATED}/x:1::/slurm/uid_0/job_77",
        f"{DELEGATED}/kubepods/pod{UID}/3c1d",
        f"0::/../../../../user.slice/user-1000.slice/user@1000.service/kubepods/pod{UID}/3c1d",
        f"{DELEGATED}/kubepods-pod{UID_}.slice:cri-containerd:3c",
        f"{DELEGATED}/system.slice/docker-{NODE_ID}.scope/kubelet/kubepods/pod{UID}/3c1d",
        "0::/system.slice/podman.service",
        "0::/system.slice/slurmstepd.scope/system",
        "0::/system.slice/slurmstepd.scope/job_77x",
    ],
)
def test_a_cgroup_that_only_looks_like_a_schedulers_is_a_plain_process(proc, cgroups):
    proc.add(50, "python", cgroups=cgroups)
    assert proc.identify(50) == Job("pid-50-100", JobKind.PROCESS)


@pytest.mark.parametrize(("uid", "kind"), [(0, JobKind.SLURM), (1000, JobKind.PROCESS)])
def test_only_roots_slurmstepd_names_a_job(proc, uid, kind):
    proc.add(10, "slurmstepd", uid=uid, title="slurmstepd: [77.batch]")
    job = proc.identify(proc.chain(11, ["bash", "python"], parent=10))
    assert (job.kind, job.id == "77") == (kind, uid == 0)


@pytest.mark.parametrize(
    ("above", "rank", "same_job"),
    [
        (["sshd", "bash", "torchrun"], ["python"], True),
        (["bash", "python"], ["python", "python"], True),
        (["bash", "mpirun"], ["bash", "lmp"], True),
        (["sshd", "orted"], ["sh", "sh", "python"], True),
        (["sshd", "bash"], ["python"], False),
        (["python", "sh"], ["python"], False),
        (["bash"], ["mpirun", "bash", "lmp"], False),
        (["systemd"], ["python"], False),
        (["supervisord"], ["python"], False),
        (["tmux: server"], ["python"], False),
        (["bash", "jupyter-lab"], ["python"], False),
        ([], ["python"], False),
    ],
)
def test_ranks_are_one_job_and_separate_commands_are_two(proc, above, rank, same_job):
    fork = proc.chain(10, above)
    first, second = (proc.identify(proc.chain(pid, rank, fork)) for pid in (20, 30))
    assert (first == second) is same_job


def test_a_cgroup_boundary_separates_the_children_of_an_unknown_manager(proc):
    proc.add(10, "site-agent")
    for pid in (11, 12):
        proc.add(pid, "python", 10, cgroups=f"0::/system.slice/docker-{pid}.scope")
    assert proc.identify(11) != proc.identify(12)


def test_a_reused_pid_is_a_new_job(proc):
    proc.add(50, "python", tick=100)
    before = proc.identify(50)
    proc.add(50, "python", tick=900)
    assert proc.identify(50) != before


def test_a_rank_stays_in_its_job_when_its_launcher_exits(proc):
    before = proc.identify(proc.chain(10, ["torchrun", "python"]))
    shutil.rmtree(proc.root / "10")
    proc.add(11, "python", parent=1)
    assert proc.identify(11) == before == Job("pid-10-100", JobKind.PROCESS)


def test_old_processes_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(identify, "CACHED_PROCESSES", 2)
    proc = Proc(tmp_path)
    for pid in (50, 51, 52):
        proc.add(pid, "python")
        proc.identify(pid)
    proc.add(50, "python", cgroups="0::/slurm/uid_9/job_77")
    assert proc.identify(50) == slurm("77")


@pytest.mark.parametrize("name", ["a) S 7 (b", "two\nlines", "\udcff\udcfe", ""])
def test_a_process_name_neither_confuses_nor_reaches_the_id(proc, name):
    proc.add(50, name)
    assert proc.identify(50).id == "pid-50-100"


def test_a_tree_with_a_loop_ends(proc):
    proc.add(50, "python", parent=51)
    proc.add(51, "python", parent=50)
    assert proc.identify(50).kind is JobKind.PROCESS


@pytest.mark.parametrize("pid", [0, -1, 2**32 - 1, 10**30])
def test_an_impossible_pid_has_no_job(pid):
    assert Identifier()(pid) is None


@contextmanager
def two_children(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as parent:
        try:
            yield [int(parent.stdout.readline()) for _ in range(2)]
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


def test_real_processes():
    identify = Identifier()
    if identify(os.getpid()).kind is not JobKind.PROCESS:
        pytest.skip("inside a Slurm job or a pod, every process is part of that")
    launcher = "from subprocess import Popen\nfor _ in 1, 2: print(Popen(['sleep', '60']).pid, flush=True)\n"
    with two_children([sys.executable, "-c", launcher + "import signal; signal.pause()"]) as ranks:
        assert identify(ranks[0]) == identify(ranks[1]) is not None
    with two_children(["sh", "-c", "sleep 60 & echo $!; sleep 60 & echo $!; wait"]) as commands:
        assert identify(commands[0]) != identify(commands[1])
    with subprocess.Popen(["true"]) as gone:
        pass
    assert identify(gone.pid) is None
