import os
import subprocess
import sys

import pytest

from dvfsd.base.paths import CONFIG_FILE
from dvfsd.config.schema import Config
from tests.support.no_host_files import REFUSAL


@pytest.mark.parametrize("path", [CONFIG_FILE, Config().profile_dir, Config().state_dir], ids=str)
@pytest.mark.parametrize("look", [open, os.stat, os.lstat, os.listdir, os.scandir])
def test_this_process_finds_nothing_of_an_installed_dvfsd(path, look):
    with pytest.raises(FileNotFoundError, match=REFUSAL):
        look(path)


@pytest.mark.parametrize("env", [None, {}, {"PYTHONPATH": "/elsewhere"}], ids=str)
def test_nor_does_a_child_whatever_its_environment(env):
    command = [sys.executable, "-c", f"open('{CONFIG_FILE}')"]
    assert REFUSAL in subprocess.run(command, env=env, capture_output=True, text=True).stderr
