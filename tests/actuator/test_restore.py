"""Restoring from the journal, through the real pynvml on the stand-in library."""

import json
import os
import subprocess
import sys

import pytest

from dvfsd.actuator.journal import Entry, Journal, JournalError
from dvfsd.actuator.lock import AlreadyRunning, instance_lock
from dvfsd.actuator.restore import Restored, restore_journal
from dvfsd.base.errors import DvfsdError
from dvfsd.gpu.nvml.driver import NvmlDriver
from dvfsd.gpu.records import Lever, Setting
from testbed.daemon import wait_until
from testbed.standin import Code
from tests.support.actuator import DAMAGE, actuator_for, damage_journal, strand

BOTH = Setting(900, 200)


@pytest.fixture
def journal(runtime_dir):
    return Journal(runtime_dir)


def dvfsd_restore(*args):
    return subprocess.run([sys.executable, "-m", "dvfsd", "restore", *args], capture_output=True, text=True)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_journal_restores_its_cards_and_no_others(standin, journal, damage):
    gpus = [standin.add("h100", power_limit_w=512.5), standin.add("p100")]
    bystander = standin.add("h100", power_limit_w=300)
    bystander.lock_mhz = (1200, 1200)
    found = standin.settings()
    strand(gpus, BOTH)
    damage_journal(damage)
    assert restore_journal(NvmlDriver(), journal) == Restored((gpus[0].uuid, gpus[1].uuid))
    assert (standin.settings(), bystander.writes(), journal.entries()) == (found, [], [])


@pytest.mark.parametrize("theirs_w", [250, 400])
def test_a_limit_changed_since_the_crash_is_left(standin, journal, theirs_w):
    gpu = standin.add("h100")
    strand([gpu], Setting(power_limit_w=300))
    gpu.power_limit_w = theirs_w
    restore_journal(NvmlDriver(), journal)
    assert (gpu.power_limit_w, journal.entries()) == (theirs_w, [])


@pytest.mark.parametrize(
    "fault",
    [
        lambda gpu: gpu.hang(),
        lambda gpu: gpu.hang("Reset"),
        lambda gpu: gpu.fail(Code.UNKNOWN),
        lambda gpu: gpu.fail(Code.NOT_SUPPORTED, "Reset"),
    ],
    ids=["hung", "hung in the undo", "lost", "refusing"],
)
def test_a_bad_card_costs_only_itself_and_is_restored_later(standin, journal, fault):
    gpus = [standin.add("h100") for _ in range(3)]
    found = standin.settings()
    strand(gpus, BOTH)
    fault(gpus[0])
    result = restore_journal(NvmlDriver(), journal, deadline_s=1.5)
    assert list(result.failed) == [gpus[0].uuid]
    assert standin.settings()[1:] == found[1:]
    assert {entry.uuid for entry in journal.entries()} == {gpus[0].uuid}

    gpus[0].recover()
    wait_until(lambda: not restore_journal(NvmlDriver(), journal).failed)
    assert standin.settings() == found


@pytest.mark.parametrize("call", ["connect", "controls"])
def test_an_unexpected_error_is_not_called_a_hang(standin, journal, monkeypatch, call):
    gpu = standin.add("h100")
    strand([gpu], BOTH)
    monkeypatch.setattr(NvmlDriver, call, lambda *_: 1 / 0)
    assert "ZeroDivisionError" in restore_journal(NvmlDriver(), journal).failed[gpu.uuid]


def test_a_write_that_a_card_could_never_take_is_not_owed_for_ever(standin, journal):
    gpu = standin.add("h100")
    gpu.fail(Code.NOT_SUPPORTED, "LockedClocks")
    journal.write(Entry(gpu.uuid, Lever.LOCKED_CLOCKS, found=(), pending=(345, 900)))
    assert restore_journal(NvmlDriver(), journal) == Restored((gpu.uuid,))


def test_a_living_actuators_card_is_not_undone(standin, journal):
    gpu = standin.add("h100")
    with actuator_for(gpu) as actuator:
        actuator.apply(BOTH)
        assert "another dvfsd command" in restore_journal(NvmlDriver(), journal).failed[gpu.uuid]
        assert gpu.lock_mhz


