"""Logs in nvidia-smi's layout, made from a trace that was recorded on a real H100."""

import json
import re
from datetime import datetime, timedelta

import pytest
from typer.testing import CliRunner

from dvfsd.base.errors import InputError
from dvfsd.cli.main import build_app
from dvfsd.engine.replay import observe_trace
from dvfsd.gpu.records import Counter
from dvfsd.trace.playback import play_trace
from dvfsd.trace.smi_log import QUERY
from tests.support.traces import TRACES, read_rows, replayed, without

NAME = "long_phases_gemm_copy_h2d"
START = datetime(2025, 12, 31, 23, 59, 55)
HEADINGS = {"clocks.sm": "clocks.current.sm"}
FULL = QUERY.split(",")


def smi_log(folder, fields=FULL, gpus=1, units=True, every=1):
    lines = []
    for row in read_rows(TRACES / f"{NAME}.csv")[::every]:
        for gpu in range(gpus):
            time = START + timedelta(seconds=float(row["t_s"]) + 0.004 * gpu)
            cells = {
                "timestamp": (f"{time:%Y/%m/%d %H:%M:%S.%f}"[:-3], ""),
                "index": (gpu, ""),
                "pci.bus_id": (f"00000000:{gpu}B:00.0", ""),
                "name": (row["gpu_name"], ""),
                "utilization.gpu": (row["util_gpu_pct"], "%"),
                "utilization.memory": (row["util_mem_pct"], "%"),
                "clocks.sm": (row["sm_mhz"], "MHz"),
                "clocks.max.sm": (row["max_sm_mhz"], "MHz"),
                "power.draw": (f"{int(row['power_mw']) / 1000:.2f}", "W"),
                "power.limit": ("700.00", "W"),
            }
            chosen = [cells[field] for field in fields]
            lines.append(", ".join(f"{value} {unit * units}".strip() for value, unit in chosen))
    header = (f"{HEADINGS.get(field, field)} [{cells[field][1]}]".removesuffix(" []") for field in fields)
    (folder / "smi.csv").write_text("\n".join([", ".join(header), *lines, ""]))
    return folder / "smi.csv"


def replay(*arguments):
    return CliRunner().invoke(build_app("replay"), ["replay", *map(str, arguments)], catch_exceptions=False)


def decisions(objects):
    return [(each["class"], each["cap_mhz"]) for each in objects]


@pytest.mark.parametrize("units", [True, False])
def test_a_log_replays_as_the_trace_of_the_same_counters_does(tmp_path, units):
    trace = without(NAME, tmp_path, "gpm_", "pcie_", "power_instant", "energy", "processes", "event_")
    result = replay("--json", smi_log(tmp_path, units=units))
    found = decisions(map(json.loads, result.stdout.splitlines()))
    assert found == decisions(replayed(trace))
    assert {"compute", "memory"} <= {work_class for work_class, _ in found}
    assert result.stderr == ""


@pytest.mark.parametrize("identity", ["index", "pci.bus_id"])
def test_each_gpu_of_a_slow_log_gets_the_same_account(tmp_path, identity):
    fields = [identity if field == "index" else field for field in FULL]
    lines = replay(smi_log(tmp_path, fields, gpus=3, every=5)).stdout.splitlines()
    accounts = [line.split(" ", 2) for line in lines if line.startswith("GPU ")]
    assert [index for _, index, _ in accounts] == ["0", "1", "2"]
    [account] = {account for _, _, account in accounts}
    assert "profile hopper" in account
    assert "predicts a saving" in account


@pytest.mark.parametrize("field", ["name", "utilization.memory", "clocks.sm", "power.draw"])
def test_it_says_which_column_it_lacks(tmp_path, field):
    result = replay(smi_log(tmp_path, [each for each in FULL if each != field]))
    lack, advice = result.stderr.splitlines()
    assert f"the log lacks {field}, so" in lack
    assert f"--query-gpu={QUERY} " in advice
    assert ("predicts a saving" in result.stdout) == ("saving is shown" not in lack)
    assert ("lacks the card's clock" in result.stdout) == (field == "clocks.sm")


@pytest.mark.parametrize("name", ["H100 NVL", "H200 NVL", "GH200 480GB", "GB200", "B300 SXM6", "H800", "H20"])
def test_a_log_with_no_top_clock_gives_the_saving_of_one_with_it(tmp_path, name):
    def replayed_with(fields):
        log = smi_log(tmp_path, fields)
        log.write_text(log.read_text().replace("H100 80GB HBM3", name))
        return replay(log)

    result = replayed_with([field for field in FULL if field != "clocks.max.sm"])
    assert result.stdout == replayed_with(FULL).stdout
    assert "predicts a saving" in result.stdout
    assert "profile generic" not in result.stdout
    assert "lacks clocks.max.sm" in result.stderr


def test_a_clock_that_a_power_limit_held_down_is_not_taken_for_the_top(tmp_path):
    log = tmp_path / "smi.csv"
    log.write_text(
        "timestamp, name, utilization.gpu, clocks.sm\n2025/01/02 03:04:05, NVIDIA H200, 100, 1320\n"
    )
    with observe_trace(log) as trace:
        assert [card.max_sm_mhz for card in trace.cards.values()] == [1755]


