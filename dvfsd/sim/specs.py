"""The simulated card models. docs/how-it-works/simulator.md says which numbers are fitted or assumed."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.gpu.records import Counter, Gpm, Lever, Link

GPM_METRICS = frozenset(Gpm.__struct_fields__) - {"links"}
_ALL_COUNTERS = frozenset(Counter)
_PCIE_3 = 15.75e9  # Sixteen lanes of PCIe 3.0 carry this many bytes a second in each direction.


class PowerModel(Struct, frozen=True):
    """What a card draws. Voltage is at its lowest up to `knee_mhz`, then rises in a line with the clock."""

    knee_mhz: float
    floor_voltage: float  # As a share of the voltage at the boost clock.
    empty_w: float  # What it draws with no process.
    idle_w: float  # With a context, at the boost clock.
    core_w: float  # What the SMs add at the boost clock. Each kernel draws a multiple of this, its intensity.
    dram_w: float  # Added by traffic at peak bandwidth.
    memory_w: float = 0.0  # The part of `empty_w` that goes when the memory drops to its lowest clock.


class CardSpec(Struct, frozen=True):
    name: str
    architecture: str
    clocks_mhz: tuple[int, ...]
    boost_mhz: int  # Held under load with no cap. On a GeForce card it lies below the listed maximum.
    mem_mhz: int
    power: PowerModel
    min_limit_w: float
    limit_w: float
    links: Mapping[Link, float]  # Bytes a second in each direction.
    dram_bytes_s: float
    flop_s: Mapping[str, float]  # By pipe, at the boost clock.
    pcie_gen: int = 3
    lowest_mem_mhz: int | None = None  # None if the card takes no memory lock. An unused card rests there.
    counters: frozenset[Counter] = _ALL_COUNTERS - {Counter.GPM}
    gpm_metrics: frozenset[str] = GPM_METRICS
    levers: tuple[Lever, ...] = (Lever.LOCKED_CLOCKS, Lever.APPLICATION_CLOCKS, Lever.POWER_LIMIT)
    refresh_s: float = 0.2  # The time between updates of the utilization counters.
    # utilization.memory divided by the share of peak bandwidth. None if the card does not report it.
    memory_gain: float | None = 1.28
    averages_power: bool = False  # Power is a 1 s mean, with the instantaneous value beside it.
    power_scale: float = 1.0  # This factor on its power sets one card apart from others of its model.
    # At its default power limit, the card is this much warmer than the inlet air.
    full_load_rise_c: float = 40.0

    def voltage(self, sm_mhz: float) -> float:
        power = self.power
        rise = max(sm_mhz - power.knee_mhz, 0) / (self.boost_mhz - power.knee_mhz)
        return power.floor_voltage + (1 - power.floor_voltage) * rise

    def idle_w(self, sm_mhz: float) -> float:
        """What a card draws while a process holds a context and runs nothing."""
        power = self.power
        floor = power.floor_voltage**2
        rise = (self.voltage(sm_mhz) ** 2 - floor) / (1 - floor)
        return power.empty_w + (power.idle_w - power.empty_w) * rise


def clock_ladder(low_mhz: int, top_mhz: int, step_mhz: float) -> tuple[int, ...]:
    steps = int((top_mhz - low_mhz) / step_mhz)
    return tuple(int(top_mhz - step * step_mhz) for step in range(steps, -1, -1))


V100 = CardSpec(
    name="Tesla V100-SXM3-32GB",
    architecture="volta",
    clocks_mhz=clock_ladder(135, 1530, 7.5),
    boost_mhz=1530,
    mem_mhz=877,
    power=PowerModel(knee_mhz=1000, floor_voltage=0.82, empty_w=30, idle_w=55, core_w=240, dram_w=60),
    min_limit_w=100,
    limit_w=350,
    links={Link.PCIE: _PCIE_3, Link.NVLINK: 150e9},
    dram_bytes_s=900e9,
    flop_s={"tensor": 125e12, "fp16": 31.4e12, "fp32": 15.7e12, "fp64": 7.8e12},
)
A100 = CardSpec(
    name="NVIDIA A100-SXM4-80GB",
    architecture="ampere",
    clocks_mhz=clock_ladder(210, 1410, 15),
    boost_mhz=1410,
    mem_mhz=1593,
    power=PowerModel(knee_mhz=1125, floor_voltage=0.86, empty_w=46, idle_w=67, core_w=320, dram_w=80),
    min_limit_w=100,
    limit_w=400,
    links={Link.PCIE: 2 * _PCIE_3, Link.NVLINK: 300e9},
    dram_bytes_s=2039e9,
    flop_s={"tensor": 312e12, "fp16": 78e12, "fp32": 19.5e12, "fp64": 9.7e12},
    pcie_gen=4,
)
H100 = CardSpec(
    name="NVIDIA H100 80GB HBM3",
    architecture="hopper",
    clocks_mhz=clock_ladder(345, 1980, 15),
    boost_mhz=1980,
    mem_mhz=2619,
    power=PowerModel(knee_mhz=1080, floor_voltage=0.82, empty_w=72, idle_w=120, core_w=720, dram_w=270),
    min_limit_w=200,
    limit_w=700,
    links={Link.PCIE: 4 * _PCIE_3, Link.NVLINK: 450e9},
    dram_bytes_s=3350e9,
    flop_s={"tensor": 1070e12, "fp16": 134e12, "fp32": 67e12, "fp64": 33.5e12},
    pcie_gen=5,
    counters=_ALL_COUNTERS,
    averages_power=True,
    full_load_rise_c=31,
)
L40S = CardSpec(
    name="NVIDIA L40S",
    architecture="ada",
    clocks_mhz=clock_ladder(210, 2520, 15),
    boost_mhz=2520,
    mem_mhz=9001,
    lowest_mem_mhz=405,
    power=PowerModel(
        knee_mhz=1500, floor_voltage=0.82, empty_w=61, idle_w=105, core_w=230, dram_w=110, memory_w=26
    ),
    min_limit_w=100,
    limit_w=350,
    links={Link.PCIE: 2 * _PCIE_3},
    dram_bytes_s=864e9,
    flop_s={"tensor": 362e12, "fp16": 91.6e12, "fp32": 91.6e12, "fp64": 1.4e12},
    pcie_gen=4,
    counters=_ALL_COUNTERS - {Counter.GPM, Counter.NVLINK},
    averages_power=True,
)
RTX_8000 = CardSpec(
    name="Quadro RTX 8000",
    architecture="turing",
    clocks_mhz=clock_ladder(300, 2100, 15),
    boost_mhz=1710,
    mem_mhz=6500,
    power=PowerModel(knee_mhz=1350, floor_voltage=0.97, empty_w=25, idle_w=60, core_w=170, dram_w=50),
    min_limit_w=100,
    limit_w=260,
    links={Link.PCIE: _PCIE_3},
    dram_bytes_s=624e9,
    flop_s={"tensor": 126e12, "fp16": 31.5e12, "fp32": 15.8e12, "fp64": 0.49e12},
    counters=_ALL_COUNTERS - {Counter.GPM, Counter.NVLINK},
    levers=(Lever.LOCKED_CLOCKS, Lever.POWER_LIMIT),
)
TITAN_V = replace(
    V100,
    name="NVIDIA TITAN V",
    clocks_mhz=clock_ladder(135, 1912, 7.5),
    boost_mhz=1537,
    mem_mhz=850,
    limit_w=250,
    links=RTX_8000.links,
    dram_bytes_s=653e9,
    counters=RTX_8000.counters,
    levers=RTX_8000.levers,
)
GTX_1080_TI = CardSpec(
    name="NVIDIA GeForce GTX 1080 Ti",
    architecture="pascal",
    clocks_mhz=clock_ladder(139, 1911, 12.5),
    boost_mhz=1861,
    mem_mhz=5005,
    power=PowerModel(knee_mhz=1300, floor_voltage=0.82, empty_w=15, idle_w=60, core_w=170, dram_w=70),
    min_limit_w=125,
    limit_w=250,
    links={Link.PCIE: _PCIE_3},
    dram_bytes_s=440e9,
    flop_s={"fp16": 0.21e12, "fp32": 13.3e12, "fp64": 0.42e12},
    counters=RTX_8000.counters - {Counter.ENERGY},
    levers=(Lever.POWER_LIMIT,),
)
