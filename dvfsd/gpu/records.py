"""What a GPU is, what it reports, and what can be set on it."""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct

# CUDA work runs a card's memory a few percent below the top clock. The next clock down is about half of it.
FULL_MEMORY_SHARE = 0.85


class Lever(str, Enum):
    """One of the driver's controls, by which dvfsd can lower a card's clock or power."""

    LOCKED_CLOCKS = "locked_clocks"
    APPLICATION_CLOCKS = "application_clocks"
    POWER_LIMIT = "power_limit"
    # This serves only deep idle, in which an idle card's memory and SM clocks are locked at their lowest. It
    # never tunes work, so it is not in `Card.levers`.
    MEMORY_LOCK = "memory_lock"
    NONE = "none"


class Link(str, Enum):
    PCIE = "pcie"
    NVLINK = "nvlink"
    C2C = "c2c"  # The CPU-GPU link of a Grace Hopper module.


class Counter(str, Enum):
    """A group of readings that a card may or may not have, and that is read as one."""

    UTILIZATION = "utilization"
    CLOCKS = "clocks"
    POWER = "power"
    EVENT_REASONS = "event_reasons"
    TEMPERATURE = "temperature"
    POWER_LIMIT = "power_limit"
    PROCESSES = "processes"
    PROCESS_USE = "process_use"  # Costs 2 ms of CPU.
    MEDIA = "media"  # Video engines and the display.
    ENERGY = "energy"  # Costs 4 to 7 ms of CPU.
    PCIE = "pcie"  # Blocks for 21 ms in each direction, and sees only that time.
    NVLINK = "nvlink"
    GPM = "gpm"  # Costs 2 to 4 ms of CPU, and needs over 100 ms between reads.


class Card(Struct, frozen=True):
    """What does not change about one physical GPU, found by reads alone."""

    uuid: str
    index: int
    name: str
    architecture: str = "unknown"  # In lower case: "volta", "hopper".
    board: str = ""  # Shared by the two GPUs of a Titan Z or K80, and by cards behind one PCIe switch.
    alone_on_board: bool = False  # True only when that is known.
    pci_bus_id: str = ""
    minor_number: int | None = None  # The N of /dev/nvidiaN.
    mig: bool = False  # It is divided into slices, which a scheduler numbers as GPUs of their own.
    simulated: bool = False
    counters: frozenset[Counter] = frozenset()
    clocks_mhz: tuple[int, ...] = ()  # Supported SM clocks, ascending. May be empty.
    max_sm_mhz: int | None = None
    default_sm_mhz: int | None = None  # The default application clock, which drivers from 590 do not give.
    boost_sm_mhz: int | None = None  # What a data-centre card holds under load when nothing restrains it.
    min_power_limit_w: float | None = None
    max_power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    pcie_gen: int | None = None
    pcie_width: int | None = None
    link_capacity_bytes_s: Mapping[Link, float] = {}  # In each direction.
    levers: tuple[Lever, ...] = ()  # Those that it should have, best first.
    no_lever_reason: str = ""  # Why it has none for its clock: MIG, vGPU, age.
    memory_range_mhz: tuple[int, int] | None = None  # Lowest and top, if it should take a memory lock.

    def is_full_memory_clock(self, mem_mhz: int | None) -> bool:
        """A lower clock means that the card rests by itself, or that somebody has locked its memory."""
        known = self.memory_range_mhz
        return bool(known and mem_mhz and mem_mhz >= FULL_MEMORY_SHARE * known[1])


class Traffic(Struct, frozen=True):
    tx_bytes_s: float
    rx_bytes_s: float


class Gpm(Struct, frozen=True):
    """The fine counters of Hopper and later cards, over the time since they were last read."""

    graphics_pct: float | None = None
    sm_pct: float | None = None
    occupancy_pct: float | None = None
    int_pct: float | None = None
    tensor_pct: float | None = None
    dram_pct: float | None = None
    fp64_pct: float | None = None
    fp32_pct: float | None = None
    fp16_pct: float | None = None
    links: Mapping[Link, Traffic] = {}


class PowerFeatures(Struct, frozen=True):
    """NVIDIA's own means of steering a Blackwell or later card, which dvfsd only shows."""

    profiles: tuple[str, ...] | None = None  # The workload power profiles in force.
    smoothing: bool | None = None


class Sample(Struct, frozen=True):
    """Readings as the driver gave them, unchecked."""

    util_gpu_pct: float | None = None
    util_mem_pct: float | None = None
    sm_mhz: int | None = None
    mem_mhz: int | None = None
    power_w: float | None = None  # A 1 s mean on most recent cards.
    power_instant_w: float | None = None
    event_reasons: int | None = None  # NVML's bit mask.
    temp_c: float | None = None
    # The limit that is enforced, which a management controller may set lower.
    power_limit_w: float | None = None
    requested_limit_w: float | None = None  # The limit that `nvidia-smi -pl` or dvfsd set.
    power_features: PowerFeatures = PowerFeatures()
    pids: tuple[int, ...] | None = None  # The processes that bring work, without those that only serve them.
    graphics: bool = False  # Whether some of the work, if there is any, may be graphics.
    # Graphics processes beside compute work. Only their use tells whether they work or merely hold memory.
    graphics_pids: tuple[int, ...] = ()
    use_pct: Mapping[int, float] | None = None  # By pid, its mean utilization since this was last read.
    media_active: bool | None = None  # Encoding, decoding or driving a display.
    energy_j: float | None = None  # The energy used since the driver loaded.
    pcie: Traffic | None = None
    nvlink: Traffic | None = None  # Over the time since it was last read.
    gpm: Gpm | None = None


class Setting(Struct, frozen=True):
    """What dvfsd imposes on one GPU. None leaves that side as it was found."""

    cap_mhz: int | None = None  # A ceiling on the SM clock.
    power_limit_w: float | None = None
    memory_mhz: int | None = None  # Set only in deep idle, and then together with a cap.


FULL_SPEED = Setting()
