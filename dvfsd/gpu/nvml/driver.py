"""Real GPUs, through NVML. No other module imports pynvml, and only NvmlControls calls a setter."""

import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import pynvml as nv
from msgspec import Struct
from msgspec.structs import replace

from dvfsd.errors import Fault
from dvfsd.gpu.nvml import facts
from dvfsd.gpu.nvml.errors import PASSING, Code, connect_error, fault_of, gpu_error
from dvfsd.records import Card, Counter, Gpm, Link, Sample, Traffic

T = TypeVar("T")
Handle = Any
Reader = Callable[[], Mapping[str, Any]]  # Gives some of a Sample's fields, by name.

MIB = 1 << 20
MIN_WINDOW_S = 0.1  # GPM answers a shorter window with success, zeros and NaN.
ALL_LINKS = 0xFFFFFFFF  # Without this scope, an NVLink field covers link 0 alone.
FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # By nvmlValueType_t.

# GPM's metric ids, from nvml.h. Those of a link are for sending, then receiving.
GPM_PERCENTS = {
    "graphics_pct": 1,
    "sm_pct": 2,
    "occupancy_pct": 3,
    "int_pct": 4,
    "tensor_pct": 5,
    "dram_pct": 10,
    "fp64_pct": 11,
    "fp32_pct": 12,
    "fp16_pct": 13,
}
GPM_LINKS = {Link.PCIE: (20, 21), Link.NVLINK: (61, 60), Link.C2C: (100, 101)}


class NvmlDriver:
    def __init__(self) -> None:
        self._session: object | None = None

    def connect(self) -> int:
        try:
            if self._session is None:
                nv.nvmlInit()
                self._session = object()
            return int(nv.nvmlDeviceGetCount())
        except nv.NVMLError as error:
            raise connect_error(error.value) from error

    def version(self) -> str:
        with suppress(nv.NVMLError):
            return str(nv.nvmlSystemGetDriverVersion())
        return "unknown"

    def open(self, index: int) -> "NvmlGpu":
        with _translated(f"open GPU {index}"):
            return NvmlGpu(self._device(index))

    def controls(self, index: int) -> "NvmlControls":
        with _translated(f"open GPU {index}"):
            return NvmlControls(self._device(index))

    def close(self) -> None:
        if self._session is not None:
            self._session = None
            with _translated("close the NVIDIA driver"):
                nv.nvmlShutdown()

    def _device(self, index: int) -> "_Device":
        session = self._session
        is_open = lambda: session is not None and session is self._session  # noqa: E731
        return _Device(index, nv.nvmlDeviceGetHandleByIndex(index), is_open)


class _Device(Struct, frozen=True):
    index: int
    handle: Handle
    is_open: Callable[[], bool]

    @contextmanager
    def calling(self, action: str) -> Iterator[Handle]:
        with _translated(f"{action} GPU {self.index}"):
            if not self.is_open():  # In a later session, the same handle could be another card's.
                raise nv.NVMLError(Code.UNINITIALIZED)
            yield self.handle


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except nv.NVMLError as error:
        raise gpu_error(error.value, action) from error


class NvmlControls:
    def __init__(self, device: _Device) -> None:
        self._calling = device.calling

    def lock_clocks(self, min_mhz: int, max_mhz: int) -> None:
        with self._calling("lock the clocks of") as handle:
            nv.nvmlDeviceSetGpuLockedClocks(handle, min_mhz, max_mhz)

    def unlock_clocks(self) -> None:
        with self._calling("unlock the clocks of") as handle:
            nv.nvmlDeviceResetGpuLockedClocks(handle)

    def application_clocks_mhz(self) -> tuple[int, int]:
        with self._calling("read the application clocks of") as handle:
            mem_mhz = nv.nvmlDeviceGetApplicationsClock(handle, nv.NVML_CLOCK_MEM)
            return mem_mhz, nv.nvmlDeviceGetApplicationsClock(handle, nv.NVML_CLOCK_GRAPHICS)

    def set_application_clocks(self, mem_mhz: int, sm_mhz: int) -> None:
        with self._calling("set the application clocks of") as handle:
            kinds = (nv.NVML_CLOCK_MEM, nv.NVML_CLOCK_GRAPHICS)
            defaults = [_fact(nv.nvmlDeviceGetDefaultApplicationsClock, handle, kind) for kind in kinds]
            if [mem_mhz, sm_mhz] == defaults:
                nv.nvmlDeviceResetApplicationsClocks(handle)  # Setting any clocks turns auto boost off.
            else:
                nv.nvmlDeviceSetApplicationsClocks(handle, mem_mhz, sm_mhz)

    def power_limit_w(self) -> float:
        with self._calling("read the power limit of") as handle:
            return float(nv.nvmlDeviceGetPowerManagementLimit(handle) / 1000)

    def set_power_limit(self, limit_w: float) -> None:
        with self._calling("set the power limit of") as handle:
            nv.nvmlDeviceSetPowerManagementLimit(handle, round(limit_w * 1000))