def test_a_newer_format_is_refused_untouched(standin, journal):
    gpu = standin.add("h100")
    journal.folder.mkdir()
    newer = journal.folder / "any-name.json"
    newer.write_text('{"format": 3, "cards": []}')
    with pytest.raises(JournalError, match="format 3"):
        restore_journal(NvmlDriver(), journal)
    with pytest.raises(JournalError, match="format 3"):
        actuator_for(gpu).apply(BOTH)
    assert [path.read_text() for path in journal.folder.iterdir()] == ['{"format": 3, "cards": []}']
    assert gpu.writes() == []


def test_any_uuid_stays_a_name_inside_the_journal(journal):
    entry = Entry("MIG-GPU-1/../2@%41.json", Lever.POWER_LIMIT, (300_000,), applied=(200_000,))
    journal.write(entry)
    (journal.folder / "notes.txt").write_text("not an entry")
    assert journal.entries() == [entry]


def test_the_stored_format_stays_as_documented(standin, journal):
    gpu = standin.add("h100")
    strand([gpu], BOTH)
    assert {path.name: json.loads(path.read_text()) for path in journal.folder.iterdir()} == {
        f"{gpu.uuid}@locked_clocks.json": {"format": 1, "applied": [345, 900], "pending": None},
        f"{gpu.uuid}@power_limit@700000.json": {"format": 1, "applied": [200000], "pending": None},
    }


def test_the_instance_lock_is_exclusive_and_closed_to_other_users(runtime_dir):
    with instance_lock(runtime_dir), pytest.raises(AlreadyRunning, match=r"pid \d+"):
        instance_lock(runtime_dir).__enter__()
    with instance_lock(runtime_dir):
        assert (runtime_dir / "lock").stat().st_mode & 0o077 == 0


def test_the_instance_lock_is_not_written_through_a_link(runtime_dir, tmp_path):
    (tmp_path / "precious").write_text("kept")
    (runtime_dir / "lock").symlink_to(tmp_path / "precious")
    with pytest.raises(DvfsdError, match="cannot open"):
        instance_lock(runtime_dir).__enter__()
    assert (tmp_path / "precious").read_text() == "kept"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a directory to another user")
def test_a_journal_that_belongs_to_another_user_is_not_obeyed(standin, journal):
    gpu = standin.add("h100")
    journal.write(Entry(gpu.uuid, Lever.POWER_LIMIT, (200_000,), applied=(700_000,)))
    os.chown(journal.folder, 65534, -1)
    assert "belongs to another user" in restore_journal(NvmlDriver(), journal).failed[gpu.uuid]
    assert gpu.writes() == []


def test_the_command_needs_no_driver_when_there_is_nothing_to_do():
    result = dvfsd_restore()
    assert (result.returncode, result.stdout) == (0, "Nothing to restore.\n")


def test_the_command_waits_for_the_daemon_and_the_driver_but_not_the_configuration(
    standin, runtime_dir, tmp_path
):
    gpu = standin.add("h100")
    found = gpu.settings()
    strand([gpu], BOTH)
    with instance_lock(runtime_dir):
        refused = dvfsd_restore()
    assert refused.returncode == 1
    assert "already running" in refused.stderr

    standin.fail_init(Code.LIB_RM_VERSION_MISMATCH)
    failed = dvfsd_restore()
    assert failed.returncode == 1
    assert gpu.uuid in failed.stderr
    assert "The journal is kept" in failed.stderr
    assert gpu.lock_mhz

    standin.fail_init(None)
    (tmp_path / "broken.yaml").write_text("mode: [")
    done = dvfsd_restore("--config", str(tmp_path / "broken.yaml"), "--json")
    assert json.loads(done.stdout) == {"format": 1, "restored": [gpu.uuid], "failed": {}}
    assert (done.returncode, gpu.settings()) == (0, found)


def test_a_card_is_asked_nothing_that_its_undo_does_not_need(standin, tmp_path):
    locked, other = standin.add("b200"), standin.add("b200")
    locked.lock_mhz = (120, 1200)
    journal = Journal(tmp_path)
    journal.write(Entry(locked.uuid, Lever.LOCKED_CLOCKS, (), (120, 1200)))
    assert restore_journal(NvmlDriver(), journal).restored == (locked.uuid,)
    assert (locked.clock_listings, other.calls) == (0, 2)  # Its handle and its UUID.
