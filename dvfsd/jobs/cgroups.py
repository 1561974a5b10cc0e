"""The Slurm job or Kubernetes pod that a process's control groups name."""

import re

from dvfsd.jobs.records import Job, JobKind

# This matches a container that root started and that is itself a node, as in kind, k3d and minikube. A user's
# container lies in user.slice, and does not match.
_NODE_CONTAINER = (
    r"/docker/[0-9a-f]{64}|/libpod_parent/libpod-[0-9a-f]{64}"
    r"|/(?:system|machine)\.slice/(?:docker|libpod|nerdctl)-[0-9a-f]{64}\.scope(?:/container)?"
)
# This matches the groups between the root and a pod. Only root can create a group in any of them.
_ABOVE_POD = (
    r"(?:/\.\.)*"  # If dvfsd is in a container, paths start at its own group and climb out of it.
    rf"(?:{_NODE_CONTAINER}){{0,2}}"  # Under cgroup v1, kind repeats the container's path inside it.
    r"(?:/[^/\n]+)??"  # The kubelet's cgroupRoot, or system.slice.
    r"(?:/[^/@\n]+\.service)?"  # A runtime's own service. One with an @ may be a user's.
    r"(?:/kubepods|/burstable|/besteffort|/[\w-]*kubepods(?:-[a-z]+)?\.slice)*"
)

# Each pattern starts at the root of the hierarchy, where only root can create a group. A user can make a
# "job_7" in a subtree delegated to them, and must not get job 7's budget or add to its account.
_LAYOUTS = (
    (JobKind.SLURM, r"/slurm(?:_[^/]+)?/uid_\d+/job_(\d+)"),
    # From Slurm 25.11, CgroupSlice may name any slice. Only root makes slices above the first service.
    # From Slurm 26.05 the name is the job's opaque SLUID, which only its prolog can tie to its number.
    (JobKind.SLURM, r"(?:/[^/\n]+\.slice)+/(?:[^/]+_)?slurmstepd\.scope/(?:job_(\d+)|(s[0-9A-Za-z]{13}))"),
    # A pod's group is "podUID" under the kubelet's cgroupfs driver, and "kubepods-QOS-podUID.slice" under its
    # systemd driver. A runtime with the other driver takes that name as it stands, and may add
    # ":RUNTIME:CONTAINER" to it.
    (
        JobKind.POD,
        rf"{_ABOVE_POD}/(?:[\w-]*kubepods-(?:[a-z]+-)?)?pod([0-9a-f_-]{{32,36}})(?:\.slice[^/\n]*)?",
    ),
)
_PATTERNS = [(kind, re.compile(rf"^\d+:[^:\n]*:{path}(?:/|$)", re.M | re.A)) for kind, path in _LAYOUTS]


def job_in_cgroups(listing: str) -> Job | None:
    """Read the text of /proc/PID/cgroup, which has one line for each hierarchy."""
    for kind, pattern in _PATTERNS:
        if found := pattern.search(listing):
            name = next(filter(None, found.groups()))
            return Job(name if kind is JobKind.SLURM else f"pod-{name.replace('_', '-')}", kind)
    return None