class NvmlGpu:
    def __init__(self, device: _Device) -> None:
        self._device = device
        card = _describe(device.index, device.handle)
        self._readers = _find_readers(device.handle, card.link_capacity_bytes_s.keys())
        self.card = replace(card, counters=frozenset(counter for counter, _ in self._readers))

    def read(self, counters: Set[Counter]) -> Sample:
        fields: dict[str, Any] = {}
        with self._device.calling("read") as handle:
            for counter, reader in self._readers:
                if counter in counters:
                    try:
                        fields.update(reader())
                    except nv.NVMLError as error:
                        _raise_if_gone(handle, error)
        return Sample(**fields)


def _raise_if_gone(handle: Handle, error: Any) -> None:
    """A healthy card can give "unknown error" for one counter, so that takes a second call to believe."""
    if error.value == Code.UNKNOWN:
        try:
            nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_SM)
            return
        except nv.NVMLError as second:
            error = second
    if fault_of(error.value) in (Fault.LOST, Fault.NO_DRIVER):
        raise error


def _fields(handle: Handle, *field_ids: int | tuple[int, int]) -> list[float]:
    """The call succeeds even when its entries fail, so each entry's own status is checked."""
    values = []
    for entry in nv.nvmlDeviceGetFieldValues(handle, field_ids):
        if status := entry.nvmlReturn:
            raise nv.NVMLError(status)
        if entry.valueType >= len(FIELD_MEMBERS):
            raise nv.NVMLError(Code.NOT_SUPPORTED)
        values.append(getattr(entry.value, FIELD_MEMBERS[entry.valueType]))
    return values


# What a card is.


def _fact(query: Callable[..., T], handle: Handle, *arguments: object) -> T | None:
    """None if the card will not say. A passing failure fails the whole opening, which is tried again."""
    try:
        return query(handle, *arguments)
    except UnicodeDecodeError:  # pynvml decodes whatever bytes the driver left in a name's buffer.
        return None
    except nv.NVMLError as error:
        if error.value in PASSING:
            raise
        _raise_if_gone(handle, error)
        return None


