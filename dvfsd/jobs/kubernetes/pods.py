"""The parts of a Pod that dvfsd reads, and the `Request` that says what the pod asks of dvfsd.

A run is a group of pods that work as one distributed job, such as the workers of a PyTorchJob.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dvfsd.jobs.kubernetes.annotations import read_choice
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Request

# The labels by which each controller marks the pods of one run. JobSet comes before Job, as it makes Jobs.
RUN_LABELS = {
    "LeaderWorkerSet": ("leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/group-index"),
    "PyTorchJob": ("training.kubeflow.org/job-name",),
    "RayCluster": ("ray.io/cluster",),
    "VolcanoJob": ("volcano.sh/job-name",),
    "JobSet": ("jobset.sigs.k8s.io/jobset-name",),
    "Job": ("job-name",),
}
# Of a Job's pods, only those with an index can be each other's ranks.
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
LEADER_NAME = "leaderworkerset.sigs.k8s.io/leader-name"  # Only workers have this annotation.


class _Metadata(Struct, frozen=True):
    uid: str
    name: str
    namespace: str
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}


class _Spec(Struct, frozen=True, rename="camel"):
    host_network: bool = False


class _Status(Struct, frozen=True, rename={"pod_ip": "podIP"}):
    phase: str = ""
    pod_ip: str = ""


class _Pod(Struct, frozen=True):
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


def pod_request(document: Mapping[str, Any]) -> Request:
    pod = msgspec.convert(document, _Pod)
    metadata, job = pod.metadata, Job(f"pod-{pod.metadata.uid}", JobKind.POD)
    kind, group = _run_of(metadata)
    leader = metadata.annotations.get(LEADER_NAME, "") if kind == "LeaderWorkerSet" else ""
    return Request(
        job=job,
        choice=read_choice(metadata.annotations, job.id, _address(pod.status), pod.spec.host_network),
        group=group,
        spans_nodes=COMPLETION_INDEX in metadata.annotations if kind == "Job" else bool(kind),
        namespace=metadata.namespace,
        pod=metadata.name,
        # A pod's author can write any annotation, so only a valid pod name is accepted.
        leader=leader if re.fullmatch(r"[a-z0-9.-]{1,253}", leader) else "",
        labels=metadata.labels,
    )


def led_by(worker: Request, leader: Request | None) -> Request:
    """Give a LeaderWorkerSet's worker its leader's latency target.

    A worker serves no metrics of its own, but its GPUs set the pace of its leader's replies.
    """
    if leader is None or leader.group != worker.group or leader.choice.server is None:
        return worker
    tune = leader.choice.tune if worker.choice.tune is None else worker.choice.tune
    server = replace(leader.choice.server, job_id=worker.job.id)
    return replace(worker, choice=replace(worker.choice, tune=tune, server=server))


def _address(status: _Status) -> IPv4Address | IPv6Address | None:
    """The pod's IP address, which can be trusted since only the kubelet writes it.

    It is None unless the pod runs, since one that has ended still lists an address that another may now have.
    """
    with suppress(ValueError):
        return ip_address(status.pod_ip) if status.phase == "Running" else None
    return None


def _run_of(pod: _Metadata) -> tuple[str, str]:
    """The kind of run that the pod is a part of, and a name for that run that no other in the cluster has."""
    for kind, keys in RUN_LABELS.items():
        if all(key in pod.labels for key in keys):
            return kind, "/".join([pod.namespace, kind, *(pod.labels[key] for key in keys)])
    return "", ""
