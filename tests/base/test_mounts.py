"""Directories whose mount comes late. Renaming a folder into place stands for mounting it."""

import os
import shutil
import time
from pathlib import Path

import pytest

from dvfsd.base import mounts, paths
from dvfsd.base.errors import AbsentError
from dvfsd.config.load import load_config
from dvfsd.config.profiles import load_profiles
from dvfsd.config.schema import Config
from dvfsd.ledger.history import History
from dvfsd.ledger.history_file import HistoryFile
from dvfsd.ledger.job_record import append_record
from dvfsd.report.node import Question, open_report
from testbed.daemon import wait_until
from tests.support.ledger import KWH, hour, write_history

NOW_S = time.time()


@pytest.fixture
def point(tmp_path, monkeypatch):
    """An empty mount point that fstab names."""
    (tmp_path / "site data").mkdir()
    (tmp_path / "fstab").write_text(
        f"#old:/export {tmp_path} nfs defaults 0 0\n\n/swap none swap sw\n"
        f"/srv {tmp_path}/bound none ro,bind\n"
        f"server:/export {tmp_path}/site\\040data/ nfs nofail 0 0\n"
    )
    monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    monkeypatch.setattr(os.path, "ismount", lambda place: Path(place, "mounted").exists())
    return tmp_path / "site data"


def mount_with_an_hour(point):
    disk = point.with_name("disk")
    disk.mkdir()
    (disk / "mounted").touch()
    write_history(disk / "history.sqlite", hour(NOW_S, energy_j=5 * KWH))
    point.rename(point.with_name("covered"))
    disk.rename(point)


def stored_kwh(path):
    with open_report(path, Config(), Question()) as report:
        return report.total.energy_joules / KWH


def test_history_waits_for_its_mount_and_loses_nothing(point):
    history = History(point / "history.sqlite", 400)
    history.submit(hour(NOW_S))
    assert f"waiting for {point}." in wait_until(lambda: history.problem)
    assert list(point.iterdir()) == []
    mount_with_an_hour(point)
    history.submit(hour(NOW_S))
    assert (history.close(timeout_s=60), history.problem, history.losses.lost_j) == (0, "", 0)
    assert stored_kwh(point / "history.sqlite") == 7


def test_a_jobs_record_is_refused_rather_than_hidden(point):
    with pytest.raises(AbsentError, match=r"jobs\.jsonl is waiting for"):
        append_record({"job_id": "7"}, point)
    assert list(point.iterdir()) == []


def test_what_a_mount_that_fstab_lacks_has_covered_is_counted_and_logged(tmp_path, caplog):
    file = HistoryFile(tmp_path / "state/history.sqlite")
    file.add(hour(NOW_S), check=False)
    mount_with_an_hour(tmp_path / "state")
    for _ in range(2):
        file.add(hour(NOW_S), check=False)
    assert (file.losses.lost_j, stored_kwh(file.path)) == (KWH, 7)
    assert "replaced, with the 3600000 J" in caplog.text


def test_neither_a_copy_of_the_file_nor_another_writer_is_a_loss(tmp_path):
    file = HistoryFile(tmp_path / "history.sqlite")
    file.add(hour(NOW_S), check=False)
    shutil.copy(file.path, tmp_path / "copy").replace(file.path)
    file.add(hour(NOW_S), check=False)
    write_history(file.path, hour(NOW_S))
    file.add(hour(NOW_S), check=False)
    assert (file.losses.lost_j, stored_kwh(file.path)) == (0, 4)


def test_an_unmounted_configuration_or_profile_dir_is_not_taken_for_an_empty_one(point, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_FILE", point / "config.yaml")
    loads = (lambda: load_config(None), lambda: load_profiles(Config(profile_dir=point / "profiles")))
    for load in loads:
        with pytest.raises(AbsentError, match="waiting for"):
            load()
    mount_with_an_hour(point)
    assert all(load() for load in loads)


def test_only_the_mounts_above_a_path_count_and_links_are_followed(point):
    for other in ("site data 2", "bound/state"):
        mounts.require_mounted(point.parent / other)
    (point.parent / "link").symlink_to(point)
    with pytest.raises(AbsentError):
        mounts.require_mounted(point.parent / "link/state")
