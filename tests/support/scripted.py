"""A GPU whose readings a test writes itself, under a sampler in made-up time."""

import collections

from msgspec.structs import replace

from dvfsd.gpu.records import FULL_SPEED, Card, Counter, Gpm, Link, Sample, Traffic
from dvfsd.jobs.records import Job, JobKind
from dvfsd.sampler.sampler import POLL_S, Sampler

PCIE_BYTES_S = 64e9
NVLINK_BYTES_S = 450e9
FINE = Card(
    uuid="GPU-0",
    index=0,
    name="Scripted",
    architecture="hopper",
    counters=frozenset(Counter),
    max_sm_mhz=2000,
    max_power_limit_w=700,
    default_power_limit_w=700,
    link_capacity_bytes_s={Link.PCIE: PCIE_BYTES_S, Link.NVLINK: NVLINK_BYTES_S},
)
COARSE = replace(FINE, architecture="volta", counters=FINE.counters - {Counter.GPM})

FIELDS = {
    Counter.UTILIZATION: ("util_gpu_pct", "util_mem_pct"),
    Counter.CLOCKS: ("sm_mhz", "mem_mhz"),
    Counter.POWER: ("power_w", "power_instant_w"),
    Counter.EVENT_REASONS: ("event_reasons",),
    Counter.TEMPERATURE: ("temp_c",),
    Counter.POWER_LIMIT: ("power_limit_w", "requested_limit_w"),
    Counter.PROCESSES: ("pids", "graphics", "graphics_pids"),
    Counter.PROCESS_USE: ("use_pct",),
    Counter.MEDIA: ("media_active",),
    Counter.ENERGY: ("energy_j",),
    Counter.PCIE: ("pcie",),
    Counter.NVLINK: ("nvlink",),
    Counter.GPM: ("gpm",),
}


def work(*, watts, busy=100, sms=98, dram=0, pipe=0, pcie=0.0, nvlink=0.0, mhz=2000, **fields):
    """Counters that agree with each other. `pcie` and `nvlink` are shares of capacity."""
    links = {Link.PCIE: Traffic(0, pcie * PCIE_BYTES_S), Link.NVLINK: Traffic(nvlink * NVLINK_BYTES_S, 0)}
    sample = Sample(
        util_gpu_pct=busy,
        util_mem_pct=min(100, round(1.28 * dram)),
        sm_mhz=mhz,
        power_w=watts,
        power_instant_w=watts,
        event_reasons=0,
        temp_c=50,
        power_limit_w=700,
        pids=(100,),
        media_active=False,
        pcie=links[Link.PCIE],
        nvlink=links[Link.NVLINK],
        gpm=Gpm(graphics_pct=busy if sms else 0, sm_pct=sms, dram_pct=dram, fp32_pct=pipe, links=links),
    )
    return replace(sample, **fields)


IDLE = work(watts=120, busy=0, sms=0)
GEMM = work(watts=690, dram=26, pipe=93)
STREAM = work(watts=500, dram=90, pipe=5)
TRANSFER = work(watts=133, sms=0, dram=2, pcie=0.9)
SPIN = work(watts=137, sms=18)


def identify(pid):
    return Job(f"job-{pid // 100}", JobKind.PROCESS) if pid >= 100 else None


class Script:
    def __init__(self, card=FINE, poll_s=POLL_S):
        self.poll_s = poll_s
        self.card = card
        self.reads = collections.Counter()
        self.polls = 0
        self._sample = Sample()
        self._sampler = Sampler(self, identify)

    @property
    def now_s(self):
        return self.polls * self.poll_s

    def read(self, counters):
        assert counters <= self.card.counters
        self.reads.update(counters)
        return Sample(**{name: getattr(self._sample, name) for each in counters for name in FIELDS[each]})

    def run(self, sample, seconds=4.0, setting=FULL_SPEED, set_at_s=None):
        """Poll for this long. `sample` may be a function of the time."""
        observations = []
        for _ in range(round(seconds / self.poll_s)):
            self.polls += 1
            self._sample = sample(self.now_s) if callable(sample) else sample
            observations.append(self._sampler.poll(self.now_s, setting, set_at_s))
        return observations
