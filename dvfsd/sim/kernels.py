"""The simulator's own model of work: a roofline with a rounded knee, and power that follows voltage.

In a roofline, work is limited by the SMs below some clock, called the knee, and by memory or a link above it.
Each kind of work has a method `at`, which gives a card's power and counters while it runs at a given clock.
"""

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.gpu.records import Link
from dvfsd.sim.specs import CardSpec
from dvfsd.sim.work import Activity, blend

# This noise makes idle power move by 0.1% between readings, as an H100's does.
IDLE_RIPPLE = 0.0002
# A kernel that polls for a peer adds 17 W to an H100's 120 W.
SPIN_INTENSITY = 0.025


class Idle(Struct, frozen=True):
    """A process that holds a context and runs nothing."""

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        return Activity(power_w=spec.idle_w(sm_mhz), ripple=IDLE_RIPPLE)


class Spin(Struct, frozen=True):
    """A kernel that polls for a peer: wholly busy, with no traffic and no progress."""

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        core_w = spec.power.core_w * SPIN_INTENSITY * spec.voltage(sm_mhz) ** 2 * sm_mhz / spec.boost_mhz
        return Activity(
            power_w=spec.idle_w(sm_mhz) + core_w,
            busy=1.0,
            graphics=1.0,
            sm=0.18,
            occupancy=0.045,
            integer=0.008,
            ripple=IDLE_RIPPLE,
        )


IDLE = Idle()
SPIN = Spin()


class Kernel(Struct, frozen=True):
    """Work that needs both the SMs and something that a cap leaves alone: memory, or a link.

    Its counters are given at the boost clock.
    """

    knee: float  # The share of the boost clock at which the two take equally long.
    sharpness: float  # 1 when their times add; large when they overlap, so that the longer one decides.
    intensity: float  # A multiple of the card's core power.
    # These are shares of the card's peak: memory bandwidth, active SMs, resident warps, and then each pipe.
    dram: float = 0.0
    sm: float = 0.98
    occupancy: float = 0.5
    integer: float = 0.0
    tensor: float = 0.0
    fp64: float = 0.0
    fp32: float = 0.0
    fp16: float = 0.0
    link: Link = Link.PCIE  # PCIe stands in on a card that lacks it.
    link_share: float = 0.0  # The share of that link's capacity that it uses.
    busy: float = 1.0  # The rest of the time the card waits for the host.
    ripple: float = 0.001  # The relative size of the noise in its readings.

    def relative_time(self, clock_share: float) -> float:
        """Its time at this share of the boost clock, relative to its time at the boost clock."""
        # The time is the p-norm of the SMs' time (knee / clock) and the other time (1), with p = sharpness.
        at_clock = (self.knee / clock_share) ** self.sharpness + 1
        return float((at_clock / (self.knee**self.sharpness + 1)) ** (1 / self.sharpness))

    def flop_s(self, spec: CardSpec) -> float:
        """Its arithmetic at the boost clock. A pipe that the card lacks does none."""
        pipes = {"tensor": self.tensor, "fp16": self.fp16, "fp32": self.fp32, "fp64": self.fp64}
        return sum(pipes[pipe] * peak for pipe, peak in spec.flop_s.items())

    def bytes_s(self, spec: CardSpec) -> float:
        """What it moves at the boost clock: over its link if it uses one, else to and from memory."""
        return self.link_share * spec.links[self._link_on(spec)] or self.dram * spec.dram_bytes_s

    def _link_on(self, spec: CardSpec) -> Link:
        return self.link if self.link in spec.links else Link.PCIE

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        clock_share = sm_mhz / spec.boost_mhz
        speed = 1 / self.relative_time(clock_share)
        # The same operations fill a larger share of a slower clock's cycles.
        per_cycle = speed / clock_share
        link = self._link_on(spec)
        traffic = self.link_share * spec.links[link] * speed
        # Dynamic power goes with the square of the voltage, and with the rate of work.
        core_w = spec.power.core_w * self.intensity * spec.voltage(sm_mhz) ** 2
        running = Activity(
            speed=speed,
            power_w=spec.idle_w(sm_mhz) + (core_w + spec.power.dram_w * self.dram) * speed,
            busy=1.0,
            graphics=1.0 if self.sm else 0.0,
            sm=self.sm,
            occupancy=self.occupancy,
            dram=self.dram * speed,
            integer=min(self.integer * per_cycle, 1.0),
            tensor=min(self.tensor * per_cycle, 1.0),
            fp64=min(self.fp64 * per_cycle, 1.0),
            fp32=min(self.fp32 * per_cycle, 1.0),
            fp16=min(self.fp16 * per_cycle, 1.0),
            pcie_bytes_s=traffic if link is Link.PCIE else 0.0,
            nvlink_bytes_s=traffic if link is Link.NVLINK else 0.0,
            c2c_bytes_s=traffic if link is Link.C2C else 0.0,
            ripple=self.ripple,
        )
        # A lower clock lengthens the time that the kernel runs, but not the wait for the host.
        running_s = self.busy / speed
        return blend(running, IDLE.at(spec, sm_mhz), running_s / (running_s + 1 - self.busy))


