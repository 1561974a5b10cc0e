import os
import subprocess
from pathlib import Path

import pytest

from testbed.daemon import DVFSD
from tests.support.ledger import hour, write_history
from tests.support.traces import TRACES

# The first fails only when it is flushed at the end, and the second while the command is at work.
COMMANDS = [["--version"], ["replay", "--json", TRACES / "long_phases_gemm_copy_h2d.csv"]]


@pytest.mark.parametrize("arguments", COMMANDS, ids=["short", "long"])
def test_a_full_standard_output_gets_one_line(arguments):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*DVFSD, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.stderr == "dvfsd: cannot write to standard output: No space left on device.\n"
    assert result.returncode == 1


def test_a_reader_that_has_left_gets_no_message():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*DVFSD, "--version"], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, "")


def test_closed_streams_stop_no_command(tmp_path):
    def with_closed(descriptor, *arguments):
        command = ["sh", "-c", f'exec "$@" {descriptor}>&-', "sh", *DVFSD, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    write_history(tmp_path / "history.sqlite", hour(0))
    (config := tmp_path / "config.yaml").write_text(f"state_dir: {tmp_path}\n")
    report = with_closed(1, "report", "--csv", "--config", config)
    assert (report.returncode, report.stderr) == (0, "")
    config.write_text("mode: wrong\n")
    assert with_closed(2, "run", "--config", config).returncode == 2  # It got as far as reading that.
