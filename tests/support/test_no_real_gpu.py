"""The guard in conftest.py, tried against a decoy that plays the machine's real library."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dvfsd.base.errors import Fault, GpuError
from dvfsd.gpu.nvml.driver import NvmlDriver
from testbed.standin import COMPILER, LIBRARY_NAME

LOAD = f"import ctypes; ctypes.CDLL('{LIBRARY_NAME}')"


@pytest.fixture
def decoy_dir(standin_library, tmp_path):
    source = tmp_path / "decoy.c"
    source.write_text("int nvmlInitWithFlags(void) { return 0; }")
    subprocess.run([COMPILER, "-shared", "-fPIC", "-o", tmp_path / LIBRARY_NAME, source], check=True)
    return tmp_path


def test_without_the_standin_there_is_no_driver():
    with pytest.raises(GpuError) as caught:
        NvmlDriver().connect()
    assert caught.value.fault in (Fault.NO_DRIVER, Fault.NO_PERMISSION)


def test_this_process_cannot_load_another_library(decoy_dir):
    with pytest.raises(OSError, match="tests may not load"):
        ctypes.CDLL(str(decoy_dir / LIBRARY_NAME))


@pytest.mark.parametrize("env", [None, {}])
def test_a_child_meets_the_blocker_whatever_its_environment(env):
    child = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True)
    assert f"blocker/{LIBRARY_NAME}" in child.stderr


def test_the_blocker_stops_the_search_for_a_library_that_would_load(decoy_dir):
    env = {"LD_LIBRARY_PATH": str(decoy_dir)}
    unguarded = subprocess.run(["env", f"LD_LIBRARY_PATH={decoy_dir}", sys.executable, "-c", LOAD])
    guarded = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True)
    assert (unguarded.returncode, guarded.returncode) == (0, 1)


def test_a_suite_started_with_a_library_on_its_path_cannot_load_it(decoy_dir):
    program = f"from tests.support import no_real_gpu; no_real_gpu.install(); {LOAD}"
    command = ["env", f"LD_LIBRARY_PATH={decoy_dir}", sys.executable, "-c", program]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "tests may not load" in child.stderr


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 skipped"), ("true", "1 error")])
def test_without_a_compiler_standin_tests_skip_except_in_ci(ci, outcome):
    test = f"{__file__}::test_this_process_cannot_load_another_library"
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", test]
    env = {**os.environ, "CC": "no-such-compiler", "CI": ci}
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    assert outcome in output
    assert "needs a C compiler" in output
