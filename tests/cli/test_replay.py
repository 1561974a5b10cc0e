import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.engine.replay import observe_trace
from tests.support.traces import TRACES, invoke, read_rows, replayed, without, write_rows

PHASES = TRACES / "long_phases_gemm_copy_h2d.csv"


def test_json_has_one_object_for_each_row():
    objects = replayed(PHASES)
    assert [each["t_s"] for each in objects] == [float(row["t_s"]) for row in read_rows(PHASES)]
    assert [objects[row]["class"] for row in (15, 35, 55)] == ["compute", "memory", "communication"]
    assert {(each["format"], each["simulated"]) for each in objects} == {(1, False)}


def test_it_says_what_the_configuration_would_do_even_in_observe_mode(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("mode: observe\npolicy: fixed\nfixed_clocks_mhz: {memory: 1005}\n")
    stream = TRACES / "stream_copy.csv"
    assert replayed(stream, "--config", config)[-1]["cap_mhz"] == 1005
    text = invoke("replay", stream, "--config", config)
    assert "1005 MHz" in text
    assert "profile hopper" in text
    assert "predicts a saving" in text


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("slowdown_budget: 3%", "with a budget of 3% of busy time."),
        ("slowdown_of: run_time", "with a budget of 5% of run time."),
        ("slowdown_budget: unlimited", "with an unlimited budget."),
        ("policy: fixed", "with policy fixed, which ignores the budget."),
    ],
)
def test_the_prediction_names_its_budget_and_measure(tmp_path, keys, words):
    (tmp_path / "config.yaml").write_text(keys)
    assert words in invoke("replay", TRACES / "stream_copy.csv", "--config", tmp_path / "config.yaml")


def test_a_cap_that_the_recording_never_had_is_not_said_to_be_measured(tmp_path):
    invoke("record", tmp_path / "t.csv", "--simulate", "mixed", "--gpu", "3,4", "--duration", 120)
    claims = [each["reason"] for each in replayed(tmp_path / "t.csv") if "more busy" in each["reason"]]
    assert claims
    assert all("should take" in claim for claim in claims)


def test_the_work_done_is_no_input(tmp_path):
    assert replayed(without(PHASES.stem, tmp_path, "work_done")) == replayed(PHASES)


def test_a_trace_saved_again_by_a_european_spreadsheet_gives_the_same_result(tmp_path):
    rows = [
        {column.upper(): cell.replace(".", ",") for column, cell in reversed(row.items())}
        for row in read_rows(PHASES)
    ]
    path = write_rows(tmp_path / "saved.csv", rows, delimiter=";")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b";;;\r\n\r\n")
    assert replayed(path) == replayed(PHASES)


def test_a_node_sorted_by_gpu_replays_as_it_was_recorded(tmp_path):
    invoke("record", tmp_path / "t.csv", "--simulate", "h100", "--gpu", "0,5", "--duration", 5)
    rows = sorted(read_rows(tmp_path / "t.csv"), key=lambda row: row["gpu"])
    assert replayed(write_rows(tmp_path / "sorted.csv", rows)) == replayed(tmp_path / "t.csv")


def test_a_card_name_stays_text(tmp_path):
    rows = [{**row, "gpu_name": "\x1b[2Jcard"} for row in read_rows(PHASES)]
    assert "\\x1b[2Jcard" in invoke("replay", write_rows(tmp_path / "t.csv", rows))


@pytest.mark.parametrize("kept", [("t_s", "util_gpu_pct"), ("t_s", "gpm_graphics_pct", "gpm_dram_pct")])
def test_a_card_with_few_counters_replays(tmp_path, kept):
    rows = [{column: row[column] for column in kept} for row in read_rows(PHASES)]
    assert "unknown card" in invoke("replay", write_rows(tmp_path / "t.csv", rows))


def test_a_bad_last_row_gives_one_message_and_no_partial_output(tmp_path):
    rows = read_rows(PHASES)
    rows[-1]["sm_mhz"] = "fast"
    command = [sys.executable, "-m", "dvfsd", "replay", "--json", write_rows(tmp_path / "t.csv", rows)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert f"t.csv, row {len(rows) + 1}, column sm_mhz" in result.stderr


def test_a_trace_may_come_through_a_pipe():
    command = [sys.executable, "-m", "dvfsd", "replay", "/dev/stdin"]
    result = subprocess.run(command, input=PHASES.read_text(), capture_output=True, text=True, check=True)
    assert result.stdout == invoke("replay", PHASES)


def test_memory_does_not_grow_with_the_trace(tmp_path):
    def peak_bytes(rows):
        lines = (f"{row % (rows // 2) / 5},{2 * row // rows},90,{'x' * 500}\n" for row in range(rows))
        (tmp_path / "t.csv").write_text("t_s,gpu,util_gpu_pct,note\n" + "".join(lines))  # Sorted by GPU.
        tracemalloc.start()
        try:
            with observe_trace(tmp_path / "t.csv") as trace:
                assert sum(map(len, trace.polls)) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few_bytes = peak_bytes(500)
    assert few_bytes < 10_000_000  # A buffer for the largest trace allowed would hide any growth.
    assert peak_bytes(2000) < few_bytes + 100_000  # To keep the rows would take over 1 MB more.


def test_no_room_for_temporary_files_gives_one_message(monkeypatch):
    monkeypatch.setattr("dvfsd.engine.replay.TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    with pytest.raises(DvfsdError, match=r"No space left on device\. Set TMPDIR"):
        invoke("replay", PHASES)
