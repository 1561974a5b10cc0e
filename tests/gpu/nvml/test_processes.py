"""Which listed processes are jobs."""

import pytest

from dvfsd.gpu.nvml import processes
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.records import Counter

NAMES = {1: "Xorg", 2: "nvidia-cuda-mps", 3: "python", 4: "blender", 5: "new-compositor", 6: "gnome-shell"}
XORG, MPS, PYTHON, BLENDER, COMPOSITOR, SHELL = NAMES
HIDDEN = 99


@pytest.mark.parametrize(
    ("compute", "graphics_mib", "mps_clients", "pids", "graphics"),
    [
        ([PYTHON], {XORG: 4}, [], (PYTHON,), False),
        ([PYTHON, SHELL], {XORG: 400, SHELL: 200}, [], (PYTHON,), False),
        ([PYTHON], {COMPOSITOR: 4, HIDDEN: 4}, [], (PYTHON,), False),
        ([MPS, PYTHON], {}, [], (PYTHON,), False),
        ([MPS], {}, [PYTHON], (PYTHON,), False),
        ([MPS], {}, [], (), False),
        ([], {XORG: 400}, [], (), True),
        ([], {XORG: 400, BLENDER: 900}, [], (BLENDER,), True),
        ([BLENDER], {BLENDER: 900}, [], (BLENDER,), True),
        ([PYTHON], {BLENDER: 900}, [], (PYTHON,), True),
    ],
)
def test_only_what_brings_work_is_listed(
    standin, tmp_path, monkeypatch, compute, graphics_mib, mps_clients, pids, graphics
):
    monkeypatch.setattr(processes, "PROC", tmp_path)
    for pid, name in NAMES.items():
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/comm").write_text(f"{name}\n")
    standin.add("h100").run("compute", compute, graphics_mib=graphics_mib, mps_clients=mps_clients)
    driver = NvmlDriver()
    driver.connect()
    sample = driver.open(0).read({Counter.PROCESSES})
    assert (sample.pids, sample.graphics) == (pids, graphics)
