"""Small builders for tests of job identity and terms."""

from dvfsd.base.instant import Instant
from dvfsd.gpu.records import Card
from dvfsd.jobs.records import Job, JobKind
from dvfsd.jobs.request import Allocation
from dvfsd.jobs.slurm.announcement import Announcement

# No card's device number is its index, as on many real boards.
CARDS = [Card(f"GPU-{index}", index, "V100", minor_number=minor) for index, minor in enumerate((2, 3, 1, 0))]
START_WALL_S = 1_800_000_000.0


def at(seconds):
    return Instant(seconds, START_WALL_S + seconds)


def slurm(job_id):
    return Job(job_id, JobKind.SLURM)


def process(pid):
    return Job(f"pid-{pid}-1", JobKind.PROCESS)


def announced(job_id, *indices, **details):
    gpus = Allocation(uuids=tuple(CARDS[index].uuid for index in indices))
    return Announcement(job_id, START_WALL_S, gpus, **details)


def requested(job_id, *indices, **details):
    return announced(job_id, *indices, **details).request()


def see(registry, jobs, seconds=0.0, *, index=0, busy=True):
    """Show the registry one GPU's processes, and return the jobs that it makes of them."""
    return registry.attribute(CARDS[index], None if jobs is None else tuple(jobs), seconds, busy=busy)


def pod_document(name="train-0", annotations=None, *, labels=None, namespace="team", **parts):
    """As the API server gives a running pod. The annotations' names are without their prefix."""
    metadata = {"uid": name, "name": name, "namespace": namespace, "resourceVersion": "1"}
    metadata["annotations"] = {f"dvfsd/{key}": text for key, text in (annotations or {}).items()}
    metadata["labels"] = labels or {}
    return {"metadata": metadata, "status": {"phase": "Running", "podIP": "192.0.2.7"}, **parts}
