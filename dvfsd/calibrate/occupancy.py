"""Whether anything else is using a GPU that is to be measured."""

from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Counter


def occupant(gpu: Gpu) -> str:
    """A clause on why the GPU cannot be taken for empty, or an empty string if it can."""
    sample = gpu.read({Counter.PROCESSES, Counter.UTILIZATION, Counter.MEDIA})
    if sample.pids:
        return f"it is in use by process {', '.join(map(str, sample.pids))}"
    if sample.util_gpu_pct or sample.media_active:
        return "it is in use by a display, or by a process that is hidden from here"
    return "its processes cannot be listed" if sample.pids is None else ""
