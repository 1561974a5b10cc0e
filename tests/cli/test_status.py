from os import terminal_size

import pytest
from msgspec.structs import replace

from dvfsd.actuator.journal import Entry, Journal
from dvfsd.cli.status import status
from dvfsd.cli.status_text import render
from dvfsd.config.records import Mode, WorkClass
from dvfsd.daemon.control.client import NoDaemonError
from dvfsd.daemon.control.protocol import GpuStatus, HoldStatus, ShareRange, Status
from dvfsd.gpu.records import Lever

REASON = "Capped at 1387 MHz, where this work takes 12% less energy for 4.2% more time."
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
    cause="safe_bound",
)
SCREEN = terminal_size((80, 24))


def node_of(reasons, **fields):
    gpus = (
        replace(TUNED, index=index, uuid=f"GPU-{index}", reason=each) for index, each in enumerate(reasons)
    )
    return Status("1.0", True, tuple(gpus), **fields)


DGX = node_of(REASON.replace("12%", f"{index}%") for index in range(16))


def fits(text):
    return len(text.splitlines()) < SCREEN.lines and max(map(len, text.splitlines())) <= SCREEN.columns


def test_a_pipe_or_a_wide_screen_gets_each_gpus_own_reason_in_its_row():
    title, _header, *rows, _legend = render(DGX).splitlines()
    assert "SIMULATED" in title
    assert rows[12].split(maxsplit=6) == ["12", "memory", "1387*", "170", "9.8%", "0.0%", REASON]
    assert render(DGX, terminal_size((160, 24))) == render(DGX)
    assert "SIMULATED" not in render(replace(DGX, simulated=False))


@pytest.mark.parametrize("screen", [None, SCREEN])
def test_a_shared_reason_is_said_once(screen):
    text = render(node_of([REASON] * 7 + ["Empty."] + [REASON] + ["Idle."] * 7), screen)
    assert " ".join(text.split()).endswith(f"GPU 0-6, 8: {REASON} GPU 9-15: Idle.")
    assert (text.count("Capped"), text.count("safe bound")) == (1, 15)
    assert text.splitlines()[9].endswith(" Empty.")


def test_sixteen_different_reasons_fit_80_by_24_and_each_is_whole_or_counted_as_left_out():
    text = render(DGX, SCREEN)
    assert fits(text)
    assert text.splitlines()[17].split() == ["15", "memory", "1387*", "170", "9.8%", "0.0%", "safe", "bound"]
    whole = sum(gpu.reason in " ".join(text.split()) for gpu in DGX.gpus)
    assert whole == text.count("Capped") > 0
    assert text.endswith(f"{16 - whole} more: see `dvfsd status | less`.")


def test_a_tall_screen_loses_no_reason():
    words = " ".join(render(DGX, terminal_size((80, 60))).split())
    assert all(f"GPU {gpu.index}: {gpu.reason}" in words for gpu in DGX.gpus)


def test_trouble_and_holds_come_before_routine_reasons():
    down = GpuStatus(15, False, "Down: it has fallen off the bus. Look for an Xid in dmesg.", cause="down")
    holds = tuple(HoldStatus(gpu.uuid, None, "profiling", None, False, None) for gpu in DGX.gpus[:8])
    text = render(replace(DGX, gpus=(*DGX.gpus[:15], down), holds=holds, problems=("disk full",)), SCREEN)
    assert fits(text)
    assert text.splitlines()[-4:-1] == [
        "Problem: disk full",
        f"GPU 15: {down.reason}",
        "Held: GPU 0-7, profiling",
    ]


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
