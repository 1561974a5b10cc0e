import signal
import subprocess
import sys

import pytest

from dvfsd.base.errors import DvfsdError, GpuError, InputError
from testbed.daemon import running_daemon, wait_until
from testbed.standin import Code
from tests.support.traces import invoke, read_rows, replayed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.csv"


def test_a_mixed_node_is_recorded_by_reads_alone_and_replays(standin, path):
    standin.add("h100", work="memory")
    standin.add("v100", work="nvlink")
    standin.add("gtx1080ti", work="compute")
    invoke("record", path, "--duration", 3)
    last = {each["gpu"]: each for each in replayed(path)}
    assert [each["class"] for each in last.values()] == ["memory", "communication", "compute"]
    assert [each["uuid"] for each in last.values()] == [gpu.uuid for gpu in standin.gpus]
    assert not any(each["simulated"] for each in last.values())
    assert standin.writes() == []


def test_a_card_that_was_not_named_is_not_asked_for_its_clocks(standin, path):
    other, named = standin.add("b200"), standin.add("b200")
    invoke("record", path, "--duration", 0.2, "--gpu", named.uuid)
    assert {row["uuid"] for row in read_rows(path)} == {named.uuid}
    assert other.clock_listings == 0


def test_the_caps_of_a_running_daemon_are_recorded(standin, tmp_path, path, monkeypatch):
    gpu = standin.add("h100", work="memory")
    config = "mode: control\npolicy: fixed\nfixed_clocks_mhz: {memory: 1005}\n"
    with running_daemon(tmp_path, config=config, args=()) as daemon:
        daemon.wait_until(lambda: daemon.status().gpus[0].clock_cap_mhz)
        monkeypatch.setenv("DVFSD_RUNTIME_DIR", str(daemon.runtime_dir))
        invoke("record", path, "--duration", 2, "--gpu", gpu.uuid.lower())
    assert replayed(path)[-1]["recorded_cap_mhz"] == 1005


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_lost_gpu_leaves_empty_cells_and_a_signal_a_whole_trace(standin, path, stop):
    standin.add("h100", work="compute")
    doomed = standin.add("h100", work="compute")
    with subprocess.Popen([sys.executable, "-m", "dvfsd", "record", path]) as process:
        try:
            wait_until(lambda: path.exists() and read_rows(path))
            doomed.fail(Code.GPU_IS_LOST, "")
            wait_until(lambda: read_rows(path)[-1]["util_gpu_pct"] == "")
        finally:
            process.send_signal(stop)
    assert process.returncode == 0
    assert all(row["util_gpu_pct"] for row in read_rows(path) if row["gpu"] == "0")
    assert len(replayed(path)) == len(read_rows(path))


def test_a_simulated_trace_is_marked(path):
    assert "SIMULATED" in invoke("record", "--simulate", "h100", path, "--duration", 1, "--gpu", 2)
    assert [(each["t_s"], each["gpu"], each["simulated"]) for each in replayed(path)] == [
        (t_s, 2, True) for t_s in (0, 0.2, 0.4, 0.6, 0.8)
    ]
    assert "SIMULATED" in invoke("replay", path)


def test_a_file_is_overwritten_only_when_asked(path):
    path.write_text("precious")
    with pytest.raises(InputError, match="--force"):
        invoke("record", path, "--simulate", "--duration", 1)
    with pytest.raises(GpuError):
        invoke("record", path, "--force")  # There is no driver.
    assert path.read_text() == "precious"
    invoke("record", path, "--simulate", "--duration", "0.1m", "--force")
    assert len(read_rows(path)) == 6 * 5 * 16


def test_it_stops_before_the_trace_is_too_large_to_replay(path, monkeypatch):
    monkeypatch.setattr("dvfsd.cli.record.MAX_BYTES", 100_000)
    invoke("record", path, "--simulate", "--duration", 3600)
    assert 0 < path.stat().st_size <= 100_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--simulate", "--duration", "0"), "--duration"),
        (("--simulate", "--duration", "nan"), "--duration"),
        (("--simulate", "--gpu", "16"), "no GPU '16'"),
        (("--simulate", "dgx9"), "dgx9"),
        (("h100",), "--simulate"),
    ],
)
def test_bad_usage_leaves_no_file(path, arguments, message):
    with pytest.raises(InputError, match=message):
        invoke("record", path, *arguments)
    assert not path.exists()


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(DvfsdError, match=r"cannot write .*absent"):
        invoke("record", tmp_path / "absent" / "t.csv", "--simulate", "--duration", 1)
