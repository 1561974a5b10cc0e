"""Which listed processes are jobs."""

import os

import pytest

from dvfsd.gpu.nvml import processes
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import Counter
from testbed.needs import need_root

NAMES = {1: "Xorg", 2: "nvidia-cuda-mps", 3: "python", 4: "blender", 5: "new-compositor", 6: "gnome-shell"}
XORG, MPS, PYTHON, BLENDER, COMPOSITOR, SHELL = NAMES
HIDDEN = 99
USER = 65534


@pytest.mark.parametrize(
    ("compute", "graphics_mib", "mps_clients", "pids", "graphics"),
    [
        ([PYTHON], {XORG: 4}, [], (PYTHON,), False),
        ([PYTHON, SHELL], {XORG: 400, SHELL: 200}, [], (PYTHON,), False),
        ([PYTHON], {COMPOSITOR: 4, HIDDEN: 4}, [], (PYTHON,), False),
        ([MPS, PYTHON], {}, [], (PYTHON,), False),
        ([MPS], {}, [PYTHON], (PYTHON,), False),
        ([MPS], {}, [], (), False),
        ([XORG], {}, [], (XORG,), False),
        ([SHELL, PYTHON], {XORG: 4}, [], (PYTHON, SHELL), False),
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


@pytest.mark.parametrize(
    ("name", "program", "programs_owner", "listed"),
    [
        ("gnome-shell", "gnome-shell", 0, False),
        ("gnome-shell", "gnome-shell (deleted)", 0, False),
        ("gnome-shell", None, 0, True),
        ("nvidia-cuda-mps", "nvidia-cuda-mps-server", 0, False),
        ("Xorg", "python3", 0, True),
        ("Xorg", "Xorg", USER, True),
        ("nvidia-cuda-mps", "python3", 0, True),
        ("nv-hostengine", None, 0, True),
    ],
)
def test_a_users_process_is_a_server_only_if_it_runs_one_that_root_installed(
    standin, tmp_path, monkeypatch, name, program, programs_owner, listed
):
    need_root()
    monkeypatch.setattr(processes, "PROC", tmp_path)
    (folder := tmp_path / "1").mkdir()
    os.chown(folder, USER, USER)
    (folder / "comm").write_text(f"{name}\n")
    if program:
        (tmp_path / program).touch()
        os.chown(tmp_path / program, programs_owner, programs_owner)
        (folder / "exe").symlink_to(tmp_path / program)
    standin.add("h100").run("compute", [1], graphics_mib={} if name.startswith("nv") else {1: 400})
    driver = NvmlDriver()
    driver.connect()
    assert driver.open(0).read({Counter.PROCESSES}).pids == ((1,) if listed else ())
