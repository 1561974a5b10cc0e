"""Clocks always come back: real processes are killed, through the real pynvml on the stand-in library."""

import itertools
import sys
from functools import partial
from random import Random

import pytest

from dvfsd.actuator import levers
from dvfsd.actuator.journal import Journal
from dvfsd.cli.restore import restore
from dvfsd.gpu.records import FULL_SPEED, Setting
from testbed.daemon import PATIENCE_S, DaemonProcess, running_daemon
from tests.support.actuator import DAMAGE, actuator_for, damage_journal, kill_self, strand, was_killed

STEPS = {Journal.write.__code__, Journal.remove.__code__, levers.move.__code__}


def apply_until_killed(gpu, settings, point):
    """Die at the `point`th line or return of the functions that write the journal or a setting."""
    points = itertools.count()

    def trace(frame, event, _):
        if frame.f_code not in STEPS:
            return None
        if event != "call" and next(points) == point:
            kill_self()
        return trace

    actuator = actuator_for(gpu)
    sys.settrace(trace)
    for setting in settings:
        actuator.apply(setting)


@pytest.mark.parametrize(
    ("kind", "capped", "limited", "memory_mhz"),
    [
        ("h100", True, False, None),
        ("p100", True, False, None),
        ("gtx1080ti", False, True, None),
        ("v100", True, True, None),
        ("l40s", True, False, 405),
    ],
)
def test_a_kill_at_any_point_is_undone(standin, runtime_dir, kind, capped, limited, memory_mhz):
    random = Random(kind)
    bystander = standin.add("h100", power_limit_w=400)
    bystander.lock_mhz = (1200, 1200)
    gpu = standin.add(kind, "idle" if memory_mhz else "empty")
    default_w = gpu.power_limit_w
    kills = stranded = memory_stranded = 0
    while kills < 50:  # Times five kinds of card.
        for point in itertools.count():
            gpu.power_limit_w = random.choice([default_w, default_w - 22.5])
            found = standin.settings()
            settings = [
                Setting(cap_mhz if capped else None, limit_w if limited else None, memory_mhz)
                for cap_mhz, limit_w in zip(
                    random.sample(range(600, 1100, 50), 2), random.sample(range(150, 200), 2), strict=True
                )
            ]
            if not was_killed(partial(apply_until_killed, gpu, [*settings, FULL_SPEED], point)):
                break
            kills += 1
            stranded += standin.settings() != found
            memory_stranded += gpu.memory_lock_mhz is not None

            if random.random() < 0.5:
                damage_journal(random.choice(list(DAMAGE)))
            if random.random() < 0.7:
                restore()
            else:
                with actuator_for(gpu) as successor:
                    successor.apply(settings[0])
            assert standin.settings() == found, f"killed at point {point}"
            assert Journal(runtime_dir).entries() == []
    assert kills > stranded > kills / 2
    assert bool(memory_stranded) == bool(memory_mhz)
    assert bystander.writes() == []


@pytest.fixture
def found(standin):
    """The settings of a node before a crash, which has left all but the last of its cards slowed."""
    gpus = [standin.add("h100", "memory", power_limit_w=550), standin.add("p100", "memory")]
    standin.add("h100", power_limit_w=400).lock_mhz = (1200, 1200)
    settings = standin.settings()
    strand(gpus, Setting(900, 200))
    yield settings
    assert standin.gpus[-1].writes() == []


@pytest.fixture
def env(runtime_dir):
    return {"DVFSD_RUNTIME_DIR": str(runtime_dir)}


@pytest.mark.parametrize("damage", [None, "cut short"])
def test_the_next_start_restores_in_observe_mode(standin, found, tmp_path, env, runtime_dir, damage):
    if damage:
        damage_journal(damage)
    with running_daemon(tmp_path, "mode: observe\n", env=env) as daemon:
        daemon.wait_until(lambda: not Journal(runtime_dir).entries())
        assert standin.settings() == found


def test_the_next_start_restores_with_a_broken_configuration(standin, found, tmp_path, env):
    daemon = DaemonProcess(tmp_path, "mode: [\n", env=env)
    assert daemon.process.wait(PATIENCE_S) == 2
    assert standin.settings() == found


@pytest.mark.parametrize("after", [False, True])
def test_a_daemon_killed_in_a_setter_is_undone_by_the_next(standin, tmp_path, env, after):
    standin.add("h100", "memory", power_limit_w=550)
    found = standin.settings()
    standin.kill_at_setter(2, after=after)
    killed = DaemonProcess(tmp_path, "mode: control\npolicy: fixed\ngpu_power_budget_watts: 500\n", env=env)
    try:
        assert killed.process.wait(PATIENCE_S) < 0
    finally:
        killed.kill()
    assert standin.settings() != found
    with running_daemon(tmp_path, env=env) as daemon:
        daemon.wait_until(lambda: standin.settings() == found)


def test_a_second_instance_refuses_and_leaves_the_firsts_caps(standin, tmp_path, env):
    gpu = standin.add("h100", "memory")
    with running_daemon(tmp_path, "mode: control\npolicy: fixed\n", env=env) as daemon:
        daemon.wait_until(lambda: gpu.lock_mhz)
        second = daemon.cli("run", "--config", str(daemon.config_path))
        assert second.returncode == 1
        assert f"already running (pid {daemon.process.pid})" in second.stderr
        assert "ResetGpuLockedClocks" not in [write.call for write in gpu.writes()]
