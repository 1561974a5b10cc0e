"""The daemon's memory while it watches a full node's pods on a real API server, with the stand-in NVML.

Needs root, and what `make test-kubernetes` has unpacked. Exits 1 if the target is missed. Run it as:
tests/system/isolated .cache/kubernetes/buildah .venv/bin/python -m benchmarks.pod_watch
"""

import sys
from pathlib import Path

from benchmarks.node.rig import scratch_folder, standin_node, verdict
from testbed.daemon import running_daemon
from testbed.field import let_run
from testbed.kubernetes import NODE, running_cluster

GPUS = 8
PODS = 110  # The most that a kubelet runs by default.
PADDING = {"padding": "x" * 5000}  # `kubectl apply` records a copy, so each pod is over 10 kB.
CHANGES_PER_POD = 10
WARM_UP_S = 10
TARGET_MIB = 100


def peak_mib(daemon):
    return int(Path(f"/proc/{daemon.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def change_every_pod(cluster, daemon, mark):
    """The new value is a bad one, so that the log shows when the daemon has heard of each change."""
    cluster.kubectl("annotate", "pods", "--all", "--overwrite", f"dvfsd/tune={mark}")
    daemon.wait_until(lambda: daemon.log().count(mark) == PODS)


def main():
    with standin_node() as node, scratch_folder() as folder, running_cluster(folder) as cluster:
        for _ in range(GPUS):
            node.add("h100", "memory")
        for number in range(PODS):
            cluster.add_pod(f"pod-{number}", PADDING)

        with running_daemon(folder / "without", "mode: control\n") as daemon:
            let_run(daemon, WARM_UP_S)
            without_mib = peak_mib(daemon)

        config = f"mode: control\nkubernetes: {{watch: true, kubeconfig: {cluster.admin}}}\n"
        with running_daemon(folder / "with", config, env={"DVFSD_NODE_NAME": NODE}) as daemon:
            let_run(daemon, WARM_UP_S)
            for number in range(CHANGES_PER_POD):
                change_every_pod(cluster, daemon, f"change-{number}-of-all")
            with_mib = peak_mib(daemon)

    claim = f"peak RSS is under {TARGET_MIB} MiB: {with_mib:.1f} with the watch, {without_mib:.1f} without"
    sys.exit(not verdict(claim, with_mib < TARGET_MIB))


if __name__ == "__main__":
    main()
