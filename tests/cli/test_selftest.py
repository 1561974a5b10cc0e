import json
from types import SimpleNamespace

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.checks import memory_lock, selftest
from testbed.standin import Code
from tests.support.experiments import dvfsd


def results(*arguments):
    result = dvfsd("selftest", "--json", *arguments)
    return result.status, [gpu["result"] for gpu in json.loads(result.out)["gpus"]]


def test_every_lever_is_moved_and_put_back(standin, runtime_dir):
    gpus = [standin.add("h100"), standin.add("p100"), standin.add("gtx1080ti", power_limit_w=220)]
    found = standin.settings()
    assert results() == (0, ["passed"] * 3)
    assert [gpu.writes()[0].call for gpu in gpus] == [
        "SetGpuLockedClocks",
        "SetApplicationsClocks",
        "SetPowerManagementLimit",
    ]
    assert standin.settings() == found and Journal(runtime_dir).entries() == []


@pytest.fixture
def load(standin, monkeypatch):
    """Kernels that give a stand-in card work, in place of CuPy's."""

    def runner(card, peer=None):
        gpu = standin.gpus[card.index]
        return SimpleNamespace(start=lambda kernel: gpu.run("memory"), stop=lambda: gpu.run("empty"))

    monkeypatch.setattr("dvfsd.cli.rig._cuda_runner", runner)


def test_under_load_it_makes_the_daemons_call_and_sees_the_ceiling(standin, load, monkeypatch):
    monkeypatch.setattr(selftest, "FOLLOW_S", 0.3)
    gpu, _, deaf = standin.add("h100"), standin.add("p100"), standin.add("h100")
    deaf.ignore_settings()
    found = standin.settings()
    outcomes = json.loads(dvfsd("selftest", "--json").out)["gpus"]
    assert [(each["result"], each["under_load"]) for each in outcomes[:2]] == [("passed", True)] * 2
    assert "did not follow" in outcomes[2]["detail"]
    assert [write.args for write in gpu.writes()] == [(345, 1275), ()]
    assert standin.settings() == found and gpu.sm_mhz == 345


def test_with_no_load_it_makes_the_daemons_call_and_says_what_is_not_proved(standin):
    gpu = standin.add("h100")
    [outcome] = json.loads(dvfsd("selftest", "--json").out)["gpus"]
    assert (outcome["result"], outcome["under_load"]) == ("passed", False)
    assert "not proved" in outcome["detail"]
    assert gpu.writes()[0].args == (345, 1290)


@pytest.mark.parametrize(("loaded", "lock_mhz"), [(False, (1500, 1500)), (True, (345, 1500))])
def test_a_sites_lock_is_not_erased(standin, request, monkeypatch, loaded, lock_mhz):
    monkeypatch.setattr(selftest, "FOLLOW_S", 0.3)
    if loaded:
        request.getfixturevalue("load")
    standin.add("h200", driver=595).lock_mhz = lock_mhz
    assert results() == (1, ["skipped"])
    assert standin.writes() == []


@pytest.mark.parametrize("loaded", [False, True])
def test_the_memory_lock_is_tried_and_a_card_passes_without_it(standin, request, monkeypatch, loaded):
    monkeypatch.setattr(memory_lock, "FOLLOW_S", 0.5)
    if loaded:
        request.getfixturevalue("load")
    good, refusing, locked = (standin.add("l40s") for _ in range(3))
    refusing.fail(Code.NOT_SUPPORTED, "MemoryLockedClocks")
    locked.memory_lock_mhz = 5001
    found = standin.settings()
    result = dvfsd("selftest")
    assert result.status == 0
    for line, text in zip(result.out.splitlines(), ["lock at 405 MHz", "refused", "not tried"], strict=True):
        assert text in line
    assert ("SetMemoryLockedClocks", (405, 405)) in [(write.call, write.args) for write in good.writes()]
    assert standin.settings() == found


def test_memory_that_stays_slow_after_the_reset_fails_the_card(standin, load, monkeypatch):
    monkeypatch.setattr(memory_lock, "FOLLOW_S", 0.5)
    monkeypatch.setattr("dvfsd.gpu.nvml.controls.NvmlControls.unlock_memory", lambda self: None)
    standin.add("l40s")
    result = dvfsd("selftest")
    assert result.status == 1 and "--reset-memory-clocks" in result.out


def test_a_card_that_has_only_a_display_server_is_empty(standin):
    standin.add("h100").run("empty", graphics_mib={1: 4})
    assert results() == (0, ["passed"])


def test_a_gpu_in_use_or_with_no_lever_is_not_touched_and_proves_nothing(standin):
    standin.add("h100", "idle")
    standin.add("mig")
    assert results() == (1, ["skipped"] * 2)
    assert standin.writes() == []
    standin.add("h100")
    assert results() == (0, ["skipped", "skipped", "passed"])
    assert results("--gpu", "0,2") == (1, ["skipped", "passed"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda gpu: gpu.ignore_settings(), "the clock did not follow"),
        (lambda gpu: gpu.fail(Code.NO_PERMISSION, "SetGpuLockedClocks"), "root"),
    ],
    ids=["ignored", "refused"],
)
def test_a_card_that_does_not_follow_fails_alone(standin, monkeypatch, fault, message):
    monkeypatch.setattr(selftest, "FOLLOW_S", 0.3)
    fault(standin.add("h100"))
    standin.add("h100")
    found = standin.settings()
    result = dvfsd("selftest")
    first, second = result.out.splitlines()
    assert result.status == 1 and " failed: " in first and message in first and " passed: " in second
    assert standin.settings() == found


def test_a_failed_reset_stays_in_the_journal_for_restore(standin):
    gpu = standin.add("h100")
    gpu.fail(Code.UNKNOWN, "ResetGpuLockedClocks")
    result = dvfsd("selftest")
    assert result.status == 1 and "dvfsd restore" in result.err and gpu.lock_mhz
    gpu.recover()
    assert dvfsd("restore").status == 0 and gpu.lock_mhz is None


def test_a_simulated_node_passes_and_leaves_no_trace(runtime_dir):
    assert results("--simulate", "mixed") == (0, ["passed"] * 8)
    assert results("--simulate", "workstation") == (0, ["passed"])
    assert list(runtime_dir.iterdir()) == []


def test_a_daemon_that_refuses_this_user_is_not_held_against_the_cards(standin, monkeypatch):
    def refuse(*_, **__):
        raise DvfsdError("only root may change anything. Use sudo.")

    standin.add("h100")
    monkeypatch.setattr("dvfsd.calibrate.experiment.held", refuse)
    assert dvfsd("selftest") == (1, "", "dvfsd: only root may change anything. Use sudo.\n")
    assert standin.writes() == []
