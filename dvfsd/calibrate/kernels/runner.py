"""Keeping a real GPU fed with one kernel. Importing this needs CuPy.

A background thread launches the kernel in batches. The tally is the work that has finished, and when it did.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import cupy as cp
from cupy.cuda import runtime

from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.kernels.catalogue import IDLE, Kernel
from dvfsd.calibrate.kernels.launches import Launcher, build
from dvfsd.calibrate.rig import Tally
from dvfsd.gpu.records import Card

# A batch of launches lasts this long, which outlasts Python's pauses but still stops promptly.
BATCH_S = 0.02
TENSOR_CORES_FROM = 70  # Compute capability: Volta.
HALF_ARITHMETIC_FROM = 53


class CudaRunner:
    def __init__(self, card: Card, peer: Card | None = None) -> None:
        self._card = card
        with self._reported("opening CUDA"):
            self._device = cp.cuda.Device(cuda_device(card))
            self._capability = int(self._device.compute_capability)
            peer_device = None if peer is None else cuda_device(peer)
            reachable = peer_device is not None and runtime.deviceCanAccessPeer(self._device.id, peer_device)
        self._peer_device = peer_device if reachable else None
        self._stopping = threading.Event()
        self._feeder: threading.Thread | None = None
        self._tally = Tally(0.0, time.monotonic())
        self._failure: DvfsdError | None = None

    def offers(self, kernel: Kernel) -> bool:
        return {
            "fp16": self._capability >= HALF_ARITHMETIC_FROM,
            "tensor": self._capability >= TENSOR_CORES_FROM,
            "peer": self._peer_device is not None,
        }.get(kernel.name, True)

    def start(self, kernel: Kernel) -> None:
        self.stop()
        self._failure = None
        with self._reported(f"the {kernel.name} kernel"), self._device:
            cp.get_default_memory_pool().free_all_blocks()
            self._device.synchronize()  # Creates the context, which is all that the idle kernel asks for.
            if kernel == IDLE:
                self._tally = Tally(0.0, time.monotonic())
                return
            launcher = build(kernel, self._peer_device)
            self._time_one(launcher)  # Compiles it.
            error = launcher.error()
            if not error <= launcher.tolerance:  # Written so that NaN fails too.
                raise DvfsdError(
                    f"the {kernel.name} kernel gave a wrong result on GPU {self._card.index} "
                    f"(relative error {error:.2g}). Check the card's health before trusting it."
                )
            launches = max(1, round(BATCH_S / self._time_one(launcher)))
        self._tally = Tally(0.0, time.monotonic())
        self._stopping.clear()
        self._feeder = threading.Thread(target=self._feed, args=(kernel, launcher, launches), daemon=True)
        self._feeder.start()

    def tally(self) -> Tally:
        if self._failure:
            raise self._failure
        return self._tally if self._feeder else Tally(self._tally.work, time.monotonic())

    def stop(self) -> None:
        self._stopping.set()
        if self._feeder:
            self._feeder.join()
            self._feeder = None

    def _time_one(self, launcher: Launcher) -> float:
        self._device.synchronize()
        began_s = time.monotonic()
        launcher.launch()
        self._device.synchronize()
        return time.monotonic() - began_s

    def _feed(self, kernel: Kernel, launcher: Launcher, launches: int) -> None:
        def enqueue_batch() -> cp.cuda.Event:
            for _ in range(launches):
                launcher.launch()
            done = cp.cuda.Event(block=True, disable_timing=True)
            done.record()
            return done

        try:
            with self._reported(f"the {kernel.name} kernel"), self._device:
                running = enqueue_batch()
                while not self._stopping.is_set():
                    waiting = enqueue_batch()  # One batch is always queued, so the GPU never waits for us.
                    running.synchronize()
                    self._tally = Tally(self._tally.work + launches * launcher.work, time.monotonic())
                    running = waiting
                running.synchronize()
        except DvfsdError as error:
            self._failure = error

    @contextmanager
    def _reported(self, what: str) -> Iterator[None]:
        try:
            yield
        except DvfsdError:
            raise
        except Exception as error:  # CuPy's errors, and those of the libraries it loads, share no other base.
            raise DvfsdError(
                f"{what} failed on GPU {self._card.index}: {type(error).__name__}: {error}. "
                "Check that the GPU is free, and that CuPy suits the CUDA version that nvidia-smi shows."
            ) from error


def cuda_device(card: Card) -> int:
    """CUDA's number for a card. CUDA orders GPUs unlike NVML, and may be shown only some of them."""
    for device in range(runtime.getDeviceCount()):
        if _pci_address(runtime.deviceGetPCIBusId(device)) == _pci_address(card.pci_bus_id):
            return device
    raise DvfsdError(
        f"CUDA cannot see GPU {card.index}. Unset CUDA_VISIBLE_DEVICES, or choose another GPU with --gpu."
    )


def _pci_address(bus_id: str) -> str:
    return bus_id.lower().lstrip("0")  # NVML pads the domain to eight digits, and CUDA to four.