def _describe(index: int, handle: Handle) -> Card:
    uuid = nv.nvmlDeviceGetUUID(handle)
    architecture = _fact(nv.nvmlDeviceGetArchitecture, handle)
    board_id = _fact(nv.nvmlDeviceGetBoardId, handle)
    pci = _fact(nv.nvmlDeviceGetPciInfo, handle)
    pcie_gen = _fact(nv.nvmlDeviceGetMaxPcieLinkGeneration, handle)  # An idle link shifts down from this.
    pcie_width = _fact(nv.nvmlDeviceGetMaxPcieLinkWidth, handle)
    clocks_mhz = _fact(_supported_clocks_mhz, handle) or ()
    min_mw, max_mw = _fact(nv.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (0, 0)
    default_mw = _fact(nv.nvmlDeviceGetPowerManagementDefaultLimit, handle) or 0
    mig_mode, _pending = _fact(nv.nvmlDeviceGetMigMode, handle) or (0, 0)
    application_mhz = _fact(nv.nvmlDeviceGetApplicationsClock, handle, nv.NVML_CLOCK_GRAPHICS)
    levers, no_lever_reason = facts.expected_levers(
        facts.LeverFacts(
            architecture=architecture,
            brand=_fact(nv.nvmlDeviceGetBrand, handle),
            mig_enabled=bool(mig_mode),
            virtualization=_fact(nv.nvmlDeviceGetVirtualizationMode, handle),
            lists_clocks=bool(clocks_mhz),
            reads_application_clocks=bool(application_mhz),
            power_limit_adjustable=min_mw < max_mw,
        )
    )
    return Card(
        uuid=uuid,
        index=index,
        name=_fact(nv.nvmlDeviceGetName, handle) or "unknown",
        architecture=facts.ARCHITECTURES.get(architecture or 0, "unknown"),
        board="" if board_id is None else hex(board_id),
        pci_bus_id=pci.busId if pci else "",
        minor_number=_fact(nv.nvmlDeviceGetMinorNumber, handle),
        clocks_mhz=clocks_mhz,
        max_sm_mhz=_fact(nv.nvmlDeviceGetMaxClockInfo, handle, nv.NVML_CLOCK_SM) or None,
        default_sm_mhz=_fact(nv.nvmlDeviceGetDefaultApplicationsClock, handle, nv.NVML_CLOCK_GRAPHICS)
        or None,
        min_power_limit_w=min_mw / 1000 or None,
        max_power_limit_w=max_mw / 1000 or None,
        default_power_limit_w=default_mw / 1000 or None,
        pcie_gen=pcie_gen,
        pcie_width=pcie_width,
        link_capacity_bytes_s=_link_capacities(handle, facts.pcie_capacity_bytes_s(pcie_gen, pcie_width)),
        levers=levers,
        no_lever_reason=no_lever_reason,
    )


def _supported_clocks_mhz(handle: Handle) -> tuple[int, ...]:
    """Those that go with the top memory clock, at which a busy card runs."""
    memory_mhz = nv.nvmlDeviceGetSupportedMemoryClocks(handle)
    clocks_mhz = nv.nvmlDeviceGetSupportedGraphicsClocks(handle, max(memory_mhz)) if memory_mhz else ()
    return tuple(sorted(set(clocks_mhz)))


def _link_capacities(handle: Handle, pcie_bytes_s: float) -> dict[Link, float]:
    states = (_fact(nv.nvmlDeviceGetNvLinkState, handle, link) for link in range(nv.NVML_NVLINK_MAX_LINKS))
    [nvlink_mb_s] = _fact(_fields, handle, nv.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON) or [0.0]
    c2c_fields = (nv.NVML_FI_DEV_C2C_LINK_COUNT, nv.NVML_FI_DEV_C2C_LINK_GET_MAX_BW)
    c2c_links, c2c_mb_s = _fact(_fields, handle, *c2c_fields) or (0, 0)
    capacities = {
        Link.PCIE: pcie_bytes_s,
        Link.NVLINK: facts.nvlink_capacity_bytes_s(
            [bool(up) for up in states if up is not None], nvlink_mb_s
        ),
        Link.C2C: c2c_links * c2c_mb_s * 1e6,
    }
    return {link: capacity for link, capacity in capacities.items() if capacity}


# What a card is doing.


def _find_readers(handle: Handle, links: Set[Link]) -> list[tuple[Counter, Reader]]:
    readers: list[tuple[Counter, Reader]] = [
        (Counter.UTILIZATION, partial(_utilization, handle)),
        (Counter.CLOCKS, lambda: {"sm_mhz": nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_SM)}),
        (Counter.CLOCKS, lambda: {"mem_mhz": nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_MEM)}),
        (Counter.POWER, lambda: {"power_w": nv.nvmlDeviceGetPowerUsage(handle) / 1000}),
        (Counter.POWER, lambda: {"power_instant_w": _fields(handle, nv.NVML_FI_DEV_POWER_INSTANT)[0] / 1000}),
        (
            Counter.TEMPERATURE,
            lambda: {"temp_c": nv.nvmlDeviceGetTemperature(handle, nv.NVML_TEMPERATURE_GPU)},
        ),
        (Counter.POWER_LIMIT, lambda: {"power_limit_w": nv.nvmlDeviceGetPowerManagementLimit(handle) / 1000}),
        (Counter.PCIE, partial(_pcie, handle)),
    ]
    if Link.C2C not in links:  # A Grace Hopper module's counter includes its CPU, so power is integrated.
        readers.append(
            (Counter.ENERGY, lambda: {"energy_j": nv.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000})
        )
    readers = [(counter, reader) for counter, reader in readers if _supported(handle, reader)]

    # Drivers before 535 and 510 have only the second name of each pair.
    reasons = (nv.nvmlDeviceGetCurrentClocksEventReasons, nv.nvmlDeviceGetCurrentClocksThrottleReasons)
    compute = (nv.nvmlDeviceGetComputeRunningProcesses_v3, nv.nvmlDeviceGetComputeRunningProcesses_v2)
    graphics = (nv.nvmlDeviceGetGraphicsRunningProcesses_v3, nv.nvmlDeviceGetGraphicsRunningProcesses_v2)
    if reason_queries := _usable(handle, *reasons):
        readers.append((Counter.EVENT_REASONS, lambda: {"event_reasons": reason_queries[0]()}))
    if lists := _usable(handle, *compute)[:1]:
        lists += _usable(handle, *graphics)[:1]
        readers.append((Counter.PROCESSES, partial(_pids, lists)))
    if engines := _usable(handle, nv.nvmlDeviceGetDisplayActive, _encoder_pct, _decoder_pct):
        readers.append((Counter.MEDIA, lambda: {"media_active": any(engine() for engine in engines)}))
    if Link.NVLINK in links and _usable(handle, _nvlink_kib):
        readers.append((Counter.NVLINK, _NvlinkReader(handle)))
    if _usable(handle, _require_gpm):
        readers.append((Counter.GPM, _GpmReader(handle, links | {Link.PCIE})))
    return readers