def account_of(folder, rows):
    """The seconds, joules and remarks of a log with these (seconds, watts) rows and lines of text."""
    lines = (
        row if isinstance(row, str) else f"{START + timedelta(seconds=row[0])}, 90 %, {row[1]} W"
        for row in rows
    )
    (folder / "smi.csv").write_text("\n".join(["timestamp, utilization.gpu [%], power.draw [W]", *lines, ""]))
    result = replay(folder / "smi.csv")
    [account] = [line for line in result.stdout.splitlines() if line.startswith("GPU 0")]
    seconds = sum(map(float, re.findall(r"([\d.]+) s \w", account)))
    return round(seconds), int(re.search(r"used (\d+) J", account)[1]), result.stderr


@pytest.mark.parametrize(
    "times_s",
    [[*range(6), *range(10, 20), *range(27, 31)], [0, *range(5, 20)], range(0, 601, 60), [0, 3600]],
    ids=["holes", "a hole at the start", "every minute", "two rows"],
)
def test_steady_work_is_counted_whole_however_its_rows_are_spaced(tmp_path, times_s):
    seconds, energy_j, _ = account_of(tmp_path, [(t_s, 250) for t_s in times_s])
    assert (seconds, energy_j) == (times_s[-1], 250 * times_s[-1])


@pytest.mark.parametrize(("hole_s", "after_w"), [(300, 250), (5, 80)])
def test_a_hole_that_may_hide_anything_is_left_out_and_named(tmp_path, hole_s, after_w):
    rows = [*((t_s, 250) for t_s in range(11)), *((10 + hole_s + t_s, after_w) for t_s in range(11))]
    seconds, energy_j, remarks = account_of(tmp_path, rows)
    assert (seconds, energy_j) == (20, 10 * (250 + after_w))
    assert f"no rows for {hole_s}.0 s in all, first at 10.0 s" in remarks


def test_time_with_no_power_reading_is_named(tmp_path):
    rows = [(t_s, "[Unknown Error]" if 5 < t_s < 10 else 250) for t_s in range(21)]
    _, energy_j, remarks = account_of(tmp_path, rows)
    assert f"no power reading for {20 - energy_j / 250} s" in remarks


@pytest.mark.parametrize("position", [0, 2, 4])
@pytest.mark.parametrize(
    "line",
    [
        "No devices were found",
        "Unable to determine the device handle for GPU 0000:3B:00.0: Unknown Error",
        "The GPU is lost, so stop, reboot, and try again",
        "2025/12/31 23:5",
    ],
)
def test_a_line_that_is_no_reading_is_left_out_and_named(tmp_path, line, position):
    rows = [(t_s, 250) for t_s in range(4)]
    rows.insert(position, line)
    seconds, energy_j, remarks = account_of(tmp_path, rows)
    assert (seconds, energy_j) == (3, 750)
    assert f"row {position + 2} " in remarks


def play(folder, text):
    (folder / "smi.csv").write_text(text)
    remarks = []
    moments = play_trace(folder / "smi.csv", remarks.append)
    return [(moment.t_s, moment.gpu.read(set(Counter))) for moment in moments], remarks


def test_a_log_from_a_shell_loop_that_was_stopped_in_mid_line(tmp_path):
    header = "timestamp, utilization.gpu [%], power.draw [W], clocks_throttle_reasons.active\n"
    readings, remarks = play(
        tmp_path,
        "$ nvidia-smi --query-gpu=timestamp,utilization.gpu,power.draw --format=csv\n"
        f"{header}2025/01/02 03:04:05.100, 7 %, [Not Supported], 0x0000000000000024\n"
        f"{header}2025/01/02 03:04:06.300, [GPU is lost], [N/A], [N/A]\n2025/01/02 03:0",
    )
    assert [(t_s, read.util_gpu_pct, read.event_reasons) for t_s, read in readings] == [
        (0, 7, 0x24),
        (1.2, None, None),
    ]
    assert remarks[0] == "row 6 was cut short, and is left out."
    assert any("lacks power.draw" in remark for remark in remarks)


HEADER = "timestamp, utilization.gpu [%]\n2025/01/02 03:04:05.100, 7 %\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("index, power.draw [W]\n0, 70.00 W\n", "lacks timestamp and utilization.gpu. Log again"),
        ("2025/01/02 03:04:05.100, 7 %\n", "nvidia-smi, its header line"),
        (f"{HEADER}2025/01/02 03:04:05.104, 9 %\n", "row 3.*may be another GPU's"),
        (f"{HEADER}2025/01/02 02:04:06.100, 9 %\n", "row 3.*the clock was set back"),
        (f"{HEADER}01/02/2025 03:04:06, 9 %\n", "row 3, column timestamp.*is not a time like"),
        (f"{HEADER}2025/13/02 03:04:06.100, 9 %\n", "row 3, column timestamp.*is not a time like"),
        (f"{HEADER}2025/01/02 03:04:06.100, 9 W\n", "row 3, column utilization.gpu: '9 W'"),
        ("timestamp, utilization.gpu [%]\nNo devices were found\n", "no whole row.*No devices"),
    ],
)
def test_a_log_that_cannot_be_read_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"smi\.csv.*{message}"):
        play(tmp_path, text)
