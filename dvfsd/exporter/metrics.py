"""A snapshot in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import nlargest

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from dvfsd.engine.snapshot import GpuSnapshot, Snapshot
from dvfsd.exporter import catalogue
from dvfsd.exporter.catalogue import Metric, Subject

# This allows four jobs on each of 16 GPUs. Past it, the jobs that used the least energy get no series.
MAX_JOBS_SERVED = 64

Labels = Mapping[str, str]


def render(snapshot: Snapshot) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(snapshot))
    return generate_latest(registry)


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterable[Family]:
        node = self._snapshot
        gpus = [(_gpu_labels(gpu), gpu) for gpu in node.gpus]
        readings = [(labels, gpu.observation) for labels, gpu in gpus if gpu.up and gpu.observation]
        jobs = nlargest(MAX_JOBS_SERVED, node.jobs, key=lambda job: job.totals.energy_j)
        families = {
            family.name: family
            for family in (
                *_families(catalogue.NODE_METRICS, [({}, node)]),
                *_families(
                    catalogue.POWER_BUDGET_METRICS, [({"group": b.name}, b) for b in node.power_budgets]
                ),
                *_families(catalogue.GPU_METRICS, gpus),
                *_families(catalogue.READING_METRICS, readings),
                *_families(catalogue.JOB_METRICS, [({"job_id": job.job.id}, job) for job in jobs]),
                *_families(catalogue.SERVER_METRICS, [({"server": s.server.name}, s) for s in node.servers]),
            )
        }
        # A GPU that has never answered has no UUID yet, and must still raise the alarm.
        up = catalogue.GPU_UP.name
        for index in node.health.unopened_gpus:
            families[up].add_sample(up, {"gpu": str(index), "uuid": ""}, 0)
        return [family for family in families.values() if family.samples]


def _gpu_labels(gpu: GpuSnapshot) -> Labels:
    return {"gpu": str(gpu.terms.card.index), "uuid": gpu.terms.card.uuid}


def _families(
    metrics: Iterable[Metric[Subject]], subjects: Sequence[tuple[Labels, Subject]]
) -> Iterator[Family]:
    """One family for each metric, with samples for every subject.

    A metric reads either one value, or several values that each have extra labels. None gives no sample.
    """
    for metric in metrics:
        stem = metric.name.removesuffix("_total")
        family = Family(stem, metric.meaning, "gauge" if stem == metric.name else "counter")
        for labels, subject in subjects:
            found = metric.read(subject)
            for extra_labels, value in found if isinstance(found, Iterable) else [({}, found)]:
                if value is not None:
                    family.add_sample(metric.name, {**labels, **extra_labels}, value)
        yield family
