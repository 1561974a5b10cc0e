"""The real runner and the real kernel source, on the CPU behind a stand-in for CuPy."""

import importlib
import sys

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.kernels.catalogue import IDLE, KERNELS
from dvfsd.gpu.records import Card
from testbed.daemon import wait_until
from testbed.needs import need_program
from tests.support.cupy_standin import FREE_BYTES, build_cupy

CARD = Card("GPU-a", 0, "A card", pci_bus_id="00000000:1a:00.0")
PEER = Card("GPU-b", 1, "A card", pci_bus_id="00000000:3B:00.0")
BY_NAME = {kernel.name: kernel for kernel in KERNELS}
MODULES = ("dvfsd.calibrate.kernels.launches", "dvfsd.calibrate.kernels.runner")


@pytest.fixture(scope="module")
def cupy(tmp_path_factory):
    standin = build_cupy(tmp_path_factory.mktemp("kernels"), need_program("g++"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", standin)
        patch.setitem(sys.modules, "cupy.cuda", standin.cuda)
        patch.setattr(importlib.import_module(MODULES[0]), "ARITHMETIC_BLOCKS_PER_SM", 1)
        yield standin
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def cuda(cupy):
    return importlib.import_module(MODULES[1])


@pytest.fixture
def runner(cuda):
    runner = cuda.CudaRunner(CARD, PEER)
    yield runner
    runner.stop()


@pytest.mark.parametrize("name", BY_NAME)
def test_each_kernel_passes_its_check_and_runs_until_stopped(runner, name):
    assert runner.offers(BY_NAME[name])
    runner.start(BY_NAME[name])
    wait_until(lambda: runner.tally().work > 0)
    runner.stop()
    assert runner.tally().work == runner.tally().work


@pytest.mark.parametrize("name", ["ladder-1", "ladder-16"])
def test_a_rung_does_its_flop_for_each_byte_that_the_stream_moves(cuda, name):
    moved = cuda.build(BY_NAME["stream"], None).work
    assert moved == 2 * FREE_BYTES / 8
    assert cuda.build(BY_NAME[name], None).work == moved * BY_NAME[name].intensity


@pytest.mark.parametrize("name", BY_NAME)
def test_a_kernel_that_writes_nothing_fails_its_check(cuda, name):
    launcher = cuda.build(BY_NAME[name], 0)
    assert not launcher.error() <= launcher.tolerance


@pytest.mark.parametrize("name", ["fp16", "fp32"])
def test_one_step_too_few_is_a_wrong_result(cupy, runner, monkeypatch, name):
    honest = cupy.RawKernel
    monkeypatch.setattr(
        cupy, "RawKernel", lambda code, name, options: honest(code, name, (options[0], "-DSTEPS=4095"))
    )
    with pytest.raises(DvfsdError, match=f"{name} kernel gave a wrong result on GPU 0"):
        runner.start(BY_NAME[name])


def test_a_failure_while_running_is_reported_and_the_next_kernel_runs(cupy, runner, monkeypatch):
    def fall_off_the_bus(*arguments):
        raise RuntimeError("unspecified launch failure")

    runner.start(BY_NAME["host-to-gpu"])
    monkeypatch.setattr(cupy.cuda.runtime, "memcpyAsync", fall_off_the_bus)
    with pytest.raises(DvfsdError, match=r"host-to-gpu kernel failed on GPU 0.*launch failure"):
        wait_until(lambda: runner.tally().work < 0)
    runner.start(BY_NAME["stream"])
    assert wait_until(lambda: runner.tally().work > 0)


def test_an_idle_context_does_no_work_while_time_passes(runner):
    runner.start(IDLE)
    first = runner.tally()
    assert wait_until(lambda: runner.tally().at_s > first.at_s)
    assert runner.tally().work == 0


def test_cards_are_matched_by_address_and_not_by_number(cuda):
    assert (cuda.cuda_device(CARD), cuda.cuda_device(PEER)) == (1, 0)
    with pytest.raises(DvfsdError, match="CUDA_VISIBLE_DEVICES"):
        cuda.CudaRunner(Card("GPU-c", 2, "A card", pci_bus_id="00000001:1A:00.0"))


def test_a_lone_gpu_offers_no_peer_transfer(cuda):
    assert not cuda.CudaRunner(CARD).offers(BY_NAME["peer"])
