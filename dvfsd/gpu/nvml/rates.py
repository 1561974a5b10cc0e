"""The counters that give a rate over the time between two reads: GPM and NVLink.

GPM is NVML's GPU Performance Monitoring, which shows the activity of each pipe, the memory and the links.
"""

import math
import time
import weakref
from collections.abc import Sequence, Set
from contextlib import suppress
from itertools import chain

import pynvml as nv

from dvfsd.gpu.nvml.calls import Handle, field_values
from dvfsd.gpu.nvml.errors import Code
from dvfsd.gpu.records import Gpm, Link, Traffic

MIB = 1 << 20
MIN_WINDOW_S = 0.1  # GPM answers a shorter window with success, zeros and NaN.
ALL_LINKS = 0xFFFFFFFF  # Without this scope, an NVLink field covers link 0 alone.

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


def nvlink_kib(handle: Handle) -> list[float]:
    sent, received = nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX
    return field_values(handle, (sent, ALL_LINKS), (received, ALL_LINKS))


def require_gpm(handle: Handle) -> None:
    if not nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
        raise nv.NVMLError(Code.NOT_SUPPORTED)


class NvlinkReader:
    """Turns NVLink's running totals into rates."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._last_s = -math.inf
        self._last_kib: list[float] = []

    def __call__(self) -> dict[str, Traffic]:
        if time.monotonic() - self._last_s < MIN_WINDOW_S:
            return {}
        totals_kib, now_s = nvlink_kib(self._handle), time.monotonic()
        moved_kib = [total - last for total, last in zip(totals_kib, self._last_kib, strict=False)]
        window_s = now_s - self._last_s
        self._last_s, self._last_kib = now_s, totals_kib
        if not moved_kib or min(moved_kib) < 0:  # This is the first read, or the totals have restarted.
            return {}
        return {"nvlink": Traffic(*(kib * 1024 / window_s for kib in moved_kib))}


class GpmReader:
    """GPM works out rates between two samples, so two buffers take turns at being the older one."""

    def __init__(self, handle: Handle, links: Set[Link]) -> None:
        self._handle = handle
        self._last_s: float | None = None
        self._links = {link: ids for link, ids in GPM_LINKS.items() if link in links}
        self._request = _GpmRequest([*GPM_PERCENTS.values(), *chain(*self._links.values())])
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
        values = self._values()
        links = {
            link: Traffic(values[tx] * MIB, values[rx] * MIB)
            for link, (tx, rx) in self._links.items()
            if tx in values and rx in values
        }
        return Gpm(links=links, **{name: values.get(metric_id) for name, metric_id in GPM_PERCENTS.items()})

    def _values(self) -> dict[int, float]:
        try:
            return self._request.ask(self._older, self._newer)
        except nv.NVMLError as error:
            # One unknown id may fail the whole request. Drivers before version 575 lack the C2C ids.
            refused = error.value in (Code.INVALID_ARGUMENT, Code.NOT_SUPPORTED)
            if not (refused and (known := list(filter(self._is_known, self._request.metrics)))):
                raise
        # From now on, only the ids that the driver accepts one by one are asked for.
        self._request = _GpmRequest(known)
        return self._request.ask(self._older, self._newer)

    def _is_known(self, metric_id: int) -> bool:
        with suppress(nv.NVMLError):
            _GpmRequest([metric_id]).ask(self._older, self._newer)
            return True
        return False


class _GpmRequest:
    def __init__(self, ids: Sequence[int]) -> None:
        self._request = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(ids))
        self.metrics = dict(zip(ids, self._request.metrics, strict=False))
        for metric_id, metric in self.metrics.items():
            metric.metricId = metric_id

    def ask(self, older: object, newer: object) -> dict[int, float]:
        self._request.sample1, self._request.sample2 = older, newer
        nv.nvmlGpmMetricsGet(self._request)
        return {
            metric_id: value
            for metric_id, metric in self.metrics.items()
            if not metric.nvmlReturn and math.isfinite(value := metric.value)
        }


def _free_gpm_samples(*samples: object) -> None:
    for sample in samples:
        with suppress(nv.NVMLError):  # The driver may have been closed since.
            nv.nvmlGpmSampleFree(sample)
