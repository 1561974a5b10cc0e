import json
import os
import subprocess

import pytest

from dvfsd.base.errors import DvfsdError
from dvfsd.engine.holds import FILE_NAME, Hold, load_holds, save_holds, without_gpus

HOLDS = (Hold(uuid="GPU-a", reason="naïve\n", until_s=12.5), Hold(job_id="7"), Hold(detach=True))


def edit(folder, **fields):
    path = folder / FILE_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_holds_come_back_as_they_were_saved(tmp_path):
    assert load_holds(tmp_path) == ()
    save_holds(tmp_path, HOLDS)
    assert load_holds(tmp_path) == HOLDS


def test_holds_from_before_a_reboot_are_dropped(tmp_path):
    save_holds(tmp_path, HOLDS)
    edit(tmp_path, boot_id="another")
    assert load_holds(tmp_path) == ()


def test_a_damaged_file_holds_every_gpu(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b'{"format": 1, "hol\xff')
    [hold] = load_holds(tmp_path)
    assert hold.covers("GPU-any")


def test_a_newer_file_is_refused(tmp_path):
    save_holds(tmp_path, HOLDS)
    edit(tmp_path, format=2, holds={"new": "shape"})
    with pytest.raises(DvfsdError, match="newer dvfsd"):
        load_holds(tmp_path)


def test_resuming_one_gpu_of_a_held_node_leaves_the_others_and_other_owners_held():
    others = (Hold(uuid="b", owner_pid=5), Hold(job_id="7"))
    kept = without_gpus((Hold(reason="why"), *others), None, ["b"], ["a", "b", "c"])
    assert kept == (Hold(uuid="a", reason="why"), Hold(uuid="c", reason="why"), *others)


def test_resuming_one_gpu_keeps_the_hold_on_another_that_is_down_since_the_start():
    assert without_gpus((Hold(uuid="a"), Hold(uuid="down")), None, ["a"], ["a"]) == (Hold(uuid="down"),)


def test_a_hold_lapses_at_its_time_or_with_its_owner():
    assert not Hold(until_s=10).lapsed(9.9)
    assert Hold(until_s=10).lapsed(10)
    assert not Hold(owner_pid=os.getpid()).lapsed(0)
    with subprocess.Popen(["true"]) as owner:
        owner.wait()
    assert Hold(owner_pid=owner.pid).lapsed(0)
