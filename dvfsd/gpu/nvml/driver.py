"""A session with NVML, and the GPUs that are opened in it."""

from contextlib import suppress

import pynvml as nv

from dvfsd.gpu.nvml.calls import Device, translated
from dvfsd.gpu.nvml.controls import NvmlControls
from dvfsd.gpu.nvml.errors import connect_error
from dvfsd.gpu.nvml.readers import NvmlGpu


class NvmlDriver:
    def __init__(self) -> None:
        # This is a new object each time that NVML is opened, so a device can tell if its handle is from an
        # earlier session. It is None while NVML is closed.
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

    def open(self, index: int) -> NvmlGpu:
        with translated(f"open GPU {index}"):
            return NvmlGpu(self._device(index), self.version())

    def uuid(self, index: int) -> str:
        with translated(f"open GPU {index}"):
            return str(nv.nvmlDeviceGetUUID(self._device(index).handle))

    def controls(self, index: int) -> NvmlControls:
        with translated(f"open GPU {index}"):
            return NvmlControls(self._device(index))

    def close(self) -> None:
        if self._session is not None:
            self._session = None
            with translated("close the NVIDIA driver"):
                nv.nvmlShutdown()

    def _device(self, index: int) -> Device:
        session = self._session
        is_open = lambda: session is not None and session is self._session  # noqa: E731
        return Device(index, nv.nvmlDeviceGetHandleByIndex(index), is_open)
