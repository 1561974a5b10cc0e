import pytest
from msgspec.structs import replace

from dvfsd.actuator.journal import Entry, Journal
from dvfsd.cli.status import render, status
from dvfsd.daemon.control.client import NoDaemonError
from dvfsd.daemon.control.protocol import GpuStatus, HoldStatus, ShareRange, Status
from dvfsd.records import Lever, Mode, WorkClass

REASON = "Capped at 1387 MHz, where this memory work measures 12% less energy for 4.2% more time."
TUNED = GpuStatus(
    index=0,
    up=True,
    reason=REASON,
    uuid="GPU-a",
    mode=Mode.CONTROL,
    work_class=WorkClass.MEMORY,
    sm_clock_mhz=1387,
    clock_cap_mhz=1387,
    power_watts=170.4,
    saving_ratio=0.098,
    slowdown_ratio=-0.0001,
)
DGX = Status("1.0", True, tuple(replace(TUNED, index=index) for index in range(16)))


def test_a_pipe_gets_one_whole_line_for_each_gpu():
    title, _header, first, *_ = render(DGX).splitlines()
    assert "SIMULATED" in title
    assert first.split(maxsplit=6) == ["0", "memory", "1387*", "170", "9.8%", "0.0%", REASON]
    assert "SIMULATED" not in render(replace(DGX, simulated=False))


def test_sixteen_gpus_fit_a_terminal_of_80_by_24():
    lines = render(DGX, 80, one_line_each=True).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert lines[17].startswith("15 ")
    assert lines[17].endswith(" 12% less energy for 4.2% more time.")


def test_wrapping_loses_no_word():
    assert render(DGX, 80).split() == render(DGX).split()
    assert max(map(len, render(DGX, 80).splitlines())) <= 80


def test_a_prediction_cannot_be_taken_for_a_saving():
    observed = replace(TUNED, saving_ratio=None, predicted_saving_ratio=ShareRange(0.04, 0.123))
    text = render(Status("1.0", False, (observed,)))
    assert "~4-12%" in text
    assert "~ predicted" in text
    nothing = replace(observed, predicted_saving_ratio=ShareRange(0.0, 0.004))
    assert " ~0% " in render(Status("1.0", False, (nothing,)))


def test_with_no_daemon_it_points_to_restore_only_if_settings_remain(runtime_dir):
    with pytest.raises(NoDaemonError, match=r"`dvfsd run`\.$"):
        status()
    Journal(runtime_dir).write(Entry("GPU-a", Lever.LOCKED_CLOCKS, ()))
    with pytest.raises(NoDaemonError, match="dvfsd restore"):
        status()


def test_a_gpu_that_is_down_shows_no_figures_and_other_peoples_text_stays_text():
    hold = HoldStatus(None, "7", "\x1b[2Jreason\n", 90.0, detach=False, owner_pid=None)
    text = render(Status("1.0", False, (GpuStatus(3, False, "Down: \x1b[31m"),), (hold,), problems=("\r",)))
    assert text.splitlines()[2].split()[:6] == ["3", *"-----"]
    assert "job 7, 0:01:30 left" in text
    assert text.replace("\n", "").isprintable()
