"""A standard error that nobody reads."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from dvfsd.daemon.logs import MAX_UNWRITTEN
from testbed.daemon import DVFSD, PATIENCE_S, wait_until
from testbed.field import CONTROL


@contextmanager
def with_full_stderr(*command, **options):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    with os.fdopen(reading) as stderr, subprocess.Popen(command, stderr=writing, **options) as process:
        os.close(writing)
        try:
            yield process, stderr
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("config", "exit_status"), [(CONTROL, 0), ("mode: wrong\n", 2)], ids=["stop", "error"]
)
def test_the_daemon_ends_though_nobody_reads_its_log(standin, tmp_path, config, exit_status):
    gpu, file = standin.add("h100", "memory"), tmp_path / "config.yaml"
    file.write_text(f"listen: 127.0.0.1:0\nstate_dir: {tmp_path}\n{config}")
    with with_full_stderr(*DVFSD, "run", "--config", file) as (daemon, _):
        if not exit_status:
            wait_until(lambda: gpu.lock_mhz)
            daemon.terminate()
        assert (daemon.wait(PATIENCE_S), gpu.lock_mhz) == (exit_status, None)


def test_a_reader_who_comes_back_learns_how_many_lines_were_lost():
    program = f"""
import logging
from dvfsd.daemon.logs import logging_to_stderr
with logging_to_stderr():
    for _ in range({2 * MAX_UNWRITTEN}):
        logging.warning("a line")
    input("logged\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with with_full_stderr(sys.executable, "-c", program, **pipes) as (process, stderr):
        process.stdout.readline()
        kept = 0
        while "were lost" not in (line := next(stderr)):
            kept += "a line" in line
    assert f": {2 * MAX_UNWRITTEN - kept} lines of this log were lost" in line
