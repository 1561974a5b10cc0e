import json

import pytest

from dvfsd.actuator.journal import Journal
from dvfsd.calibrate.checks import selftest
from dvfsd.errors import DvfsdError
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
    assert list(runtime_dir.iterdir()) == []


def test_a_daemon_that_refuses_this_user_is_not_held_against_the_cards(standin, monkeypatch):
    def refuse(*_, **__):
        raise DvfsdError("only root may change anything. Use sudo.")

    standin.add("h100")
    monkeypatch.setattr("dvfsd.calibrate.experiment.held", refuse)
    assert dvfsd("selftest") == (1, "", "dvfsd: only root may change anything. Use sudo.\n")
    assert standin.writes() == []