def _supported(handle: Handle, query: Callable[[], object]) -> bool:
    """Only a plain "not supported" rules a counter out. After any other failure it will be tried again."""
    try:
        query()
    except nv.NVMLError as error:
        _raise_if_gone(handle, error)
        return fault_of(error.value) is not Fault.NOT_SUPPORTED
    return True


def _usable(handle: Handle, *queries: Callable[[Handle], Any]) -> list[Callable[[], Any]]:
    bound = (partial(query, handle) for query in queries)
    return [query for query in bound if _supported(handle, query)]


def _utilization(handle: Handle) -> dict[str, int]:
    rates = nv.nvmlDeviceGetUtilizationRates(handle)
    return {"util_gpu_pct": rates.gpu, "util_mem_pct": rates.memory}


def _pcie(handle: Handle) -> dict[str, Traffic]:
    tx_kb_s = nv.nvmlDeviceGetPcieThroughput(handle, nv.NVML_PCIE_UTIL_TX_BYTES)
    rx_kb_s = nv.nvmlDeviceGetPcieThroughput(handle, nv.NVML_PCIE_UTIL_RX_BYTES)
    return {"pcie": Traffic(tx_kb_s * 1e3, rx_kb_s * 1e3)}


def _pids(lists: list[Callable[[], Any]]) -> dict[str, tuple[int, ...]]:
    return {"pids": tuple(sorted({process.pid for processes in lists for process in processes()}))}


def _encoder_pct(handle: Handle) -> int:
    return int(nv.nvmlDeviceGetEncoderUtilization(handle)[0])


def _decoder_pct(handle: Handle) -> int:
    return int(nv.nvmlDeviceGetDecoderUtilization(handle)[0])


def _nvlink_kib(handle: Handle) -> list[float]:
    sent, received = nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX
    return _fields(handle, (sent, ALL_LINKS), (received, ALL_LINKS))


def _require_gpm(handle: Handle) -> None:
    if not nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
        raise nv.NVMLError(Code.NOT_SUPPORTED)


class _NvlinkReader:
    """Turns NVLink's running totals into rates."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._last_s = -math.inf
        self._last_kib: list[float] = []

    def __call__(self) -> dict[str, Traffic]:
        if time.monotonic() - self._last_s < MIN_WINDOW_S:
            return {}
        totals_kib, now_s = _nvlink_kib(self._handle), time.monotonic()
        moved_kib = [total - last for total, last in zip(totals_kib, self._last_kib, strict=False)]
        window_s = now_s - self._last_s
        self._last_s, self._last_kib = now_s, totals_kib
        if not moved_kib or min(moved_kib) < 0:  # The first read, or the totals started again.
            return {}
        return {"nvlink": Traffic(*(kib * 1024 / window_s for kib in moved_kib))}


class _GpmReader:
    """GPM works out rates between two samples, so two buffers take turns at being the older one."""

    def __init__(self, handle: Handle, links: Set[Link]) -> None:
        self._handle = handle
        self._last_s: float | None = None
        self._links = {link: ids for link, ids in GPM_LINKS.items() if link in links}
        ids = [*GPM_PERCENTS.values(), *(metric for pair in self._links.values() for metric in pair)]
        self._request = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(ids))
        self._metrics = dict(zip(ids, self._request.metrics, strict=False))
        for metric_id, metric in self._metrics.items():
            metric.metricId = metric_id
        self._older, self._newer = nv.nvmlGpmSampleAlloc(), nv.nvmlGpmSampleAlloc()
        weakref.finalize(self, _free_gpm_samples, self._older, self._newer).atexit = False

    def __call__(self) -> dict[str, Gpm]:
        last_s = self._last_s
        if last_s is not None and time.monotonic() - last_s < MIN_WINDOW_S:
            return {}
        self._last_s = None  # After a failure, start afresh rather than average over the gap.
        self._older, self._newer = self._newer, self._older
        nv.nvmlGpmSampleGet(self._handle, self._newer)
        self._last_s = time.monotonic()
        return {} if last_s is None else {"gpm": self._rates()}

    def _rates(self) -> Gpm:
        self._request.sample1, self._request.sample2 = self._older, self._newer
        nv.nvmlGpmMetricsGet(self._request)
        values = {
            metric_id: value
            for metric_id, metric in self._metrics.items()
            if not metric.nvmlReturn and math.isfinite(value := metric.value)
        }
        links = {
            link: Traffic(values[tx] * MIB, values[rx] * MIB)
            for link, (tx, rx) in self._links.items()
            if tx in values and rx in values
        }
        return Gpm(links=links, **{name: values.get(metric_id) for name, metric_id in GPM_PERCENTS.items()})


def _free_gpm_samples(*samples: object) -> None:
    for sample in samples:
        with suppress(nv.NVMLError):  # The driver may have been closed since.
            nv.nvmlGpmSampleFree(sample)
