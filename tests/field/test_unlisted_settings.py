"""Settings that no journal lists: a site's lock, and a cap whose journal is gone."""

import json
import re
import shutil
import subprocess

import pytest

from dvfsd.actuator import levers
from dvfsd.actuator.journal import Journal
from dvfsd.actuator.owner import shows_lock
from dvfsd.gpu.records import FULL_SPEED, Card, Lever, Setting
from testbed.daemon import DVFSD, PATIENCE_S, running_daemon
from testbed.field import CONTROL, capping, metric, status, wait_for_cap
from tests.support.actuator import actuator_for, strand

TOP_LOCK = (1980, 1980)


def dvfsd(*arguments):
    return subprocess.run([*DVFSD, *arguments], capture_output=True, text=True, timeout=PATIENCE_S)


def advised_commands(doctor):
    return [words.split() for words in re.findall(r"`dvfsd (restore --reset [^`]+)`", doctor.stdout)]


def test_a_lock_at_the_top_clock_that_the_driver_shows_is_left_until_it_goes(standin, tmp_path):
    locked, free = (standin.add("h100", "memory", driver=580, shows_lock=True) for _ in range(2))
    locked.lock_mhz = TOP_LOCK
    with capping(tmp_path, free) as daemon:
        daemon.wait_until(lambda: locked.writes() or "1980 and 1980 MHz" in status(daemon, locked).reason)
        assert (locked.writes(), metric(daemon, locked, "write_failures_total")) == ([], 0)
        locked.lock_mhz = None
        wait_for_cap(daemon, "memory", locked)
        assert daemon.stop() == 0
    assert locked.lock_mhz is free.lock_mhz is None
    assert "as it was found" not in daemon.log()


def test_a_shown_lock_that_replaced_a_cap_is_not_reset(standin, runtime_dir, monkeypatch):
    monkeypatch.setattr(levers, "RANGE_DEADLINE_S", PATIENCE_S)
    gpu = standin.add("h100", "memory", driver=580, shows_lock=True)
    with actuator_for(gpu) as actuator:
        actuator.apply(Setting(cap_mhz=1200))
        gpu.lock_mhz = TOP_LOCK
        actuator.apply(FULL_SPEED)
    assert (gpu.lock_mhz, Journal(runtime_dir).entries()) == (TOP_LOCK, [])


def test_a_cap_is_lifted_though_reading_the_range_hangs(standin):
    gpu = standin.add("h100", "memory", driver=580, shows_lock=True)
    with actuator_for(gpu) as actuator:
        actuator.apply(Setting(cap_mhz=1200))
        gpu.hang("CurrentClockFreqs")
    assert gpu.lock_mhz is None


@pytest.mark.parametrize("shown", [(300, 645), (300, 2100), (420, 2085)])
def test_the_ranges_of_a_cards_own_performance_states_are_no_lock(shown):
    assert not shows_lock(Card("GPU-0", 0, "RTX", clocks_mhz=(300, 2100), max_sm_mhz=2100), *shown)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("h100", Setting(cap_mhz=1200)), ("p100", Setting(cap_mhz=900)), ("gtx1080ti", Setting(None, 150))],
)
def test_doctor_names_a_cap_whose_journal_is_gone_and_its_command_lifts_it(
    standin, runtime_dir, kind, setting
):
    gpu, sites = standin.add(kind, "memory", driver=580), standin.add("h100", "memory", power_limit_w=500)
    found = standin.settings()
    strand([gpu], setting)
    assert [command[-1] for command in advised_commands(dvfsd("doctor"))] == [str(sites.index)]
    shutil.rmtree(runtime_dir)
    [command] = [each for each in advised_commands(dvfsd("doctor")) if each[-1] == str(gpu.index)]
    assert json.loads(dvfsd(*command, "--json").stdout)["restored"] == [gpu.uuid]
    assert standin.settings() == found


def test_the_command_also_works_under_the_daemon_that_came_back(standin, tmp_path):
    gpu = standin.add("h100", "memory")
    with capping(tmp_path, gpu) as daemon:
        daemon.kill()
    shutil.rmtree(daemon.runtime_dir)
    with running_daemon(tmp_path, CONTROL) as daemon:
        [command] = advised_commands(daemon.cli("doctor"))
        assert daemon.cli(*command).returncode == 0
        daemon.wait_until(lambda: status(daemon, gpu).clock_cap_mhz)
        assert advised_commands(daemon.cli("doctor")) == []
        assert daemon.stop() == 0
    assert gpu.lock_mhz is None


@pytest.mark.parametrize("words", [["0"], ["--reset", "none"], ["--reset", Lever.POWER_LIMIT.value, "7"]])
def test_an_unclear_reset_changes_nothing(standin, words):
    standin.add("h100")
    assert (dvfsd("restore", *words).returncode, standin.writes()) == (2, [])


def test_a_memory_lock_whose_journal_is_gone_is_named_and_can_be_lifted(standin, runtime_dir):
    gpu = standin.add("l40s", "idle")
    found = gpu.settings()
    strand([gpu], Setting(cap_mhz=210, memory_mhz=405))
    shutil.rmtree(Journal(runtime_dir).folder)
    gpu.run("compute")
    for command in advised_commands(dvfsd("doctor")):
        assert dvfsd(*command).returncode == 0
    assert gpu.settings() == found
