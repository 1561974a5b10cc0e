"""Each kernel in CuPy: its buffers, one launch, and a check of what that launch wrote.

Everything here acts on the current device and stream.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np
from cupy.cuda import runtime
from msgspec import Struct

from dvfsd.calibrate.kernels.catalogue import Kernel

Array = Any

BLOCK_THREADS = 256
PACK_BYTES = 16  # A thread loads and stores this much at once, as `Pack` in kernels.cu.
# Each step of an arithmetic kernel rotates a pair of values by this factor. Below 2, they never overflow.
TURN = 0.6
# Arithmetic kernels touch memory once in this many steps, and fill every SM four times over.
ARITHMETIC_STEPS = 4096
ARITHMETIC_BLOCKS_PER_SM = 32
# By kernel: NumPy's type, the CUDA source's, and the relative error that rounding can explain.
PRECISIONS = {
    "fp16": ("float16", "HalfPair", 0.1),
    "fp32": ("float32", "float", 1e-4),
    "fp64": ("float64", "double", 1e-9),
}
TENSOR_TOLERANCE = 5e-3

STREAM_BYTES = 2**30  # Many times any card's cache.
TRANSFER_BYTES = 2**27
MATRIX_BYTES = 2 * 8192**2
BUFFER_SHARE = 1 / 8  # A buffer takes at most this share of the free memory, to leave room for the check.
CHECK_CHUNK = 2**22  # A result is checked this many pairs at a time, to bound the memory that it takes.
NOISE_PERIOD = 1_000_003  # A prime, so that a misplaced block never lands on equal values.
PEER_ACCESS_ALREADY_ENABLED = 704  # CUDA's error code.


class Launcher(Struct, frozen=True):
    launch: Callable[[], object]  # Returns before the work is done.
    work: float  # The work that one launch does.
    error: Callable[[], float]  # The last result's relative error, or NaN if nothing was written.
    tolerance: float = 0.0


def build(kernel: Kernel, peer_device: int | None) -> Launcher:
    if kernel.name in PRECISIONS:
        blocks = cp.cuda.Device().attributes["MultiProcessorCount"] * ARITHMETIC_BLOCKS_PER_SM
        return _rotation(kernel.name, blocks, ARITHMETIC_STEPS)
    if kernel.name == "tensor":
        return _matrix_product()
    if kernel.name == "stream" or kernel.intensity:
        blocks = _bytes_that_fit(STREAM_BYTES) // (2 * BLOCK_THREADS * PACK_BYTES)
        # A step is 2 FLOP for each value, and a value is 4 bytes in and 4 out.
        return _rotation("fp32", blocks, steps=4 * (kernel.intensity or 0))
    if kernel.name == "peer" and peer_device is not None:
        return _peer_transfer(peer_device)
    return _host_transfer(to_gpu=kernel.name == "host-to-gpu")


def _bytes_that_fit(wanted_bytes: int) -> int:
    free_bytes, _ = runtime.memGetInfo()
    return min(wanted_bytes, int(free_bytes * BUFFER_SHARE))


def _noise(shape: tuple[int, ...], dtype: str, seed: int = 0) -> Array:
    """Random values, since zeros draw less power and hide results that were never written."""
    period = np.random.default_rng(seed).standard_normal(min(NOISE_PERIOD, math.prod(shape))).astype(dtype)
    repeats = -(-math.prod(shape) // period.size)  # This division rounds up.
    return cp.tile(cp.asarray(period), repeats)[: math.prod(shape)].reshape(shape)


def _relative_error(found: Array, expected: Array) -> float:
    return math.sqrt(float(((found - expected) ** 2).sum() / (expected**2).sum()))


def _rotation(precision: str, blocks: int, steps: int) -> Launcher:
    """Read pairs of values, rotate each `steps` times, and write them back. With no steps, it is a copy."""
    dtype, cuda_type, tolerance = PRECISIONS[precision]
    pairs = blocks * BLOCK_THREADS * PACK_BYTES // np.dtype(dtype).itemsize
    source = _noise((2, pairs), dtype)
    target = cp.full((2, pairs), math.nan, dtype)
    code = Path(__file__).with_name("kernels.cu").read_text(encoding="utf-8")
    turn = cp.RawKernel(code, "turn", options=(f"-DREAL={cuda_type}", f"-DSTEPS={steps}"))
    factors = np.array([-TURN, TURN], dtype)
    # The fp16 kernel works on two halves in one 32-bit word, so each factor is packed twice.
    back, forth = factors.repeat(2).view("uint32") if precision == "fp16" else factors

    def error() -> float:
        # A step is x -= t y, then y += t x. That is linear, so a power of its matrix gives all the steps.
        t = float(factors[1])
        matrix = np.linalg.matrix_power(np.array([[1, -t], [t, 1 - t * t]]), steps).tolist()
        errors = []
        for start in range(0, pairs, CHECK_CHUNK):
            x, y = source[:, start : start + CHECK_CHUNK].astype("float64")
            expected = cp.stack([of_x * x + of_y * y for of_x, of_y in matrix])
            errors.append(_relative_error(target[:, start : start + CHECK_CHUNK], expected))
        return float(np.max(errors))

    return Launcher(
        launch=lambda: turn((blocks,), (BLOCK_THREADS,), (source, target, back, forth)),
        work=2 * source.size * steps if steps else source.nbytes + target.nbytes,
        error=error,
        tolerance=tolerance if steps else 0.0,
    )


def _matrix_product() -> Launcher:
    """Half-precision operands, which CuPy hands to cuBLAS for the Tensor Cores."""
    # A value takes 2 bytes, and the side is rounded down to a multiple of 128.
    side = math.isqrt(_bytes_that_fit(MATRIX_BYTES) // 2) // 128 * 128
    left, right = _noise((side, side), "float16", seed=1), _noise((side, side), "float16", seed=2)
    product = cp.full((side, side), math.nan, "float16")

    def error() -> float:
        # (AB)v = A(Bv) involves every element, and needs neither cuBLAS nor a second product.
        def times(matrix: Array, vector: Array) -> Array:
            return (matrix * vector).sum(axis=1)

        probe = _noise((side,), "float32", seed=3)
        return _relative_error(times(product, probe), times(left, times(right, probe)))

    return Launcher(lambda: cp.dot(left, right, out=product), 2 * side**3, error, TENSOR_TOLERANCE)


def _host_transfer(*, to_gpu: bool) -> Launcher:
    values = _bytes_that_fit(TRANSFER_BYTES) // 4
    host = np.frombuffer(cp.cuda.alloc_pinned_memory(4 * values), "float32", values)
    sent = _noise((values,), "float32")
    stream = cp.cuda.get_current_stream().ptr
    if to_gpu:
        host[:] = sent.get()
        device = cp.full((values,), math.nan, "float32")
        arguments = (device.data.ptr, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, stream)
    else:
        host[:] = math.nan
        device = sent
        arguments = (host.ctypes.data, device.data.ptr, host.nbytes, runtime.memcpyDeviceToHost, stream)
    # The check refers to both buffers, which keeps them alive for as long as their addresses are used.
    return Launcher(
        launch=lambda: runtime.memcpyAsync(*arguments),
        work=host.nbytes,
        error=lambda: _relative_error(device if to_gpu else cp.asarray(host), sent),
    )


def _peer_transfer(peer: int) -> Launcher:
    own = cp.cuda.Device().id
    try:
        runtime.deviceEnablePeerAccess(peer)  # Without it the copy would go through the host.
    except runtime.CUDARuntimeError as error:
        if error.status != PEER_ACCESS_ALREADY_ENABLED:
            raise
    sent = _noise((_bytes_that_fit(TRANSFER_BYTES) // 4,), "float32")
    with cp.cuda.Device(peer):
        received = cp.full(sent.shape, math.nan, "float32")
        cp.cuda.get_current_stream().synchronize()
    stream = cp.cuda.get_current_stream().ptr
    return Launcher(
        launch=lambda: runtime.memcpyPeerAsync(
            received.data.ptr, peer, sent.data.ptr, own, sent.nbytes, stream
        ),
        work=sent.nbytes,
        error=lambda: _relative_error(received.get(), sent.get()),
    )