# docs/how-it-works/simulator.md says where each one's numbers come from.
# The first three arguments are the knee, the sharpness and the intensity.
KERNELS = {
    "tensor": Kernel(2.0, 4, 1.3, dram=0.3, occupancy=0.14, integer=0.014, tensor=0.93, ripple=0.01),
    "fp16": Kernel(4.0, 4, 0.6, dram=0.001, occupancy=0.89, integer=0.012, fp16=0.97),
    "fp32": Kernel(1.46, 6, 0.74, dram=0.07, occupancy=0.12, integer=0.057, fp32=0.77),
    "fp64": Kernel(4.0, 4, 0.75, dram=0.001, occupancy=0.89, integer=0.012, fp64=0.97),
    "stream": Kernel(0.64, 20, 0.2, dram=0.9, occupancy=0.8, integer=0.057),
    "stencil": Kernel(0.72, 20, 0.4, dram=0.74, occupancy=0.87, integer=0.2, fp64=0.15),
    "training": Kernel(
        0.84, 4, 0.42, dram=0.55, sm=0.91, integer=0.22, tensor=0.12, fp32=0.03, busy=0.99, ripple=0.01
    ),
    "decode": Kernel(
        0.6, 4, 0.19, dram=0.69, sm=0.65, occupancy=0.09, integer=0.011, tensor=0.02, ripple=0.003
    ),
    "launches": Kernel(
        4.0, 4, 0.04, dram=0.014, sm=0.13, occupancy=0.02, integer=0.025, busy=0.36, ripple=0.02
    ),
    "host_transfer": Kernel(0.3, 12, 0.012, dram=0.016, sm=0, occupancy=0, link_share=0.9),
    "c2c_transfer": Kernel(0.3, 12, 0.012, dram=0.11, sm=0, occupancy=0, link=Link.C2C, link_share=0.85),
    "collective": Kernel(
        0.6,
        12,
        0.1,
        dram=0.2,
        sm=0.18,
        occupancy=0.05,
        integer=0.02,
        link=Link.NVLINK,
        link_share=0.8,
        ripple=0.01,
    ),
}


def ladder(spec: CardSpec, flop_per_byte: float) -> Kernel:
    """A memory stream with this much single-precision arithmetic on each byte.

    Calibration runs a ladder of these, from memory-bound to compute-bound.
    """
    stream, arithmetic = KERNELS["stream"], KERNELS["fp32"]
    # The balance is the time that the arithmetic takes over the time that the memory traffic takes.
    balance = flop_per_byte * stream.bytes_s(spec) / arithmetic.flop_s(spec)
    stream_share, arithmetic_share = min(1 / balance, 1), min(balance, 1)
    return replace(
        stream,
        knee=max(stream.knee, balance),
        intensity=max(stream.intensity * stream_share, arithmetic.intensity * arithmetic_share),
        dram=stream.dram * stream_share,
        fp32=arithmetic.fp32 * arithmetic_share,
    )
