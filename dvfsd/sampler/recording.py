"""Reading every counter at every poll, for a trace: a CSV file of readings that can be replayed later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from dvfsd.base.errors import GpuError
from dvfsd.base.ticks import ticks
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Counter, Sample
from dvfsd.sampler.sampler import POLL_S
from dvfsd.trace.columns import trace_row

Rows = list[dict[str, object]]
Caps = Mapping[str | None, int | None]  # Each GPU's cap in MHz, by UUID.


def poll_rows(
    gpus: Sequence[Gpu],
    seconds: float,
    now_s: Callable[[], float],
    sleep: Callable[[float], None],
    ask_caps: Callable[[], Caps | None],
) -> Iterator[Rows]:
    """A row for each GPU at each poll. While `ask_caps` has no answer, its last one stands."""
    caps: Caps = {}
    # Each GPU gets a thread, since its PCIe counters block for 42 ms.
    with ThreadPoolExecutor(len(gpus)) as pool:
        # The first poll is at once, so the last is one period before the end.
        for t_s in ticks(now_s, sleep, POLL_S, seconds - POLL_S):
            if (answer := ask_caps()) is not None:
                caps = answer
            samples = zip(gpus, pool.map(_read, gpus), strict=True)
            yield [trace_row(t_s, gpu.card, sample, caps.get(gpu.card.uuid)) for gpu, sample in samples]


def _read(gpu: Gpu) -> Sample:
    """Read all of a GPU's counters. A GPU that is gone gives an empty sample, so that the others carry on."""
    try:
        return gpu.read(gpu.card.counters - {Counter.PROCESS_USE})  # A trace names no process.
    except GpuError:
        return Sample()
