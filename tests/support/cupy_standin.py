"""CuPy's interface over NumPy, with the real kernel source compiled for the CPU.

It runs the launch arithmetic, the result checks and the feeding thread. It says nothing about speed.
"""

import ctypes
import functools
import subprocess
import types
from pathlib import Path

import numpy as np

PCI_BUS_IDS = ["0000:3B:00.0", "0000:1A:00.0"]  # By CUDA's numbering.
FREE_BYTES = 2**21

BEFORE_SOURCE = """
#include <cmath>
#include <cstring>
#define __device__
#define __global__
static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
static unsigned half_fma(unsigned a, unsigned b, unsigned c) {
    _Float16 h[3][2];
    memcpy(h[0], &a, 4), memcpy(h[1], &b, 4), memcpy(h[2], &c, 4);
    for (int i = 0; i < 2; ++i) h[2][i] = (float)h[0][i] * (float)h[1][i] + (float)h[2][i];
    memcpy(&c, h[2], 4);
    return c;
}
#define asm(...) result = half_fma(a, b, c)
"""
AFTER_SOURCE = """
extern "C" void launch(unsigned blocks, unsigned threads, Pack* source, Pack* target, REAL back, REAL forth) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) turn(source, target, back, forth);
}
"""


class Array(np.ndarray):
    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


class Device:
    attributes = types.MappingProxyType({"MultiProcessorCount": 1})
    compute_capability = "90"

    def __init__(self, id=0):
        self.id = id

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def synchronize(self):
        pass


def _nothing(*arguments, **options):
    pass


def build_cupy(folder: Path, compiler: str) -> types.SimpleNamespace:
    @functools.cache
    def library(code, options):
        path = folder / f"kernel{''.join(options)}.so"
        command = [
            compiler,
            "-x",
            "c++",
            "-O1",
            "-march=native",
            "-shared",
            "-fPIC",
            *options,
            "-o",
            path,
            "-",
        ]
        subprocess.run(command, input=BEFORE_SOURCE + code + AFTER_SOURCE, text=True, check=True)
        return ctypes.CDLL(str(path))

    def raw_kernel(code, name, options):
        def launch(grid, block, arguments):
            pointers = [ctypes.c_void_p(array.ctypes.data) for array in arguments[:2]]
            scalars = [np.ctypeslib.as_ctypes_type(each.dtype)(each.item()) for each in arguments[2:]]
            library(code, options).launch(*grid, *block, *pointers, *scalars)

        return launch

    stream_or_event = types.SimpleNamespace(ptr=0, synchronize=_nothing, record=_nothing)
    runtime = types.SimpleNamespace(
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        getDeviceCount=lambda: len(PCI_BUS_IDS),
        deviceGetPCIBusId=PCI_BUS_IDS.__getitem__,
        deviceCanAccessPeer=lambda device, peer: True,
        deviceEnablePeerAccess=_nothing,
        memGetInfo=lambda: (FREE_BYTES, FREE_BYTES),
        memcpyAsync=lambda target, source, size, kind, stream: ctypes.memmove(target, source, size),
        memcpyPeerAsync=lambda target, to, source, of, size, stream: ctypes.memmove(target, source, size),
    )
    return types.SimpleNamespace(
        cuda=types.SimpleNamespace(
            runtime=runtime,
            Device=Device,
            Event=lambda block, disable_timing: stream_or_event,
            get_current_stream=lambda: stream_or_event,
            alloc_pinned_memory=bytearray,
        ),
        RawKernel=raw_kernel,
        asarray=lambda array: np.array(array).view(Array),
        full=lambda shape, value, dtype: np.full(shape, value, dtype).view(Array),
        tile=np.tile,
        stack=np.stack,
        dot=lambda left, right, out: np.copyto(out, left.astype("float32") @ right.astype("float32")),
        get_default_memory_pool=lambda: types.SimpleNamespace(free_all_blocks=_nothing),
    )
